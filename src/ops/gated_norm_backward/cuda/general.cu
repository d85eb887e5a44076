// The general CUDA kernel of the norm's gradients: any size, strides and dtypes, a warp to a row.
// Also the kernel that adds up the partial sums.
#include <cstdint>

#include "ops/gated_norm/cuda/gate.cuh"
#include "ops/gated_norm_backward/cuda/sums.h"
#include "ops/gated_norm_backward/kernels.h"
#include "platform/cuda/device.h"
#include "platform/cuda/launch.cuh"

namespace dk::gated_norm::backward {
namespace {

using cuda::kWarpSize;

// A block adds up 8 channels, one sector of memory, of one gradient.
constexpr int kSumChannels = 8;
constexpr int kSumThreads = 256;

__global__ void __launch_bounds__(kSumThreads)
    sums_kernel(const __grid_constant__ Problem p, const float* partial, int64_t parts) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const View<1>& gradient = blockIdx.y == 0 ? p.grad_weight : p.grad_bias;
  if (!gradient) return;
  const int64_t channels = p.forward.channels;
  const int64_t d = int64_t{blockIdx.x} * kSumChannels + threadIdx.x % kSumChannels;
  float sum = 0;
  if (d < channels) {
#pragma unroll 8
    for (int64_t part = threadIdx.x / kSumChannels; part < parts;
         part += kSumThreads / kSumChannels) {
      sum += partial[(part * 2 + blockIdx.y) * channels + d];
    }
  }
  __shared__ float sums[kSumThreads];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kSumChannels || d >= channels) return;
#pragma unroll
  for (int i = kSumChannels; i < kSumThreads; i += kSumChannels) sum += sums[threadIdx.x + i];
  gradient.store(gradient.offset(d), sum);
}

// Adds the row's shares of grad_weight and grad_bias to `sums`, unless it is null.
__device__ __forceinline__ void run_row(const Problem& p, RowIndex row, float* sums) {
  const gated_norm::Problem& f = p.forward;
  const auto load = [&](const View<4>& view, int64_t d) {
    return view ? view.load<float>(row.offset(view, d)) : 0.0F;
  };
  float squares = 0;
  float product = 0;
  for (int64_t d = threadIdx.x; d < f.channels; d += kWarpSize) {
    const auto sum = f.input<float>(row, d);
    const float gate = activate_with_slope(f.gate, load(f.z, d)).value;
    squares += sum * sum;
    product += load(p.grad_y, d) * gate * f.scale<float>(d) * sum;
  }
  const auto channels = static_cast<float>(f.channels);
  const float inverse = rsqrtf(cuda::warp_sum(squares) / channels + static_cast<float>(f.eps));
  const float mean = cuda::warp_sum(product) * inverse / channels;
  for (int64_t d = threadIdx.x; d < f.channels; d += kWarpSize) {
    const float n = f.input<float>(row, d) * inverse;
    const GateAndSlope gate = activate_with_slope(f.gate, load(f.z, d));
    const float grad_y = load(p.grad_y, d);
    const float grad_affine = grad_y * gate.value;
    const auto scale = f.scale<float>(d);
    const float grad_x = inverse * (grad_affine * scale - n * mean) + load(p.grad_sum, d);
    p.grad_x.store(row.offset(p.grad_x, d), grad_x);
    if (p.grad_residual) p.grad_residual.store(row.offset(p.grad_residual, d), grad_x);
    p.grad_z.store(row.offset(p.grad_z, d), grad_y * (n * scale + f.offset<float>(d)) * gate.slope);
    if (sums == nullptr) continue;
    sums[d] += grad_affine * n;
    sums[f.channels + d] += grad_affine;
  }
}

__global__ void __launch_bounds__(kWarpSize)
    general_kernel(const __grid_constant__ Problem p, float* partial) {
  const gated_norm::Problem& f = p.forward;
  float* sums = p.sums_rows() ? partial + blockIdx.x * f.channels * 2 : nullptr;
  for (int64_t d = threadIdx.x; sums != nullptr && d < f.channels; d += kWarpSize) {
    sums[d] = sums[f.channels + d] = 0;
  }
  for (int64_t row = blockIdx.x; row < f.rows; row += gridDim.x) run_row(p, f.locate(row), sums);
}

// Enough warps to fill the device, unless their sums would pass 32 MB.
int64_t warp_count(const Problem& p, const Context& context) {
  constexpr int64_t kMostSums = int64_t{1} << 22;
  const int64_t resident = int64_t{32} * cuda::device_info(context.device.index).multiprocessors;
  return lesser(lesser(p.forward.rows, resident), ceil_div(kMostSums, p.forward.channels));
}

size_t workspace_bytes(const Problem& p, const Context& context) {
  return partial_sums_bytes(p, warp_count(p, context));
}

void run(const Problem& p, const Context& context) {
  const int64_t warps = warp_count(p, context);
  cuda::launch<general_kernel>(context, {warps, kWarpSize}, p,
                               static_cast<float*>(context.workspace));
  add_partial_sums(p, context, warps);
}

}  // namespace

void add_partial_sums(const Problem& p, const Context& context, int64_t parts) {
  if (!p.sums_rows()) return;
  const cuda::Extent grid = {ceil_div<int64_t>(p.forward.channels, kSumChannels),
                             p.grad_bias ? 2 : 1};
  cuda::launch<sums_kernel>(context, {.grid = grid, .block = kSumThreads, .overlap = true}, p,
                            static_cast<const float*>(context.workspace), parts);
}

constinit const Kernel<Problem> kCudaGeneral = {.name = "cuda_general",
                                                .backend = Backend::kCuda,
                                                .general = true,
                                                .workspace_bytes = workspace_bytes,
                                                .run = run};

}  // namespace dk::gated_norm::backward
