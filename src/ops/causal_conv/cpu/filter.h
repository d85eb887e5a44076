// The convolution's arithmetic, on one dense row of floats: a token's channels, or a channel's
// tokens. Both round alike.
#pragma once

#include "deltakern/deltakern.h"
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
  // Rows of x and y that come later, and are prefetched in step with this one.
  const void* later_input;
  const void* later_output;
  int64_t element_bytes;
};

// kWidth 0 takes any width.
template <bool kAlongTokens, int kWidth>
void filter(const FilterRow& arguments) {
  const FilterRow row = arguments;  // Local, so that it stays in registers.
  const int64_t width = kWidth > 0 ? kWidth : row.width;
  for (int64_t i = 0; i < row.size; i += kLanes) {
    const auto weight = [&](int64_t index) {
      const float* weights = row.bias + index * row.weight_stride;
      return kAlongTokens ? broadcast(*weights) : load(weights + i);
    };
    prefetch(row.later_input, i * row.element_bytes);
    prefetch(row.later_output, i * row.element_bytes);
    Floats y = weight(0);
    _Pragma("GCC unroll 4") for (int64_t tap = 0; tap < width; ++tap) {
      y = multiply_add(weight(tap + 1), load(row.oldest + tap * row.tap_stride + i), y);
    }
    if (row.activation == DK_ACTIVATION_SILU) {
      y = silu(y);
    } else if (row.activation == DK_ACTIVATION_RELU) {
      y = at_least(y, 0);
    }
    if (row.residual != nullptr) y += load(row.residual + i);
    store(row.out + i, y);
  }
}

template <bool kAlongTokens>
void filter(const FilterRow& row) {
  if (row.width == 4) return filter<kAlongTokens, 4>(row);
  if (row.width == 3) return filter<kAlongTokens, 3>(row);
  if (row.width == 2) return filter<kAlongTokens, 2>(row);
  filter<kAlongTokens, 0>(row);
}

}  // namespace dk::causal_conv::DK_ISA
