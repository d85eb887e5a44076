// A step's gradients when gates may differ by channel.
//
// A pair of tokens is joined at the coarsest boundary between them: of a block of 16, of a run of 8
// or 4, or within a lane. Gradients are handed down those levels. Each decay's gradient collects
// only terms that include it, so nothing has to cancel, however strong the decay.
#pragma once

#include "ops/delta_rule_backward/cuda/chunked/tile_channel_inputs.cuh"

namespace dk::delta_rule::backward {

// kErases: erase is given per channel.
template <bool kErases>
class ChannelGradients {
 public:
  static constexpr Gates kGates = Gates::kPerChannel;

  // Starts reading the inputs, and shares the warp's pairs.
  __device__ __forceinline__ ChannelGradients(const StepContext& c, const Products& products,
                                              int warp)
      : c_(c), warp_(warp), inputs_(c, Place{warp}) {
    const Place place{warp};
#pragma unroll
    for (int m = 0; m < kAhead; ++m) bits_[m].template fetch<kErases>(c, place, m);
    store_pairs(c.shared, place, [&](int block) {
      Block pairs = products.pairs.block(block);
      if (block == warp % kTokenBlocks && place.quad == place.pair / 2) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const float near[4] = {at(pairs, row, 0), at(pairs, row, 1), at(pairs, row, 2),
                                 at(pairs, row, 3)};
          c.shared.near_pairs[warp / kTokenBlocks][pair_token(place, row)] = Quad::pack(near);
        }
      }
      return pairs;
    });
  }

  __device__ __forceinline__ void run(const Products& products) {
    Decayed decayed[kTokenBlocks];
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      const Place place{warp_};
      InputBits& bits = bits_[block % kAhead];
      const Values values = inputs_.read(bits, place, block);
      if (block + kAhead < kTokenBlocks) bits.template fetch<kErases>(c_, place, block + kAhead);
      decayed[block] = decay_block(place, values);
    }

    bits_[0] = {};
    bits_[0].template fetch<kErases>(c_, Place{warp_}, 0);
    Outside outside[kTokenBlocks];
    join_blocks(products, decayed, outside);

    // Unrolled, this would not fit the instruction cache.
    float shares[4] = {};
#pragma unroll 1
    for (int block = 0; block < kTokenBlocks; ++block) {
      finish_block(block, outside[0], shares);
#pragma unroll
      for (int m = 1; m < kTokenBlocks; ++m) outside[m - 1] = outside[m];
    }
    const Place place{warp_};
    cuda::warp_sums<4>(shares);
    const Rows to = c_.step.tensors[kShares];
    if (to && c_.p.g_per_channel && place.quad == 0 && c_.has_channel(place)) {
      Quad::pack(shares).store_global(reinterpret_cast<float*>(to.first) + 2 * c_.channel(place));
    }
  }

 private:
  // How many blocks of inputs the registers have room for.
  static constexpr int kAhead = kErases ? 2 : kTokenBlocks;
  using Values = typename ChannelInputs<kErases>::Values;

  // Reads decayed from the block's start, and writes to its end.
  struct Decayed {
    Roles<Operand> roles;
    float whole[2];
  };

  // What the rest of the sequence adds to the gradients of a Decayed, and the lane's share of the
  // terms that pass through the whole block.
  struct Outside {
    Roles<Operand> gradients;  // Rounded, or the registers would spill.
    float through[2];
  };

  static __device__ __forceinline__ Block widen(const Operand& rounded) {
    return make_block([&](int h, int t) { return at(rounded, h, t); });
  }

  static __device__ __forceinline__ Roles<Operand> round(const Roles<Block>& roles) {
    return {cuda::round_to<BFloat16>(roles.read), cuda::round_to<BFloat16>(roles.erase),
            cuda::round_to<BFloat16>(roles.write)};
  }

  template <class ForReads, class ForWrites>
  static __device__ __forceinline__ Roles<Block> scaled(const Roles<Block>& roles, ForReads reads,
                                                        ForWrites writes) {
    return {make_block([&](int h, int t) { return at(roles.read, h, t) * reads(h, t); }),
            make_block([&](int h, int t) { return at(roles.erase, h, t) * reads(h, t); }),
            make_block([&](int h, int t) { return at(roles.write, h, t) * writes(h, t); })};
  }

  static __device__ __forceinline__ Roles<Block> within_lane(const Roles<Block>& roles,
                                                             const BlockDecays& decays) {
    return scaled(
        roles, [&](int h, int t) { return at(decays.from_start, h, t); },
        [&](int h, int t) { return at(decays.to_end, h, t); });
  }

  static __device__ __forceinline__ Roles<Block> across(const Roles<Block>& roles,
                                                        const BlockDecays& decays,
                                                        const Place& place, int level) {
    return scaled(
        roles, [&](int h, int /*t*/) { return decays.for_reads(place, level, h); },
        [&](int h, int /*t*/) { return decays.for_writes(place, level, h); });
  }

  // Adds the sum of a * b over the lane's tokens to each channel's sum.
  template <class Left>
  static __device__ __forceinline__ void add_dots(float (&sums)[2], const Left& a, const Block& b) {
    for_block([&](int h, int t) { sums[h] += at(a, h, t) * at(b, h, t); });
  }

  static __device__ __forceinline__ Decayed decay_block(const Place& place, const Values& values) {
    const BlockDecays decays(values.log_decay);
    const auto reads = [&](int h, int t) {
      return at(decays.from_start, h, t) *
             (decays.for_reads(place, 0, h) * decays.for_reads(place, 1, h));
    };
    const auto writes = [&](int h, int t) {
      return at(decays.to_end, h, t) *
             (decays.for_writes(place, 0, h) * decays.for_writes(place, 1, h));
    };
    return {round(scaled(values.roles, reads, writes)), {decays.whole[0], decays.whole[1]}};
  }

  // Carries each sum from block to block by Horner's rule.
  __device__ __forceinline__ void join_blocks(const Products& products,
                                              const Decayed (&decayed)[kTokenBlocks],
                                              Outside (&outside)[kTokenBlocks]) const {
    const Place place{warp_};
    const auto pass = [&](Block& sum, int block) {
      for_block([&](int h, int t) { at(sum, h, t) *= decayed[block].whole[h]; });
    };
    // Terms from before block m that reach the start of block i, and end in it or past the tile.
    float ending[kTokenBlocks][kTokenBlocks + 1][2] = {};
    float to_end[2] = {products.overlap(place, 0), products.overlap(place, 1)};
#pragma unroll
    for (int m = 0; m < kTokenBlocks; ++m) {
#pragma unroll
      for (int h = 0; h < 2; ++h) ending[m][kTokenBlocks][h] = to_end[h] *= decayed[m].whole[h];
      Roles<Block> sums = {products.reads.block(m), products.reads.block(kTokenBlocks + m),
                           products.writes.block(m)};
      if (m + 1 < kTokenBlocks) add_dots(to_end, decayed[m].roles.write, sums.write);
#pragma unroll
      for (int j = 0; j < kTokenBlocks; ++j) {
        if (j >= m) continue;
        pass(sums.read, j);
        pass(sums.erase, j);
        add_dots(ending[j][m], decayed[m].roles.read, sums.read);
        add_dots(ending[j][m], decayed[m].roles.erase, sums.erase);
        const Operand& write = decayed[j].roles.write;
        cuda::add_row_products(sums.read, write, over_earlier(c_.shared, place, 0, m, j));
        cuda::add_row_products(sums.erase, write, over_earlier(c_.shared, place, 1, m, j));
      }
#pragma unroll
      for (int i = kTokenBlocks - 1; i > 0; --i) {
        if (i <= m) continue;
        pass(sums.write, i);
        const Roles<Operand>& later = decayed[i].roles;
        cuda::add_row_products(sums.write, later.read, over_later(c_.shared, place, 0, i, m));
        cuda::add_row_products(sums.write, later.erase, over_later(c_.shared, place, 1, i, m));
      }
      outside[m].gradients = round(sums);
    }
#pragma unroll
    for (int n = 0; n < 2 * kTokenBlocks; ++n) {
      const int m = n / 2;
      const int h = n % 2;
      float through = ending[m][kTokenBlocks][h];
#pragma unroll
      for (int i = kTokenBlocks - 1; i > 0; --i) {
        if (i > m) through = through * decayed[i].whole[h] + ending[m][i][h];
      }
      outside[m].through[h] = through;
    }
  }

  // Takes `gradients` from a run of 8 << level tokens to its halves, whose values are `halves`.
  // Returns in `through` the lane's share of the terms that pass through the other half.
  __device__ __forceinline__ void split_run(const Place& place, int block, int level,
                                            const BlockDecays& decays, const Roles<Block>& halves,
                                            Roles<Block>& gradients, float (&through)[2]) const {
    gradients = across(gradients, decays, place, level);
    float read[2] = {};
    float written[2] = {};
    add_dots(read, halves.read, gradients.read);
    add_dots(read, halves.erase, gradients.erase);
    add_dots(written, halves.write, gradients.write);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      through[h] = BlockDecays::is_later(place, level) ? read[h] : written[h];
    }

    // A lane's part of a right side pairs its own four tokens with those of lane pair / 2.
    const auto masked = [&](cuda::RightBlock<BFloat16> pairs, int later, int earlier) {
      const bool joins = (later ^ earlier) >> level == 1 && later > earlier;
#pragma unroll
      for (uint32_t& word : pairs.x) word = joins ? word : 0;
      return pairs;
    };
    const Roles<Operand> rounded = round(halves);
#pragma unroll
    for (int kind = 0; kind < 2; ++kind) {
      cuda::add_row_products(
          kind == 0 ? gradients.read : gradients.erase, rounded.write,
          masked(over_earlier(c_.shared, place, kind, block, block), place.pair / 2, place.quad));
      cuda::add_row_products(
          gradients.write, kind == 0 ? rounded.read : rounded.erase,
          masked(over_later(c_.shared, place, kind, block, block), place.quad, place.pair / 2));
    }
  }

  // Takes `gradients` from the lane's run of 4 to its tokens, and adds to those of the log decays.
  __device__ __forceinline__ void split_lane(const Place& place, int block,
                                             const BlockDecays& decays, const Roles<Block>& roles,
                                             Roles<Block>& gradients, Block& by_decay) const {
    gradients = within_lane(gradients, decays);
    float later[2] = {};
    float earlier[2] = {};
    for_block([&](int h, int t) {
      const int i = 3 - t;
      later[h] += at(roles.read, h, i) * at(gradients.read, h, i);
      later[h] += at(roles.erase, h, i) * at(gradients.erase, h, i);
      at(by_decay, h, i) += later[h];
      if (t > 0) at(by_decay, h, t) += earlier[h];
      earlier[h] += at(roles.write, h, t) * at(gradients.write, h, t);
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Quad reads = c_.shared.near_pairs[0][place.token(block) + i];
      const Quad erases = c_.shared.near_pairs[1][place.token(block) + i];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        at(gradients.read, h, i) += reads[i] * at(roles.write, h, i);
        at(gradients.write, h, i) += reads[i] * at(roles.read, h, i);
        float decay = 1.0F;
        float terms[3] = {};
#pragma unroll
        for (int j = 2; j >= 0; --j) {
          if (j >= i) continue;
          decay *= at(decays.each, h, j + 1);
          const float written = at(roles.write, h, j) * decay;
          const float reader = reads[j] * at(roles.read, h, i) + erases[j] * at(roles.erase, h, i);
          at(gradients.read, h, i) += reads[j] * written;
          at(gradients.erase, h, i) += erases[j] * written;
          at(gradients.write, h, j) += reader * decay;
          terms[j] = reader * written;
        }
#pragma unroll
        for (int j = 0; j < 3; ++j) {
          if (j >= i) continue;
          if (j > 0) terms[j] += terms[j - 1];
          at(by_decay, h, j + 1) += terms[j];
        }
      }
    }
  }

  __device__ __forceinline__ void finish_block(int block, const Outside& outside,
                                               float (&shares)[4]) {
    const Place place{warp_};
    const Values values = inputs_.read(bits_[0], place, block);
    const BlockDecays decays(values.log_decay);
    const Roles<Block> fours = within_lane(values.roles, decays);
    Roles<Block> gradients = {widen(outside.gradients.read), widen(outside.gradients.erase),
                              widen(outside.gradients.write)};
    float eight[2];
    float four[2];
    split_run(place, block, 1, decays, across(fours, decays, place, 0), gradients, eight);
    split_run(place, block, 0, decays, fours, gradients, four);
    Block by_decay;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float own = outside.through[h];
      const float near = own + __shfl_xor_sync(cuda::kAllLanes, own + eight[h], 2);
      const float through = near + __shfl_xor_sync(cuda::kAllLanes, near + four[h], 1);
#pragma unroll
      for (int t = 0; t < 4; ++t) at(by_decay, h, t) = through;
    }
    bits_[0] = {};
    bits_[0].template fetch<kErases>(c_, place, block + 1);  // Any earlier, registers would spill.
    split_lane(place, block, decays, values.roles, gradients, by_decay);

    const TokenTable& table = c_.table;
    const Quad read = table.read.of(place, block);
    const Quad erase = table.erase.of(place, block);
    const Quad write = table.write.of(place, block);
    const bool has_beta = c_.p.beta.dtype != 0;
    float sums[1][8] = {};
    Block by_erase;
    for_block([&](int h, int t) {
      sums[0][2 * t] += at(by_decay, h, t);
      sums[0][2 * t + 1] +=
          at(values.k, h, t) * (has_beta ? at(gradients.write, h, t) : at(gradients.erase, h, t));
    });
    for_block([&](int h, int t) {
      const float erased = at(gradients.erase, h, t) * erase[t];
      at(by_erase, h, t) = erased * at(values.k, h, t);
      at(gradients.read, h, t) *= read[t];
      at(gradients.write, h, t) = at(gradients.write, h, t) * write[t] +
                                  erased * (kErases ? at(values.erase_gate, h, t) : 1.0F);
    });
    c_.add_keys<1>(place, block, {gradients.read}, {gradients.write});
    c_.add_sums(place, block, sums);
    if (c_.p.g_per_channel) {
      inputs_.to_raw_decay(values, by_decay, shares);
      store_gate(c_, kGradChannelG, place, block, by_decay);
    }
    if constexpr (kErases) {
      inputs_.to_raw_erase(values, by_erase);
      store_gate(c_, kGradChannelErase, place, block, by_erase);
    }
  }

  const StepContext& c_;
  int warp_;
  ChannelInputs<kErases> inputs_;
  InputBits bits_[kAhead];
};

}  // namespace dk::delta_rule::backward
