// Prepares a chunk of 16 tokens whose gates may differ by channel. One warp does it.
//
// The decay between tokens j < i is split at the middle of the smallest aligned block of 2, 4, 8 or
// 16 tokens that holds both: k[j] decays up to the middle, and q[i] and E[i] from it. Going from
// one block size to the next multiplies each half by the other half's whole decay, and the last
// step leaves the tiles that the scan needs. Decays are only ever multiplied, so they need no lower
// bound, and the time does not depend on them.
#pragma once

#include "ops/delta_rule/cuda/chunked/channel_gates.cuh"
#include "ops/delta_rule/cuda/chunked/solve.cuh"

namespace dk::delta_rule::chunked {

// A task that reads no queries is prepared as if q were zero.
template <class S, class GateSource, Task kTask>
class ChannelPreparer {
 public:
  // Starts reading the gates, which does not need the tiles to have arrived.
  __device__ __forceinline__ ChannelPreparer(const Problem& p, const Job& job, Chunk chunk,
                                             Stage<S>& stage, const DecayActivation& activate,
                                             const float* dt_bias)
      : p_(p),
        job_(job),
        chunk_(chunk),
        activate_(activate),
        dt_bias_(dt_bias),
        gates_(p, job, chunk, stage, place(0)),
        beta_(gate_factor(p.gate_form, p.beta.dtype, fetch_gate(job.beta, chunk, lane_), true)) {}

  __device__ __forceinline__ void prepare_keys(Stage<S>& stage, Factors<S>& factors) {
    Block qq = {};
    Block kk = {};
    Block qk = {};
#pragma unroll
    for (int channel = 0; channel < S::kKeys; channel += 16) {
      const auto k = cuda::load_right(stage.k(), 0, channel, lane_);
      if constexpr (kQueries) {
        const auto q = cuda::load_left(stage.q(), 0, channel, lane_);
        cuda::add_row_products(qk, q, k);
        cuda::add_row_products(qq, q, cuda::load_right(stage.q(), 0, channel, lane_));
      }
      cuda::add_row_products(kk, cuda::load_left(stage.k(), 0, channel, lane_), k);
    }
    auto q_factor = static_cast<float>(p_.scale);
    float k_factor = 1.0F;
    if (p_.normalize_qk) {
      q_factor *= inverse_norm(p_, diagonal(qq), chunk_);
      k_factor = inverse_norm(p_, diagonal(kk), chunk_);
    }
    if constexpr (kTask == Task::kGradients) leave_norms(job_, chunk_, q_factor, k_factor);
    const float own_read = diagonal(qk) * q_factor * k_factor * beta_;
    __syncwarp();

    Products products = {};
    const RowFactors early = S::kNarrowRange ? of_rows(q_factor, k_factor) : RowFactors();
    if (S::kStagesGates && !p_.erase) {  // Only Hopper gets a loop of its own for this.
#pragma unroll 1
      for (int step = 0; step < S::kKeys; step += 16) {
        decay_channels<false>(stage, factors, place(step), early, products);
      }
    } else {
#pragma unroll 1
      for (int step = 0; step < S::kKeys; step += 16) {
        decay_channels<true>(stage, factors, place(step), early, products);
      }
    }
    if constexpr (S::kNarrowRange) q_factor = k_factor = 1.0F;

    const float weight = k_factor * beta_;
    write_system(stage, products, of_rows(q_factor, k_factor), weight, own_read);
    if (lane_ < kTokens) {
      factors.erase[lane_] = k_factor;
      factors.output[lane_] = kTask == Task::kResiduals ? weight : q_factor;
    }
    solve_block(stage, kTask == Task::kResiduals ? 1.0F : weight);
  }

  __device__ __forceinline__ void prepare_values(Stage<S>& stage) {
    if (job_.write) apply_write(p_, gates_, lane_, stage);
  }

 private:
  using T = typename S::Element;
  using Four = cuda::Vector<T, 4>;
  static constexpr bool kQueries = reads_queries(kTask);
  static constexpr int kTokens = 16;
  static constexpr int kLevels = 3;  // Blocks of 4, 8 and 16 tokens, which span lanes.
  static_assert(S::kTokens == kTokens);

  // A lane holds a pair of tokens as the two rows of its fragments. A sum over channels does not
  // care which lane has which, so it takes four consecutive ones.
  __device__ __forceinline__ int first_row() const { return lane_ / 4 * 2; }
  __device__ __forceinline__ int first_channel() const { return lane_ % 4 * 4; }

  __device__ __forceinline__ PatchPlace place(int step) const {
    return {first_row(), first_channel(), step};
  }

  struct RowFactors {
    float q[2] = {1.0F, 1.0F};
    float k[2] = {1.0F, 1.0F};
  };

  __device__ __forceinline__ RowFactors of_rows(float q_factor, float k_factor) const {
    return {{of_token(q_factor, first_row()), of_token(q_factor, first_row() + 1)},
            {of_token(k_factor, first_row()), of_token(k_factor, first_row() + 1)}};
  }

  // Each level multiplies all pairs of tokens, and is right for those that its split parts.
  struct Products {
    float within_pair[4];  // The second token's q, then its E, with the first token's k.
    Block qk[kLevels];
    Block ek[kLevels];
  };

  static __device__ __forceinline__ cuda::RegisterTile<T, 16> to_operand(const float* top,
                                                                         const float* bottom) {
    const Four upper = Four::pack(top);
    const Four lower = Four::pack(bottom);
    return {{{upper.words[0], lower.words[0], upper.words[1], lower.words[1]}}};
  }

  // The warp's 16 channels: adds their share of L and P, and decays them in the tiles.
  template <bool kHasErase>
  __device__ __forceinline__ void decay_channels(Stage<S>& stage, Factors<S>& factors,
                                                 PatchPlace at, const RowFactors& early,
                                                 Products& products) {
    Patch q = {};
    Patch k;
    Patch e;
    Patch decays[1];
    const Patch& decay = decays[0];
    if constexpr (kQueries) load_patch(stage.q(), at, q);
    load_patch(stage.k(), at, k);
    gates_.template take_g<kHasErase>(at, decays);
    to_decays(p_, activate_, dt_bias_, at, chunk_, decays);
    for_patch([&](int r, int c) {
      if constexpr (S::kNarrowRange) {
        q[r][c] *= early.q[r];
        k[r][c] *= early.k[r];
      }
      e[r][c] = k[r][c];
    });
    if (kHasErase && (S::kStagesGates || p_.erase)) apply_erase(p_, gates_, at, e);

    // The block of 2 tokens lies within the lane.
    const auto second = to_operand(kQueries ? q[1] : e[1], e[1]);
    float whole[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      whole[c] = decay[0][c] * decay[1][c];
      k[0][c] *= decay[1][c];
      q[0][c] *= decay[0][c];
      e[0][c] *= decay[0][c];
      q[1][c] *= whole[c];
      e[1][c] *= whole[c];
    }
    const Four first = Four::pack(k[0]);
    cuda::mma<T>(products.within_pair, second.x[0], first.words[0], first.words[1]);

#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Four upper = Four::pack(k[0]);
      const Four lower = Four::pack(k[1]);
      const cuda::RightBlock<T> keys = {
          {upper.words[0], upper.words[1], lower.words[0], lower.words[1]}};
      if constexpr (kQueries)
        cuda::add_row_products(products.qk[level], to_operand(q[0], q[1]), keys);
      cuda::add_row_products(products.ek[level], to_operand(e[0], e[1]), keys);
      const bool later_half = (lane_ & 4 << level) != 0;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float other = __shfl_xor_sync(cuda::kAllLanes, whole[c], 4 << level);
        whole[c] *= other;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          if (later_half) q[r][c] *= other;
          if (later_half) e[r][c] *= other;
          if (!later_half) k[r][c] *= other;
        }
      }
    }

    if constexpr (kTask == Task::kMixes) return;
    if constexpr (kQueries) store_patch(stage.q(), at, q);
    store_patch(stage.k(), at, k);
    store_patch(stage.erase(), at, e);
    if (first_row() == 0) Quad::pack(whole).store(factors.decay + at.step + at.channel);
  }

  // Picks each element of L and P from its level. The lane has four columns of its two rows.
  __device__ __forceinline__ void write_system(Stage<S>& stage, const Products& products,
                                               const RowFactors& rows, float column_factor,
                                               float own_read) const {
    const float reads[2] = {of_token(own_read, first_row()), of_token(own_read, first_row() + 1)};
    Patch l;
    Patch p;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int column = first_channel() + c;
      const float factor = of_token(column_factor, column);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float qk = products.within_pair[c / 2];
        float ek = products.within_pair[2 + c / 2];
#pragma unroll
        for (int level = 0; level < kLevels; ++level) {
          if ((first_row() ^ column) < 2 << level) continue;
          qk = products.qk[level].x[c % 2][2 * r + c / 2];
          ek = products.ek[level].x[c % 2][2 * r + c / 2];
        }
        const int row = first_row() + r;
        l[r][c] = ek * factor * rows.k[r];
        p[r][c] = column < row ? qk * factor * rows.q[r] : (column == row ? reads[r] : 0.0F);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Quad::pack(l[r]).store(stage.system.at(first_row() + r, first_channel()));
      (kQueries ? Quad::pack(p[r]) : Quad{})
          .store(stage.system.at(first_row() + r, kTokens + first_channel()));
    }
  }

  int lane_ = cuda::fresh_lane();
  const Problem& p_;
  const Job& job_;
  Chunk chunk_;
  const DecayActivation& activate_;
  const float* dt_bias_;
  GateSource gates_;
  float beta_;  // Of the lane's token.
};

}  // namespace dk::delta_rule::chunked
