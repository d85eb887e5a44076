// The rows of this op's kernel table. Each is defined beside its kernel.
#pragma once

#include "core/kernel.h"
#include "ops/delta_rule/problem.h"

namespace dk::delta_rule {

extern const Kernel<Problem> kCudaDecode;
extern const Kernel<Problem> kCudaHopperPremixed;
extern const Kernel<Problem> kCudaHopper;
extern const Kernel<Problem> kCudaChunked;
extern const Kernel<Problem> kCudaRecurrent;
extern const Kernel<Problem> kWebGpuVectors;
extern const Kernel<Problem> kWebGpuGeneral;
extern const Kernel<Problem> kReference;

// The op's name and table, for dispatch.
extern Op op;

}  // namespace dk::delta_rule
