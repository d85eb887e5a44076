#include <cstdint>

#include "ops/linear_attention/cuda/common.h"
#include "ops/linear_attention_backward/cuda/decay_sums.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/math.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::linear_attention::backward {
namespace {

using cuda::kWarpSize;

constexpr int kThreads = 512;

__device__ __forceinline__ float token_sum(const Sequences& sequences, const DecaySums& sums,
                                           int64_t head, int64_t position) {
  if (!is_in_sequence(sequences, position)) return 0;
  float sum = 0;
  for (int64_t part = 0; part < sums.parts; ++part) sum += *sums.at(part, head, position);
  return sum;
}

__global__ void __launch_bounds__(kThreads)
    token_sums_kernel(const __grid_constant__ Sequences sequences, DecaySums sums, View<3> out) {
  cuda::wait_for_previous_grid();
  const cuda::Share share = cuda::share_of_grid();
  for (int64_t i = share.index; i < sums.positions * sums.heads; i += share.count) {
    const int64_t head = i % sums.heads;
    const int64_t position = i / sums.heads;
    out.store(out.offset(position / sequences.tokens, position % sequences.tokens, head),
              token_sum(sequences, sums, head, position));
  }
}

__global__ void __launch_bounds__(kThreads)
    head_sums_kernel(const __grid_constant__ Sequences sequences, DecaySums sums, View<1> out) {
  cuda::wait_for_previous_grid();
  float* warp_sums = cuda::dynamic_shared<float>();
  for (int64_t head = blockIdx.x; head < sums.heads; head += gridDim.x) {
    float sum = 0;
    if (sequences.cu_seqlens) {
      for (int64_t position = threadIdx.x; position < sums.positions; position += kThreads) {
        sum += token_sum(sequences, sums, head, position);
      }
    } else {  // With no branch between them, many loads are in flight.
      for (int64_t part = 0; part < sums.parts; ++part) {
#pragma unroll 16
        for (int64_t position = threadIdx.x; position < sums.positions; position += kThreads) {
          sum += *sums.at(part, head, position);
        }
      }
    }
    warp_sums[threadIdx.x / kWarpSize] = cuda::warp_sum(sum);
    __syncthreads();
    if (threadIdx.x == 0) {
      float total = 0;
      for (int warp = 0; warp < kThreads / kWarpSize; ++warp) total += warp_sums[warp];
      out.store(out.offset(head), total);
    }
    __syncthreads();
  }
}

}  // namespace

void add_decay_sums(const Problem& p, const Context& context, const DecaySums& sums) {
  const auto shape = [](int64_t blocks) -> cuda::LaunchShape {
    return {lesser(blocks, cuda::kMaxGridX), kThreads, kThreads / kWarpSize * sizeof(float),
            /*overlap=*/true};
  };
  const Sequences& sequences = p.forward.sequences;
  if (p.grad_g) {
    const auto blocks = ceil_div<int64_t>(sums.positions * sums.heads, kThreads);
    cuda::launch<token_sums_kernel>(context, shape(blocks), sequences, sums, p.grad_g);
  } else if (p.grad_per_head) {
    cuda::launch<head_sums_kernel>(context, shape(sums.heads), sequences, sums, p.grad_per_head);
  }
}

}  // namespace dk::linear_attention::backward
