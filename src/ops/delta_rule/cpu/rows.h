// The delta rule's CPU kernels, for its table.
#pragma once

#include "ops/delta_rule/problem.h"
#include "platform/cpu/isa.h"

namespace dk::delta_rule {

// The rows of a state that decode reads side by side.
inline constexpr int kRowsAtOnce = 4;

inline Verdict simd_supports(const Problem& p, const Context& /*context*/) {
  return p.q.dtype == DK_FLOAT64 ? declines("it computes in float32") : accepts();
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

extern const Kernel<Problem> kCpuGeneral;

}  // namespace dk::delta_rule
