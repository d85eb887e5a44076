// The general CUDA product: any dtypes and strides, in true float32.
#include <cstdint>

#include "ops/affine_matmul/kernels.h"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/math.cuh"

namespace dk::affine_matmul {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / cuda::kWarpSize;
constexpr int kWarpTokens = 4;
constexpr int64_t kMostTokensByWarp = 16;

constexpr int kRun = 4;  // The columns that a thread reads at once.

// A run of a dense row. Reading is apart from converting, so that many reads can be in flight.
class ElementRun {
 public:
  __device__ __forceinline__ void fetch(const View<2>& view, int64_t row, int64_t column,
                                        int64_t depth) {
    const int64_t first = view.offset(row, column);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (column + i < depth) bits_[i] = cuda::fetch(view, first + i * view.stride[1]);
    }
  }

  // Zero where nothing was read.
  [[nodiscard]] __device__ __forceinline__ float get(dk_dtype dtype, int i) const {
    return cuda::widen(dtype, bits_[i]);
  }

 private:
  uint32_t bits_[kRun] = {};
};

// Zeros past the end of the row. A run of codes lies within two words and one group.
__device__ __forceinline__ void load_weights(const Problem& p, int64_t row, int64_t column,
                                             float (&to)[kRun]) {
  if (p.bits == 0 || column >= p.depth) {
    ElementRun run;
    run.fetch(p.weight, row, column, p.depth);
#pragma unroll
    for (int i = 0; i < kRun; ++i) to[i] = run.get(p.weight.dtype, i);
    return;
  }
  const auto bit = static_cast<uint64_t>(column * p.bits);
  const uint32_t low = *p.weight.pointer<uint32_t>(row, bit / kWordBits);
  const uint32_t high = *p.weight.pointer<uint32_t>(row, (bit + kRun * p.bits - 1) / kWordBits);
  const uint32_t scale = cuda::fetch(p.scales, p.scales.offset(row, column >> p.group_shift));
  const uint32_t bias = cuda::fetch(p.biases, p.biases.offset(row, column >> p.group_shift));
  const uint32_t codes = __funnelshift_r(low, high, bit % kWordBits);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const auto code = static_cast<float>(codes >> i * p.bits & ((1U << p.bits) - 1));
    to[i] = fmaf(cuda::widen(p.scales.dtype, scale), code, cuda::widen(p.scales.dtype, bias));
  }
}

// A warp takes a row of W and a few tokens. A token's bits do not depend on the others.
__global__ void __launch_bounds__(kThreads, 4) by_warp_kernel(const __grid_constant__ Problem p) {
  const int64_t task = int64_t{blockIdx.x} * kWarps + threadIdx.x / cuda::kWarpSize;
  const int64_t row = task % p.rows;
  const int64_t first = task / p.rows * kWarpTokens;
  if (first >= p.tokens) return;
  const auto tokens = static_cast<int>(lesser<int64_t>(kWarpTokens, p.tokens - first));
  const auto lane = static_cast<int>(threadIdx.x % cuda::kWarpSize);
  float sums[kWarpTokens] = {};
#pragma unroll 1
  for (int64_t column = lane * kRun; column < p.depth; column += cuda::kWarpSize * kRun) {
    ElementRun x[kWarpTokens];
#pragma unroll
    for (int t = 0; t < kWarpTokens; ++t) {
      if (t < tokens) x[t].fetch(p.x, first + t, column, p.depth);
    }
    float weights[kRun];
    load_weights(p, row, column, weights);
#pragma unroll
    for (int t = 0; t < kWarpTokens; ++t) {
      if (t >= tokens) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums[t] = fmaf(x[t].get(p.x.dtype, i), weights[i], sums[t]);
    }
  }
  cuda::warp_sums<cuda::kWarpSize>(sums);
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    if (lane == i && i < tokens) p.y.store(p.y.offset(first + i, row), sums[i]);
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
__global__ void __launch_bounds__(kThreads, 3) by_tile_kernel(const __grid_constant__ Problem p) {
  Step& step = *cuda::dynamic_shared<Step>();
  const auto row_tiles = ceil_div<int64_t>(p.rows, kSide);
  const int64_t first_row = blockIdx.x % row_tiles * kSide;
  const int64_t first_token = blockIdx.x / row_tiles * kSide;
  const auto own_row = static_cast<int>(threadIdx.x % kAcross);
  const auto own_token = static_cast<int>(threadIdx.x / kAcross);
  float sums[kShare * kShare] = {};
  for (int64_t first = 0; first < p.depth; first += kStepColumns) {
    constexpr int kRuns = kStepColumns / kRun;
    const auto within = static_cast<int>(threadIdx.x % kRuns * kRun);
#pragma unroll 1
    for (auto i = static_cast<int>(threadIdx.x / kRuns); i < kSide; i += kThreads / kRuns) {
      ElementRun x;
      if (first_token + i < p.tokens) x.fetch(p.x, first_token + i, first + within, p.depth);
      float weights[kRun] = {};
      if (first_row + i < p.rows) load_weights(p, first_row + i, first + within, weights);
#pragma unroll
      for (int k = 0; k < kRun; ++k) {
        step.x[i][within + k] = x.get(p.x.dtype, k);
        step.weights[i][within + k] = weights[k];
      }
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
