// The superposition's CPU kernels, for the tables.
#pragma once

#include "ops/superposition/problem.h"
#include "platform/cpu/isa.h"

namespace dk::superposition {

inline Verdict simd_supports(const Problem& p, const Context& /*context*/) {
  return p.streams[0].dtype == DK_FLOAT64 ? declines("it computes in float32") : accepts();
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

namespace backward {

inline Verdict simd_supports(const Problem& p, const Context& context) {
  return superposition::simd_supports(p.forward, context);
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

}  // namespace backward
}  // namespace dk::superposition
