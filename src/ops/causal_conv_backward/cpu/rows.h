// The SIMD kernels of the convolution's backward pass, for its table.
#pragma once

#include "ops/causal_conv_backward/problem.h"
#include "platform/cpu/isa.h"

namespace dk::causal_conv::backward {

inline Verdict simd_supports(const Problem& p, const Context& /*context*/) {
  return p.forward.x.dtype == DK_FLOAT64 ? declines("it computes in float32") : accepts();
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

}  // namespace dk::causal_conv::backward
