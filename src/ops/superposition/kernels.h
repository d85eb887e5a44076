// The rows of the kernel tables of this op and its backward pass. Each is defined beside its
// kernel.
#pragma once

#include "core/kernel.h"
#include "ops/superposition/problem.h"

namespace dk::superposition {

extern const Kernel<Problem> kCudaRows;
extern const Kernel<Problem> kCudaGeneral;
extern const Kernel<Problem> kCpuGeneral;
extern const Kernel<Problem> kWebGpuRows;
extern const Kernel<Problem> kReference;

// The op's name and table, for dispatch.
extern Op op;

namespace backward {

extern const Kernel<Problem> kCudaRows;
extern const Kernel<Problem> kCudaGeneral;
extern const Kernel<Problem> kCpuGeneral;
extern const Kernel<Problem> kReference;

extern Op op;

}  // namespace backward
}  // namespace dk::superposition
