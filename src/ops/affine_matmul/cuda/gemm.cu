// The prefill kernel for every card, and what the Hopper one shares with it.
#include "ops/affine_matmul/cuda/gemm.cuh"
#include "ops/affine_matmul/kernels.h"
#include "platform/cuda/device.h"

namespace dk::affine_matmul {
namespace gemm {
namespace {

// Starts copying a step of a dense matrix, with zeros past its rows and past column `end`.
template <class T>
__device__ __forceinline__ void copy_tile(Tile<T>& tile, const View<2>& from, int64_t first_row,
                                          int rows, int column, int end) {
  constexpr int kRowsAtOnce = kThreads / 8;
  const auto row = static_cast<int>(threadIdx.x / 8);
  const auto within = static_cast<int>(threadIdx.x % 8 * 8);
  const bool inside = column + within < end;
  const T* corner = from.pointer<T>(first_row) + (inside ? column + within : 0);
#pragma unroll
  for (int i = row; i < row + kSide; i += kRowsAtOnce) {
    cuda::copy_async(tile.at(i, within), corner + lesser(i, rows - 1) * from.stride[0],
                     inside && i < rows);
  }
}

struct Portable : cuda::WarpMma {
  static constexpr int kStages = 2;
  static constexpr bool kPreparesFirst = true;  // Its products hold up the warp.

  static Portable make(const Problem& /*p*/) { return {}; }

  static __device__ __forceinline__ void initialize(cuda::Barrier* /*arrived*/) {}

  template <class T>
  __device__ __forceinline__ void start_copies(const Problem& p, const Job& job, int column,
                                               Stage<T>& stage, cuda::Barrier& /*arrived*/) const {
    copy_tile(stage.x, p.x, job.first_token, job.tokens, column, job.end_column);
    if (p.bits == 0)
      copy_tile(stage.weights, p.weight, job.first_row, job.rows, column, job.end_column);
  }

  static __device__ __forceinline__ void wait_for_copies(cuda::Barrier& /*arrived*/,
                                                         uint32_t /*parity*/) {
    cuda::wait_for_copies();
  }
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
  p.x.dtype == DK_BFLOAT16 ? run<BFloat16, Portable>(p, context)
                           : run<Float16, Portable>(p, context);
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
