#include "ops/superposition/kernels.h"

#include "core/op.h"
#include "ops/superposition/cpu/rows.h"

namespace dk::superposition {
namespace {

// Best first. Each device's rows end with one that takes every call.
// clang-format off
constexpr Row* kTable[] = {
#ifdef DK_WITH_CUDA
    &row<kCudaRows>,
    &row<kCudaGeneral>,
#endif
    &row<kWebGpuRows>,
    DK_CPU_ROWS(kCpuGeneral),
    &row<kReference>,
};
// clang-format on

}  // namespace

constinit Op op = {.name = "superposition", .built_in = kTable};

namespace backward {
namespace {

// clang-format off
constexpr Row* kTable[] = {
#ifdef DK_WITH_CUDA
    &row<kCudaRows>,
    &row<kCudaGeneral>,
#endif
    DK_CPU_ROWS(kCpuGeneral),
    &row<kReference>,
};
// clang-format on

}  // namespace

constinit Op op = {.name = "superposition_backward", .built_in = kTable};

}  // namespace backward
}  // namespace dk::superposition
