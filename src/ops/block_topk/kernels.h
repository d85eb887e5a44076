// The rows of this op's kernel table. Each is defined beside its kernel.
#pragma once

#include "core/kernel.h"
#include "ops/block_topk/problem.h"

namespace dk::block_topk {

extern const Kernel<Problem> kCudaDecode;
extern const Kernel<Problem> kCudaTiles;
extern const Kernel<Problem> kCudaGeneral;
extern const Kernel<Problem> kCpuGeneral;
extern const Kernel<Problem> kWebGpuDecode;
extern const Kernel<Problem> kWebGpuTiles;
extern const Kernel<Problem> kReference;

// The op's name and table, for dispatch.
extern Op op;

}  // namespace dk::block_topk
