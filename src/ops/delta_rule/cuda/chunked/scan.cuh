// The serial part of the chunked kernels. A warp keeps 16 value columns of the state in fp32
// registers, transposed, so that each product's left side is an earlier result and its right side
// is a prepared tile. Warps never exchange anything.
#pragma once

#include "ops/delta_rule/cuda/chunked/stage.cuh"
#include "platform/cuda/fetch.cuh"

namespace dk::delta_rule::chunked {

template <class S, class Mma>
class Scanner {
 public:
  __device__ __forceinline__ Scanner(const Problem& p, const Pass& pass, const Job& job, int warp)
      : keys_(static_cast<int>(p.key_dim)),
        column_(16 * warp),
        decays_(p.g.dtype != 0),
        invariant_(pass.invariant) {
    state_.for_each([&](float& x, int column, int key) {
      x = job.transition && job.column + column_ + column == key ? 1.0F : 0.0F;
    });
    const View<2> from = job.from;
    if (from.dtype == DK_FLOAT32) {
      visit<float>(from, job, [](float& x, const float* at) { x = *at; });
    } else if (from) {
      // The bits wait in the state, so that all loads are in flight together.
      visit<uint16_t>(from, job, [](float& x, const uint16_t* at) { x = __uint_as_float(*at); });
      state_.for_each([&](float& x, int, int) { x = cuda::widen(from.dtype, __float_as_uint(x)); });
    }
  }

  // Advances the state by one chunk, and leaves the outputs in stage.v if kEmits. `meanwhile` runs
  // during the last product.
  template <bool kEmits, class Function>
  __device__ __forceinline__ void step(Stage<S>& stage, const Factors<S>& factors,
                                       Function meanwhile) {
    using Tokens = cuda::Accumulator<kTokens>;
    if constexpr (S::kNarrowRange) keep_in_range(stage);

    // Read the state with the erase keys and the queries. Products for the outputs are committed
    // on their own, to run while the warp works on what the state needs next.
    auto state = cuda::round_to<T>(state_);
    decay(factors);
    cuda::Accumulator<2 * kTokens> reads;
    Tokens& erased = reads.template half<0>();
    Tokens& recalled = reads.template half<1>();
    Mma::begin(state);
    if constexpr (kEmits && kReadsAtOnce) {
      Mma::template times_transposed<false>(reads, state, stage.readers);
    } else {
      Mma::template times_transposed<false>(erased, state, stage.erase());
    }
    Mma::commit();
    if constexpr (kEmits && !kReadsAtOnce) {
      Mma::template times_transposed<false>(recalled, state, stage.q());
      Mma::commit();
    }
    const auto v = cuda::load_transposed(stage.v, column_);
    const cuda::ColumnFactors<kTokens> erase(factors.erase);
    Mma::template wait<(kEmits && !kReadsAtOnce)>(erased);

    // R gives the values that the chunk writes, and what the queries read within the chunk.
    auto residual = cuda::round_to<T>(Tokens::generate([&](int j, int i) {
      const float value = S::kNarrowRange ? v.get(j, i) * scale_ : v.get(j, i);
      return value - erased.x[j][i] * erase.get(j, i);
    }));
    Tokens written;
    Tokens within;
    Mma::begin(residual);
    Mma::template times_transposed<false>(written, residual, stage.mix, Stage<S>::kInverse);
    Mma::template times_transposed<true>(written, residual, stage.mix, Stage<S>::kInverseRest);
    Mma::commit();
    if constexpr (kEmits) {
      Mma::template times_transposed<false>(within, residual, stage.mix, Stage<S>::kOutputMix);
      Mma::commit();
    }
    Mma::template wait<kEmits>(written);

    // Write to the state, and store the outputs meanwhile.
    auto update = cuda::round_to<T>(written);
    Mma::begin(update);
    Mma::template times<true>(state_, update, stage.k());
    Mma::commit();
    meanwhile();
    if constexpr (kEmits) {
      const cuda::ColumnFactors<kTokens> output_factors(factors.output);
      Mma::template wait<1>(recalled, within);
      Tokens output = Tokens::generate([&](int j, int i) {
        return recalled.x[j][i] * output_factors.get(j, i) + within.x[j][i];
      });
      if constexpr (S::kNarrowRange) output.scale(1.0F / scale_);
      __syncwarp();  // Other lanes have read the values that these replace.
      Mma::store_transposed(stage.v, column_, cuda::round_to<T>(output));
    }
    Mma::template wait<0>(state_);
  }

  __device__ __forceinline__ void finish(const Job& job) {
    if constexpr (S::kNarrowRange) state_.scale(1.0F / scale_);
    const View<2> to = job.to;
    if (to.dtype == DK_FLOAT32) {
      visit<float>(to, job, [](float x, float* at) { *at = x; });
    } else if (to) {
      visit<uint16_t>(to, job, [&](float x, uint16_t* at) {
        *at = to.dtype == DK_BFLOAT16 ? from_float<BFloat16>(x).bits : from_float<Float16>(x).bits;
      });
    }
  }

 protected:
  using T = typename S::Element;
  static constexpr int kTokens = S::kTokens;
  // One product for both reads takes fewer instructions and registers, but delays R. That pays
  // where preparing is the limit, or a second warpgroup fills the gap.
  static constexpr bool kReadsAtOnce = S::kPerChannel || S::kScanWarps > 4;

  // This cannot hide behind the reads: there, ptxas either waits for them or copies the whole
  // state. The branch keeps it from being moved there.
  __device__ __forceinline__ void decay(const Factors<S>& factors) {
    if (!decays_) return;
    if constexpr (S::kPerChannel) {
      state_.scale_columns(cuda::ColumnFactors<S::kKeys>(factors.decay));
    } else {
      state_.scale(factors.decay[0]);
    }
  }

  // Calls `function(register, address)` for this lane's elements of a state in memory.
  template <class Stored, class Function>
  __device__ __forceinline__ void visit(const View<2>& view, const Job& job, Function function) {
    const cuda::FragmentPlace place;
    const int columns = job.columns - column_;  // Like the keys, a multiple of 8.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i / 2 * 8 >= columns) continue;
      Stored* at = view.pointer<Stored>(place.column + i % 2, column_ + place.row + i / 2 * 8);
#pragma unroll
      for (int j = 0; j < S::kKeys / 8; ++j, at += 8 * view.stride[0]) {
        if (8 * j < keys_) function(state_.x[j][i], at);
      }
    }
  }

  // Scales the state below 2^8 and v below 2^13, by a power of two. That keeps small values clear
  // of fp16's subnormals, and leaves room for sums over channels and tokens.
  __device__ __forceinline__ void keep_in_range(Stage<S>& stage) {
    float largest = 0.0F;
    state_.for_each([&](float x, int, int) { largest = fmaxf(largest, fabsf(x)); });
    // A token's bits must then not depend on later values, so allow for the largest there can be.
    float value = invariant_ ? 65504.0F : 0.0F;
    const auto v = cuda::load_transposed(stage.v, column_);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) value = fmaxf(value, fabsf(v.get(i / 4, i % 4)));
    const uint32_t bits = cuda::warp_max(__float_as_uint(fmaxf(largest / scale_, value / 32)));
    const int exponent = greater(static_cast<int>(bits >> 23U) - 127, -32);
    const float scale = __uint_as_float(static_cast<uint32_t>(127 + 7 - exponent) << 23U);
    if (scale != scale_) state_.scale(scale / scale_);
    scale_ = scale;
  }

  int keys_;
  int column_;
  bool decays_;
  bool invariant_;
  float scale_ = 1.0F;  // The registers hold the true values times this.
  cuda::Accumulator<S::kKeys> state_;
};

}  // namespace dk::delta_rule::chunked
