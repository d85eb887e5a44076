#include "ops/block_centroids/kernels.h"

#include "core/op.h"
#include "ops/block_centroids/cpu/rows.h"

namespace dk::block_centroids {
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

constinit Op op = {.name = "block_centroids", .built_in = kTable};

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

constinit Op op = {.name = "block_centroids_backward", .built_in = kTable};

}  // namespace backward
}  // namespace dk::block_centroids
