// The rows of the kernel tables of the mixer and its commit. Each is defined beside its kernel.
#pragma once

#include "core/kernel.h"
#include "ops/mixer/problem.h"

namespace dk::mixer {

extern const Kernel<Problem> kCudaHopperStep;
extern const Kernel<Problem> kCudaStep;
extern const Kernel<Problem> kCudaHopperRelay;
extern const Kernel<Problem> kCudaParts;
extern const Kernel<Problem> kCudaGeneral;
extern const Kernel<Problem> kWebGpuGeneral;
extern const Kernel<Problem> kCpuParts;
extern const Kernel<Problem> kCpuGeneral;
extern const Kernel<Problem> kReference;

// Zeroes the outputs of padding sequences and of tokens of no sequence, on the host.
void zero_unused_outputs(const Problem& p);

// The ops' names and tables, for dispatch.
extern Op op;
extern Op commit_op;

}  // namespace dk::mixer
