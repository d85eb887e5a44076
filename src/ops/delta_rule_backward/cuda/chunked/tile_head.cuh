// A step's gradients when every gate is one number a token and head. Decays then go into `pairs`.
//
// The gradient of g is a running sum of what each token reads minus what it writes. Both are made
// of the same rounded terms, and leave out those that no decay touches, so they cancel in fp32.
#pragma once

#include "ops/delta_rule_backward/cuda/chunked/tile.cuh"

namespace dk::delta_rule::backward {

class HeadGradients {
 public:
  static constexpr Gates kGates = Gates::kPerHead;

  // Starts reading q and k, and shares the warp's pairs.
  __device__ __forceinline__ HeadGradients(const StepContext& c, const Products& products, int warp)
      : c_(c), place_{warp} {
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      c.fetch(kQ, place_, block, q_[block]);
      c.fetch(kK, place_, block, k_[block]);
    }
    const TokenTable& table = c.table;
    const bool erases = warp >= kTokenBlocks;
    int token[2];
    float factor[2];
    float log_decay[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      token[row] = pair_token(place_, row);
      factor[row] = (erases ? table.erase : table.read).x[token[row]];
      log_decay[row] = table.log_decay.x[token[row]];
    }
    store_pairs(c.shared, place_, [&](int block) {
      const Quad earlier = table.log_decay.of(place_, block);
      return make_block([&](int row, int t) {
        const float pair = at(products.pairs.block(block), row, t) * factor[row];
        const int distance = token[row] - place_.token(block) - t;
        if (t / 2 == row && distance == 0 && !erases) own_pairs().x[token[row]] = pair;
        return distance > 0 ? pair * cuda::fast_exp2(log_decay[row] - earlier[t]) : 0.0F;
      });
    });
  }

  __device__ __forceinline__ void run(const Products& products) {
    const TokenTable& table = c_.table;
    Operand q[kTokenBlocks];
    Operand k[kTokenBlocks];
    Operand written[kTokenBlocks];
#pragma unroll
    for (int m = 0; m < kTokenBlocks; ++m) {
      q[m] = to_operand(q_[m][0], q_[m][1], q_[m][2], q_[m][3]);
      k[m] = to_operand(k_[m][0], k_[m][1], k_[m][2], k_[m][3]);
    }
    float total = cuda::fast_exp2(table.log_decay.x[kTileTokens - 1]) *
                  (products.overlap(place_, 0) + products.overlap(place_, 1));
    Block reads[kTokenBlocks];
    Block erases[kTokenBlocks];
    Block writes[kTokenBlocks];
#pragma unroll
    for (int m = 0; m < kTokenBlocks; ++m) {
      reads[m] = scaled(products.reads.block(m), table.read_from_start, m);
      erases[m] = scaled(products.reads.block(kTokenBlocks + m), table.erase_from_start, m);
      writes[m] = scaled(products.writes.block(m), table.to_end, m);
      written[m] = cuda::round_to<BFloat16>(scaled(k[m], table.write_unless_last, m));
      float parts[2] = {};
      for_block([&](int h, int t) { parts[h] += at(written[m], h, t) * at(writes[m], h, t); });
      total += parts[0] + parts[1];
    }
#pragma unroll
    for (int pair = 0; pair < kTokenBlocks * kTokenBlocks; ++pair) {
      const int j = pair % kTokenBlocks;
      const int i = j + pair / kTokenBlocks;
      if (i >= kTokenBlocks) continue;
      cuda::add_row_products(writes[j], q[i], over_later(c_.shared, place_, 0, i, j));
      cuda::add_row_products(reads[i], written[j], over_earlier(c_.shared, place_, 0, i, j));
      cuda::add_row_products(erases[i], written[j], over_earlier(c_.shared, place_, 1, i, j));
      cuda::add_row_products(writes[j], k[i], over_later(c_.shared, place_, 1, i, j));
    }

    float sums[kTokenBlocks][8] = {};
#pragma unroll
    for (int m = 0; m < kTokenBlocks; ++m) {
      const Quad own = own_pairs().of(place_, m);
      const Quad write = table.write.of(place_, m);
      for_block([&](int h, int t) {
        const float query = at(q[m], h, t);
        const float key = at(k[m], h, t);
        sums[m][2 * t] += query * at(reads[m], h, t);
        sums[m][2 * t] += key * at(erases[m], h, t);
        sums[m][2 * t] -= at(written[m], h, t) * at(writes[m], h, t);
        at(reads[m], h, t) += own[t] * write[t] * key;
        const float by_write = at(writes[m], h, t) + own[t] * query;
        sums[m][2 * t + 1] += key * by_write;
        at(erases[m], h, t) += write[t] * by_write;
      });
    }
    c_.add_keys(place_, 0, reads, erases);
    c_.add_sums(place_, 0, sums);
    total = cuda::warp_sum(total);
    float& shared = c_.shared.totals[place_.warp];
    if (place_.lane == 0) shared = c_.step.first_key > 0 ? shared + total : total;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ TokenNumbers& own_pairs() const {
    return *reinterpret_cast<TokenNumbers*>(c_.shared.near_pairs);
  }

  template <class Values>
  __device__ __forceinline__ Block scaled(const Values& values, const TokenNumbers& factors,
                                          int block) const {
    const Quad factor = factors.of(place_, block);
    return make_block([&](int h, int t) { return at(values, h, t) * factor[t]; });
  }

  const StepContext& c_;
  Place place_;
  uint32_t q_[kTokenBlocks][4] = {};
  uint32_t k_[kTokenBlocks][4] = {};
};

}  // namespace dk::delta_rule::backward
