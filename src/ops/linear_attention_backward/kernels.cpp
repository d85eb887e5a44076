#include "ops/linear_attention_backward/kernels.h"

#include "core/op.h"
#include "ops/linear_attention_backward/cpu/rows.h"

namespace dk::linear_attention::backward {
namespace {

// Best first. Each device's rows end with one that takes every call.
// clang-format off
constexpr Row* kTable[] = {
#ifdef DK_WITH_CUDA
#ifdef DK_WITH_SM90
    &row<kCudaHopperWide>,
#endif
    &row<kCudaWide>,
#ifdef DK_WITH_SM90
    &row<kCudaHopper>,
#endif
    &row<kCudaChunked>,
    &row<kCudaRecurrent>,
#endif
    &row<kWebGpuWide>,
    &row<kWebGpuRecurrent>,
    DK_ATTENTION_CPU_ROWS(kCpuGeneral),
    &row<kReference>,
};
// clang-format on

}  // namespace

constinit Op op = {.name = "linear_attention_backward", .built_in = kTable};

}  // namespace dk::linear_attention::backward
