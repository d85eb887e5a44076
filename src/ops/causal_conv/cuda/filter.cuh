// What the tuned kernels share: a filter of up to four taps in registers, and a sequence's start.
#pragma once

#include <cstdint>

#include "ops/causal_conv/cuda/channel.cuh"

namespace dk::causal_conv {

inline constexpr int kMaxTaps = 4;
inline constexpr int kHalo = kMaxTaps - 1;  // The inputs before a token that its output may need.

// Bit d is set where the input d tokens back counts. With no bit set, the output is zero.
using TapMask = uint32_t;
inline constexpr TapMask kAllTaps = (1U << kMaxTaps) - 1;

__device__ __forceinline__ TapMask tap_mask(const Problem& p, const Sequence& sequence, int64_t t) {
  if (!p.seq_idx) return kAllTaps;
  const int64_t id = id_at(p, sequence, t);
  TapMask mask = 1;
#pragma unroll
  for (int d = 1; d < kMaxTaps; ++d) mask |= id_at(p, sequence, t - d) == id ? 1U << d : 0;
  return id < 0 ? 0 : mask;
}

// The taps that a filter has. Others are skipped, as a zero weight would let a NaN through.
__device__ __forceinline__ TapMask taps_of(int64_t width) { return (1U << width) - 1; }

// Moves a window of the last inputs, newest last, on by one token.
__device__ __forceinline__ void push(float (&window)[kMaxTaps], float x) {
#pragma unroll
  for (int i = 0; i < kHalo; ++i) window[i] = window[i + 1];
  window[kHalo] = x;
}

struct FilterBits {
  uint32_t taps[kMaxTaps] = {};  // By distance
  uint32_t bias = 0;

  __device__ __forceinline__ void fetch(const Problem& p, int64_t channel) {
    const int64_t newest = p.weight.offset(channel, p.width - 1);
#pragma unroll
    for (int d = 0; d < kMaxTaps; ++d) {
      if (d < p.width) taps[d] = cuda::fetch(p.weight, newest - d * p.weight.stride[1]);
    }
    if (p.bias) bias = cuda::fetch(p.bias, p.bias.offset(channel));
  }
};

struct Filter {
  float taps[kMaxTaps];  // By distance
  float bias;

  static __device__ __forceinline__ Filter of(dk_dtype weight, dk_dtype bias,
                                              const FilterBits& bits) {
    Filter filter;
#pragma unroll
    for (int d = 0; d < kMaxTaps; ++d) filter.taps[d] = cuda::widen(weight, bits.taps[d]);
    filter.bias = cuda::widen(bias, bits.bias);
    return filter;
  }

  // `newest[-d]` is the input d tokens back.
  __device__ __forceinline__ float apply(const float* newest, TapMask mask) const {
    float sum = bias;
#pragma unroll
    for (int d = kHalo; d > 0; --d) {
      if ((mask >> d & 1U) != 0) sum = fmaf(taps[d], newest[-d], sum);
    }
    return fmaf(taps[0], newest[0], sum);
  }
};

// Whether each channel's taps can be loaded as one vector.
inline bool has_dense_weights(const Problem& p) {
  return p.width == kMaxTaps && p.weight.has_aligned_rows(1, kMaxTaps * size_of(p.weight.dtype));
}

template <int kChannels>
__device__ __forceinline__ void load_filters(const Problem& p, int64_t first, bool dense_weights,
                                             Filter (&filters)[kChannels]) {
  if (!dense_weights) {
    FilterBits bits[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) bits[c].fetch(p, first + c);
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      filters[c] = Filter::of(p.weight.dtype, p.bias.dtype, bits[c]);
    return;
  }
  uint32_t bias[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    bias[c] = p.bias ? cuda::fetch(p.bias, p.bias.offset(first + c)) : 0;
  }
  cuda::with_element_type(p.weight.dtype, [&]<class W>(W) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const auto taps = cuda::Vector<W, kMaxTaps>::load(p.weight.pointer<W>(first + c));
#pragma unroll
      for (int d = 0; d < kMaxTaps; ++d) filters[c].taps[d] = taps[kHalo - d];
    }
  });
#pragma unroll
  for (int c = 0; c < kChannels; ++c) filters[c].bias = cuda::widen(p.bias.dtype, bias[c]);
}

// Computes up to `limit` (at least kHalo) first outputs of a sequence's channel, then its final
// state.
__device__ __forceinline__ void convolve_start(const Problem& p, int64_t n, int64_t index,
                                               int64_t limit, int32_t* error_flag) {
  FilterBits filter_bits;
  filter_bits.fetch(p, index);
  const Channel channel(p, n, index);
  const Sequence& sequence = channel.sequence();
  const int64_t tokens = lesser(sequence.length, limit);
  uint32_t x = 0;
  uint32_t residual = 0;
  const auto fetch_token = [&](int64_t t) {
    if (t >= tokens) return;
    x = cuda::fetch(p.x, channel.offset(p.x, t));
    if (p.residual) residual = cuda::fetch(p.residual, channel.offset(p.residual, t));
  };
  fetch_token(0);
  uint32_t history[kMaxTaps];
#pragma unroll
  for (int i = 0; i < kMaxTaps; ++i) history[i] = channel.fetch_history(i - kMaxTaps);

  const Filter filter = Filter::of(p.weight.dtype, p.bias.dtype, filter_bits);
  float window[kMaxTaps];  // The last inputs, newest last
#pragma unroll
  for (int i = 0; i < kMaxTaps; ++i) window[i] = cuda::widen(p.initial_state.dtype, history[i]);
#pragma unroll 1
  for (int64_t t = 0; t < tokens; ++t) {
    push(window, cuda::widen(p.x.dtype, x));
    const float addend = cuda::widen(p.x.dtype, residual);
    fetch_token(t + 1);
    const TapMask mask = sequence.padding ? 0 : tap_mask(p, sequence, t) & taps_of(p.width);
    float y[1] = {filter.apply(window + kHalo, mask)};
    activate(p.activation, y);
    if (p.residual) y[0] += addend;
    p.y.store(channel.offset(p.y, t), mask == 0 ? 0.0F : y[0]);
  }

  if (index == 0) cuda::report_faults(sequence, error_flag);
  channel.write_state();
}

}  // namespace dk::causal_conv
