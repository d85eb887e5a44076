// The general CUDA product: any dtypes and strides, in true float32.
#include <cstdint>

#include "ops/affine_matmul/kernels.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/math.cuh"

namespace dk::affine_matmul {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / cuda::kWarpSize;
constexpr int kWarpTokens = 4;
constexpr int64_t kMostTokensByWarp = 16;

// A warp takes a row of W and a few tokens. A token's bits do not depend on the others.
__global__ void __launch_bounds__(kThreads) by_warp_kernel(const __grid_constant__ Problem p) {
  const int64_t task = int64_t{blockIdx.x} * kWarps + threadIdx.x / cuda::kWarpSize;
  const int64_t row = task % p.rows;
  const int64_t first = task / p.rows * kWarpTokens;
  if (first >= p.tokens) return;
  const auto lane = static_cast<int>(threadIdx.x % cuda::kWarpSize);
  float sums[kWarpTokens] = {};
#pragma unroll 1
  for (int64_t column = lane; column < p.depth; column += cuda::kWarpSize) {
    const auto weight = p.element<float>(row, column);
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      if (first + i >= p.tokens) break;
      sums[i] = fmaf(p.x.load<float>(p.x.offset(first + i, column)), weight, sums[i]);
    }
  }
  cuda::warp_sums<cuda::kWarpSize>(sums);
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    if (lane == i && first + i < p.tokens) p.y.store(p.y.offset(first + i, row), sums[i]);
  }
}

constexpr int kSide = 64;
constexpr int kStepColumns = 32;
constexpr int kShare = 4;  // A thread's tokens, and its rows.
constexpr int kAcross = kSide / kShare;
static_assert(kAcross * kAcross == kThreads);

struct Step {
  float x[kSide][kStepColumns + 1];
  float weights[kSide][kStepColumns + 1];
};

// A block takes a square of y, and shares each weight among its tokens.
__global__ void __launch_bounds__(kThreads) by_tile_kernel(const __grid_constant__ Problem p) {
  Step& step = *cuda::dynamic_shared<Step>();
  const auto row_tiles = ceil_div<int64_t>(p.rows, kSide);
  const int64_t first_row = blockIdx.x % row_tiles * kSide;
  const int64_t first_token = blockIdx.x / row_tiles * kSide;
  const auto own_row = static_cast<int>(threadIdx.x % kAcross);
  const auto own_token = static_cast<int>(threadIdx.x / kAcross);
  float sums[kShare * kShare] = {};
  for (int64_t first = 0; first < p.depth; first += kStepColumns) {
    const auto within = static_cast<int>(threadIdx.x % kStepColumns);
    const int64_t column = first + within;
#pragma unroll 1
    for (auto i = static_cast<int>(threadIdx.x / kStepColumns); i < kSide;
         i += kThreads / kStepColumns) {
      const bool has_x = column < p.depth && first_token + i < p.tokens;
      const bool has_weight = column < p.depth && first_row + i < p.rows;
      step.x[i][within] = has_x ? p.x.load<float>(p.x.offset(first_token + i, column)) : 0;
      step.weights[i][within] = has_weight ? p.element<float>(first_row + i, column) : 0;
    }
    __syncthreads();
    float partial[kShare * kShare] = {};  // Short sums keep the rounding errors small.
#pragma unroll 4
    for (int k = 0; k < kStepColumns && first_token + own_token < p.tokens; ++k) {
#pragma unroll
      for (int i = 0; i < kShare * kShare; ++i) {
        partial[i] += step.x[own_token + i / kShare * kAcross][k] *
                      step.weights[own_row + i % kShare * kAcross][k];
      }
    }
#pragma unroll
    for (int i = 0; i < kShare * kShare; ++i) sums[i] += partial[i];
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kShare * kShare; ++i) {
    const int64_t token = first_token + own_token + i / kShare * kAcross;
    const int64_t row = first_row + own_row + i % kShare * kAcross;
    if (token < p.tokens && row < p.rows) p.y.store(p.y.offset(token, row), sums[i]);
  }
}

void run(const Problem& p, const Context& context) {
  if (p.tokens <= kMostTokensByWarp || context.invariant) {
    const int64_t tasks = p.rows * ceil_div<int64_t>(p.tokens, kWarpTokens);
    cuda::launch<by_warp_kernel>(context, {ceil_div<int64_t>(tasks, kWarps), kThreads}, p);
  } else {
    const int64_t tiles = ceil_div<int64_t>(p.rows, kSide) * ceil_div<int64_t>(p.tokens, kSide);
    cuda::launch<by_tile_kernel>(context, {tiles, kThreads, sizeof(Step)}, p);
  }
}

}  // namespace

constinit const Kernel<Problem> kCudaGeneral = {
    .name = "cuda_general", .backend = Backend::kCuda, .general = true, .run = run};

}  // namespace dk::affine_matmul
