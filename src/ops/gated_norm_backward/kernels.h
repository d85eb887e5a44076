// The rows of this op's kernel table. Each is defined beside its kernel.
#pragma once

#include "core/kernel.h"
#include "ops/gated_norm_backward/problem.h"

namespace dk::gated_norm::backward {

extern const Kernel<Problem> kCudaRows;
extern const Kernel<Problem> kCudaGeneral;
extern const Kernel<Problem> kReference;

// The op's name and table, for dispatch.
extern Op op;

}  // namespace dk::gated_norm::backward
