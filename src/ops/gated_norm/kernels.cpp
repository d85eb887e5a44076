#include "ops/gated_norm/kernels.h"

#include "core/op.h"
#include "ops/gated_norm/cpu/rows.h"

namespace dk::gated_norm {
namespace {

// Best first. Each device's rows end with one that takes every call.
// clang-format off
constexpr Row* kTable[] = {
#ifdef DK_WITH_CUDA
    &row<kCudaRows>,
    &row<kCudaGeneral>,
#endif
    &row<kWebGpuRows>,
    DK_CPU_ROWS(kCpuGeneral),  // One for each instruction set, then this.
    &row<kReference>,
};
// clang-format on

}  // namespace

constinit Op op = {.name = "gated_norm", .built_in = kTable};

}  // namespace dk::gated_norm
