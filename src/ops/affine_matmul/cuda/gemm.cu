// The prefill kernel for every card, and what the Hopper one shares with it.
#include "ops/affine_matmul/cuda/gemm.cuh"
#include "ops/affine_matmul/kernels.h"
#include "platform/cuda/device.h"

namespace dk::affine_matmul {
namespace gemm {
namespace {

struct PortableMma : cuda::WarpMma {
  static constexpr bool kPreparesFirst = true;  // Its products hold up the warp.
  static __device__ __forceinline__ void publish() {}
};

__global__ void __launch_bounds__(kThreads)
    add_parts_kernel(const __grid_constant__ Problem p, const float* sums, int parts) {
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row >= p.rows) return;
  float sum = 0;
#pragma unroll 4
  for (int part = 0; part < parts; ++part)
    sum += sums[(part * p.tokens + blockIdx.y) * p.rows + row];
  p.y.store(p.y.offset(blockIdx.y, row), sum);
}

void run_portable(const Problem& p, const Context& context) {
  p.x.dtype == DK_BFLOAT16 ? run<BFloat16, PortableMma>(p, context)
                           : run<Float16, PortableMma>(p, context);
}

}  // namespace

Split split_of(const Problem& p, const Context& context) {
  constexpr int64_t kLeastPartColumns = 4 * kStepColumns;
  const int64_t row_tiles = ceil_div<int64_t>(p.rows, kSide);
  const int64_t tiles = row_tiles * ceil_div<int64_t>(p.tokens, kSide);
  const int64_t resident = 2 * cuda::device_info(context.device.index).multiprocessors;
  const int64_t wanted = lesser(resident / greater<int64_t>(tiles, 1), p.depth / kLeastPartColumns);
  const auto columns =
      round_up<int64_t>(ceil_div(p.depth, greater<int64_t>(wanted, 1)), kStepColumns);
  return {row_tiles, tiles, static_cast<int>(ceil_div(p.depth, columns)),
          static_cast<int>(columns)};
}

Verdict supports(const Problem& p, const Context& context) {
  if (context.invariant) return declines("its sums are not those of decode");
  return fits_tensor_cores(p);
}

size_t workspace_bytes(const Problem& p, const Context& context) {
  const int parts = split_of(p, context).parts;
  return parts == 1 ? 0 : parts * p.tokens * p.rows * sizeof(float);
}

void add_parts(const Problem& p, const Context& context, int parts) {
  cuda::launch<add_parts_kernel>(context,
                                 {{ceil_div<int64_t>(p.rows, kThreads), p.tokens}, kThreads}, p,
                                 static_cast<const float*>(context.workspace), parts);
}

}  // namespace gemm

constinit const Kernel<Problem> kCudaGemm = {.name = "cuda_gemm",
                                             .backend = Backend::kCuda,
                                             .supports = gemm::supports,
                                             .workspace_bytes = gemm::workspace_bytes,
                                             .run = gemm::run_portable};

}  // namespace dk::affine_matmul
