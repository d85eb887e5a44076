// The rows of this op's kernel table. Each is defined beside its kernel.
#pragma once

#include "core/kernel.h"
#include "ops/linear_attention_backward/problem.h"

namespace dk::linear_attention::backward {

extern const Kernel<Problem> kCudaHopperWide;
extern const Kernel<Problem> kCudaWide;
extern const Kernel<Problem> kWebGpuWide;
extern const Kernel<Problem> kWebGpuRecurrent;
extern const Kernel<Problem> kReference;
extern const Kernel<Problem> kCudaHopper;
extern const Kernel<Problem> kCudaChunked;
extern const Kernel<Problem> kCudaRecurrent;

// The op's name and table, for dispatch.
extern Op op;

}  // namespace dk::linear_attention::backward
