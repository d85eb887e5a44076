// The CPU kernels of the delta rule's backward pass, for its table.
#pragma once

#include "ops/delta_rule_backward/problem.h"
#include "platform/cpu/isa.h"

namespace dk::delta_rule::backward {

inline Verdict simd_supports(const Problem& p, const Context& /*context*/) {
  if (p.forward.q.dtype == DK_FLOAT64) return declines("it computes in float32");
  return p.forward.value_decay ? declines("it takes no value_decay") : accepts();
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

extern const Kernel<Problem> kCpuGeneral;

}  // namespace dk::delta_rule::backward
