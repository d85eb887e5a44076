// The CPU kernels of the norm's gradients, for its table.
#pragma once

#include "ops/gated_norm/cpu/rows.h"
#include "ops/gated_norm_backward/problem.h"

namespace dk::gated_norm::backward {

inline Verdict simd_supports(const Problem& p, const Context& context) {
  return gated_norm::simd_supports(p.forward, context);
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

extern const Kernel<Problem> kCpuGeneral;

}  // namespace dk::gated_norm::backward
