// A token's multiplier. Kernels fetch a gate's bits well before they need its value.
#pragma once

#include <cstdint>

#include "ops/linear_attention/problem.h"
#include "platform/cuda/fetch.cuh"

namespace dk::linear_attention {

// Whichever of g and decay there is, indexed like g.
__device__ __forceinline__ View<3> gates_of(const Problem& p) {
  return {p.decay ? p.decay.data : p.g.data,
          p.g.dtype | p.decay.dtype,
          {p.g.stride[0], p.g.stride[1], p.g.stride[2] + p.decay.stride[0]}};
}

__device__ __forceinline__ float gamma_of(const Problem& p, uint32_t gate) {
  const float given = cuda::widen(gates_of(p).dtype, gate);
  return p.decay ? given : expf(given);
}

// A weak log decay is kept as gamma - 1. The rounding of gamma itself would repeat at every token,
// and outgrow fp32's limit within a thousand.
struct Multiplier {
  static __device__ __forceinline__ Multiplier of(const Problem& p, uint32_t gate) {
    const float g = cuda::widen(p.g.dtype, gate);
    if (p.g && fabsf(g) < 0.25F) return {expm1f(g), true};
    return {gamma_of(p, gate), false};
  }

  // Never fused with what follows, so that a split call keeps its bits.
  [[nodiscard]] __device__ __forceinline__ float times(float x) const {
    return is_less_one ? fmaf(x, factor, x) : __fmul_rn(x, factor);
  }

  float factor;
  bool is_less_one;
};

}  // namespace dk::linear_attention
