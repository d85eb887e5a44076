// The rows of this op's kernel table. Each is defined beside its kernel.
#pragma once

#include "core/kernel.h"
#include "ops/affine_matmul/problem.h"

namespace dk::affine_matmul {

extern const Kernel<Problem> kCudaHopperGemv;
extern const Kernel<Problem> kCudaGemv;
extern const Kernel<Problem> kCudaHopperGemm;
extern const Kernel<Problem> kCudaGemm;
extern const Kernel<Problem> kCudaGeneral;
extern const Kernel<Problem> kWebGpuGemv;
extern const Kernel<Problem> kWebGpuGemm;
extern const Kernel<Problem> kReference;

// The reference for rows [first, end) of W.
void multiply_in_float64(const Problem& p, int64_t first, int64_t end);

// The op's name and table, for dispatch.
extern Op op;

}  // namespace dk::affine_matmul
