// The centroids' CPU kernels, for the tables.
#pragma once

#include "ops/block_centroids/problem.h"
#include "platform/cpu/isa.h"

namespace dk::block_centroids {

inline Verdict simd_supports(const Problem& p, const Context& /*context*/) {
  return p.keys.dtype == DK_FLOAT64 ? declines("it computes in float32") : accepts();
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

namespace backward {

inline Verdict simd_supports(const Problem& p, const Context& context) {
  return block_centroids::simd_supports(p.forward, context);
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

}  // namespace backward
}  // namespace dk::block_centroids
