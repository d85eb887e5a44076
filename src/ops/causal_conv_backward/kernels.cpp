#include "ops/causal_conv_backward/kernels.h"

#include "core/op.h"
#include "ops/causal_conv_backward/cpu/rows.h"

namespace dk::causal_conv::backward {
namespace {

// Best first. Each device's rows end with one that takes every call.
// clang-format off
constexpr Row* kTable[] = {
#ifdef DK_WITH_CUDA
    &row<kCudaChannelLast>,
    &row<kCudaChannelFirst>,
    &row<kCudaGeneral>,
#endif
    &row<kWebGpuTiles>,
    &row<kWebGpuGeneral>,
    DK_CPU_ROWS(kCpuGeneral),  // One for each instruction set, then this.
    &row<kReference>,
};
// clang-format on

}  // namespace

constinit Op op = {.name = "causal_conv_backward", .built_in = kTable};

}  // namespace dk::causal_conv::backward
