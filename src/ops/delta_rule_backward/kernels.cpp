#include "ops/delta_rule_backward/kernels.h"

#include "core/op.h"
#include "ops/delta_rule_backward/cpu/rows.h"

namespace dk::delta_rule::backward {
namespace {

// Best first. Each device's rows end with one that takes every call.
// clang-format off
constexpr Row* kTable[] = {
#ifdef DK_WITH_CUDA
#ifdef DK_WITH_SM90
    &row<kCudaHopper>,
#endif
    &row<kCudaChunked>,
    &row<kCudaRecurrent>,
#endif
    DK_CPU_ROWS(kCpuGeneral),  // One for each instruction set, then this.
    &row<kReference>,
};
// clang-format on

}  // namespace

constinit Op op = {.name = "delta_rule_backward", .built_in = kTable};

}  // namespace dk::delta_rule::backward
