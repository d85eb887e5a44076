#include <cstdint>

#include "ops/mixer/staging.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::mixer {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    staging_kernel(const __grid_constant__ Problem p, const __grid_constant__ Staging staging,
                   int32_t* error_flag) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const int64_t first = blockIdx.y * kThreads + threadIdx.x;
  const int32_t faults = Stager<float>(p, staging, blockIdx.x, first, gridDim.y * kThreads).run();
  if (first == 0) cuda::report_faults({.faults = faults}, error_flag);
}

}  // namespace

void launch_staging(const Problem& p, const Staging& staging, const Context& context) {
  constexpr int64_t kMostBlocks = 128;  // For a sequence
  constexpr int64_t kElementsEach = 8;
  int64_t work = p.checkpoints.per_sequence > 0 ? p.channels() : 1;
  if (p.journal) work = p.rule.value_heads * p.rule.key_dim * p.rule.value_dim / kElementsEach + 1;
  const cuda::Extent grid(p.rule.sequences.count,
                          lesser(ceil_div<int64_t>(work, kThreads), kMostBlocks));
  cuda::launch<staging_kernel>(context, {grid, kThreads, 0, /*overlap=*/true}, p, staging,
                               context.error_flag);
}

}  // namespace dk::mixer
