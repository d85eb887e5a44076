// The gated norm's CPU kernels, for its table.
#pragma once

#include "ops/gated_norm/problem.h"
#include "platform/cpu/isa.h"

namespace dk::gated_norm {

inline Verdict simd_supports(const Problem& p, const Context& /*context*/) {
  return p.x.dtype == DK_FLOAT64 ? declines("it computes in float32") : accepts();
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

extern const Kernel<Problem> kCpuGeneral;

}  // namespace dk::gated_norm
