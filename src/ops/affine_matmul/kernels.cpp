#include "ops/affine_matmul/kernels.h"

#include "core/op.h"
#include "ops/affine_matmul/cpu/rows.h"

namespace dk::affine_matmul {
namespace {

// Best first. Each device's rows end with one that takes every call.
// clang-format off
constexpr Row* kTable[] = {
#ifdef DK_WITH_CUDA
#ifdef DK_WITH_SM90
    &row<kCudaHopperGemv>,
#endif
    &row<kCudaGemv>,
#ifdef DK_WITH_SM90
    &row<kCudaHopperGemm>,
#endif
    &row<kCudaGemm>,
    &row<kCudaGeneral>,
#endif
    &row<kWebGpuGemv>,
    &row<kWebGpuGemm>,
    DK_CPU_ROWS(kCpuGeneral),  // One for each instruction set, then this.
    &row<kReference>,
};
// clang-format on

}  // namespace

constinit Op op = {.name = "affine_matmul", .built_in = kTable};

}  // namespace dk::affine_matmul
