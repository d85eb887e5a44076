// A token's multiplier. It is read in two steps, so that several loads can be in flight.
#pragma once

#include <cstdint>

#include "ops/linear_attention/problem.h"
#include "platform/cuda/fetch.cuh"

namespace dk::linear_attention {

__device__ __forceinline__ uint32_t fetch_gate(const Problem& p, int64_t batch, int64_t token,
                                               int64_t head) {
  uint32_t bits = 0;
  if (p.g) bits = cuda::fetch(p.g, p.g.offset(batch, token, head));
  if (p.decay) bits = cuda::fetch(p.decay, p.decay.offset(head));
  return bits;
}

__device__ __forceinline__ float gamma_of(const Problem& p, uint32_t gate) {
  return p.decay ? cuda::widen(p.decay.dtype, gate) : expf(cuda::widen(p.g.dtype, gate));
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
