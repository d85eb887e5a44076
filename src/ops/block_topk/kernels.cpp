#include "ops/block_topk/kernels.h"

#include "core/op.h"
#include "ops/block_topk/cpu/rows.h"

namespace dk::block_topk {
namespace {

// Best first. Each device's rows end with one that takes every call.
// clang-format off
constexpr Row* kTable[] = {
#ifdef DK_WITH_CUDA
    &row<kCudaDecode>,
    &row<kCudaTiles>,
    &row<kCudaGeneral>,
#endif
    &row<kWebGpuDecode>,
    &row<kWebGpuTiles>,
    DK_CPU_ROWS(kCpuGeneral),
    &row<kReference>,
};
// clang-format on

}  // namespace

constinit Op op = {.name = "block_topk", .built_in = kTable};

}  // namespace dk::block_topk
