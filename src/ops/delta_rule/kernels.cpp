#include "ops/delta_rule/kernels.h"

#include "core/op.h"
#include "ops/delta_rule/cpu/rows.h"

namespace dk::delta_rule {
namespace {

// Best first. Each device's rows end with one that takes every call.
// clang-format off
constexpr Row* kTable[] = {
#ifdef DK_WITH_CUDA
    &row<kCudaDecode>,
#ifdef DK_WITH_SM90
    &row<kCudaHopperPremixed>,
    &row<kCudaHopper>,
#endif
    &row<kCudaChunked>,
    &row<kCudaRecurrent>,
#endif
    &row<kWebGpuVectors>,
    &row<kWebGpuGeneral>,
    DK_CPU_ROWS(kCpuGeneral),  // One for each instruction set, then this.
    &row<kReference>,
};
// clang-format on

}  // namespace

constinit Op op = {.name = "delta_rule", .built_in = kTable};

}  // namespace dk::delta_rule
