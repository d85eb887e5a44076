// The causal convolution's CPU kernels, for its table.
#pragma once

#include "ops/causal_conv/problem.h"
#include "platform/cpu/isa.h"

namespace dk::causal_conv {

inline Verdict simd_supports(const Problem& p, const Context& /*context*/) {
  // A state's columns pass through float32, and must come out unchanged.
  const bool wide = p.x.dtype == DK_FLOAT64 || p.initial_state.dtype == DK_FLOAT64;
  return wide ? declines("it computes in float32") : accepts();
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

extern const Kernel<Problem> kCpuGeneral;

}  // namespace dk::causal_conv
