// The walk on a GPU, for any sizes, strides and dtypes. A block keeps its states in the workspace.
#include <cstddef>
#include <cstdint>

#include "ops/mixer/kernels.h"
#include "ops/mixer/walk.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::mixer {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kMostBlocks = 512;  // Bounds the workspace.

struct Block {
  int32_t* error_flag;

  template <class Visit>
  __device__ __forceinline__ void each(int64_t count, const Visit& visit) const {
    for (int64_t i = threadIdx.x; i < count; i += kThreads) visit(i);
    __syncthreads();
  }
  __device__ __forceinline__ void report(int32_t faults) const {
    if (threadIdx.x == 0) cuda::report_faults({.faults = faults}, error_flag);
  }
};

__global__ void __launch_bounds__(kThreads)
    general_kernel(const __grid_constant__ Problem p, float* workspace, int32_t* error_flag) {
  const delta_rule::Problem& rule = p.rule;
  float* scratch = workspace + blockIdx.x * walk_scratch(p);
  for (int64_t item = blockIdx.x; item < rule.sequences.count * rule.key_heads; item += gridDim.x) {
    Walk<float, Block>(p, item / rule.key_heads, item % rule.key_heads, scratch, {error_flag})
        .run();
  }
  cuda::zero_gaps(rule.sequences, rule.o, rule.value_heads, rule.value_dim);
}

int64_t walking_blocks(const Problem& p) {
  return lesser(p.rule.sequences.count * p.rule.key_heads, kMostBlocks);
}

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return sizeof(float) * walking_blocks(p) * walk_scratch(p);
}

// Without sequences, one block still zeroes the outputs.
void run(const Problem& p, const Context& context) {
  cuda::launch<general_kernel>(context, {greater<int64_t>(walking_blocks(p), 1), kThreads}, p,
                               static_cast<float*>(context.workspace), context.error_flag);
}

}  // namespace

constinit const Kernel<Problem> kCudaGeneral = {.name = "cuda_general",
                                                .backend = Backend::kCuda,
                                                .general = true,
                                                .workspace_bytes = workspace_bytes,
                                                .run = run};

}  // namespace dk::mixer
