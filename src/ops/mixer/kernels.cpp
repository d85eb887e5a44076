#include "ops/mixer/kernels.h"

#include "core/op.h"
#include "ops/mixer/cpu/rows.h"

namespace dk::mixer {
namespace {

// Best first. Each device's rows end with one that takes every call.
// clang-format off
constexpr Row* kTable[] = {
#ifdef DK_WITH_SM90
    &row<kCudaHopperStep>,
#endif
#ifdef DK_WITH_CUDA
    &row<kCudaStep>,
#endif
#ifdef DK_WITH_SM90
    &row<kCudaHopperRelay>,
#endif
#ifdef DK_WITH_CUDA
    &row<kCudaParts>,
    &row<kCudaGeneral>,
#endif
    &row<kWebGpuGeneral>,
    DK_CPU_ROWS(kCpuParts),
    &row<kCpuGeneral>,
    &row<kReference>,
};

// A commit is a call without tokens. Its rows have counters of their own.
template <const Kernel<Problem>& kKernel>
constinit BuiltInRow<Problem> commit_row{&kKernel};
#define DK_SIMD_COMMIT_ROW(isa) &commit_row<isa::kKernel>,

constexpr Row* kCommitTable[] = {
#ifdef DK_WITH_CUDA
    &commit_row<kCudaStep>,
    &commit_row<kCudaGeneral>,
#endif
    &commit_row<kWebGpuGeneral>,
    DK_FOR_EACH_ISA(DK_SIMD_COMMIT_ROW)
    &commit_row<kCpuGeneral>,
    &commit_row<kReference>,
};
// clang-format on

}  // namespace

constinit Op op = {.name = "mixer", .built_in = kTable};
constinit Op commit_op = {.name = "mixer_commit", .built_in = kCommitTable};

}  // namespace dk::mixer
