// The convolution's arithmetic, on one dense row of floats: a token's channels, or a channel's
// tokens. Both round alike.
#pragma once

#include "deltakern/causal_conv.h"
#include "platform/cpu/simd_math.h"

namespace dk::causal_conv::DK_ISA {

using namespace cpu::DK_ISA;  // NOLINT(google-build-using-namespace)

struct FilterRow {
  int64_t size;
  int64_t width;
  dk_activation activation;
  const float* oldest;  // The inputs of tap 0.
  int64_t tap_stride;
  const float* bias;  // The weights of tap j lie (j + 1) * weight_stride further on.
  int64_t weight_stride;
  const float* residual;  // Optional.
  float* out;
  bool streams;  // Past the caches. `out` must then start a cache line.
  // Rows of x and y that come later, and are prefetched in step with this one.
  const void* later_input;
  const void* later_output;
  int64_t element_bytes;
};

template <bool kAlongTokens, bool kStreams, int kVectors>
DK_INLINE void filter_vectors(const FilterRow& row, int64_t first) {
  const auto weight = [&](const float* weights, int v) {
    return kAlongTokens ? broadcast(*weights) : load(weights + first + v * kLanes);
  };
  DK_UNROLL for (int64_t i = 0; i < kVectors * kLanes; i += kCacheLine / 4) {
    prefetch(row.later_input, (first + i) * row.element_bytes);
    if (!kStreams) prefetch(row.later_output, (first + i) * row.element_bytes);
  }
  Floats y[kVectors];
  DK_UNROLL for (int v = 0; v < kVectors; ++v) y[v] = weight(row.bias, v);
  const float* weights = row.bias;
  const float* inputs = row.oldest + first;
  for (int64_t tap = 0; tap < row.width; ++tap) {
    weights += row.weight_stride;
    DK_UNROLL for (int v = 0; v < kVectors; ++v) {
      y[v] =
          multiply_add(weight(weights, v), load(inputs + tap * row.tap_stride + v * kLanes), y[v]);
    }
  }
  if (row.activation == DK_ACTIVATION_SILU) {
    silu_each(y);
  } else if (row.activation == DK_ACTIVATION_RELU) {
    DK_UNROLL for (Floats& vector : y) vector = at_least(vector, 0);
  }
  if (row.residual != nullptr) {
    DK_UNROLL for (int v = 0; v < kVectors; ++v) y[v] += load(row.residual + first + v * kLanes);
  }
  DK_UNROLL for (int v = 0; v < kVectors; ++v) {
    float* out = row.out + first + v * kLanes;
    kStreams ? stream(out, y[v]) : store(out, y[v]);
  }
}

// Several vectors share each turn of the loop over taps, so no width needs code of its own. More
// of them would not leave the silu enough registers.
template <bool kAlongTokens>
__attribute__((noinline)) void filter(const FilterRow& arguments) {
  constexpr int kVectors = kRegisters / 4;
  const FilterRow row = arguments;  // Local, so that stores cannot alias it.
  int64_t i = 0;
  for (; i + kVectors * kLanes <= row.size; i += kVectors * kLanes) {
    row.streams ? filter_vectors<kAlongTokens, true, kVectors>(row, i)
                : filter_vectors<kAlongTokens, false, kVectors>(row, i);
  }
  for (; i < row.size; i += kLanes) filter_vectors<kAlongTokens, false, 1>(row, i);
}

}  // namespace dk::causal_conv::DK_ISA
