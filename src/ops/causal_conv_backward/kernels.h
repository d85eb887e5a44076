// The rows of this op's kernel table. Each is defined beside its kernel.
#pragma once

#include "core/kernel.h"
#include "ops/causal_conv_backward/problem.h"

namespace dk::causal_conv::backward {

extern const Kernel<Problem> kCudaChannelLast;
extern const Kernel<Problem> kCudaChannelFirst;
extern const Kernel<Problem> kCudaGeneral;
extern const Kernel<Problem> kCpuGeneral;
extern const Kernel<Problem> kWebGpuTiles;
extern const Kernel<Problem> kWebGpuGeneral;
extern const Kernel<Problem> kReference;

// The op's name and table, for dispatch.
extern Op op;

}  // namespace dk::causal_conv::backward
