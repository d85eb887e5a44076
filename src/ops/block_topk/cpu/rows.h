// The top-k's CPU kernels, for its table.
#pragma once

#include "ops/block_topk/problem.h"
#include "platform/cpu/isa.h"

namespace dk::block_topk {

inline Verdict simd_supports(const Problem& p, const Context& /*context*/) {
  const bool wide = p.q.dtype == DK_FLOAT64 || p.centroids.dtype == DK_FLOAT64;
  return wide ? declines("it computes in float32") : accepts();
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

}  // namespace dk::block_topk
