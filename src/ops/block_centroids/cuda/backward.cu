// The centroids' gradient on CUDA. A warp takes 64 bytes of each key in a block, and holds up to 64
// such keys in registers between finding their maximum and writing their gradients.
#include <cstdint>

#include "ops/block_centroids/kernels.h"
#include "ops/block_centroids/walk.h"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/math.cuh"

namespace dk::block_centroids::backward {
namespace {

constexpr int64_t kThreads = 128;
constexpr int kAcross = 4;                         // Lanes across a key.
constexpr int kAlong = cuda::kWarpSize / kAcross;  // Lanes along the tokens.
constexpr int kDepth = 8;                          // Tokens to a lane.
constexpr int64_t kChunk = int64_t{kAlong} * kDepth;

// A lane's keys in a chunk: every kAlong-th of those left.
template <class T>
struct Keys {
  using Piece = cuda::Vector<T>;
  static constexpr int kSize = cuda::kVectorSize<T>;

  Piece pieces[kDepth];
  int count;

  __device__ __forceinline__ void load(const View<3>& view, int64_t offset, int64_t left) {
    count = static_cast<int>(lesser<int64_t>(ceil_div<int64_t>(left, kAlong), kDepth));
    const float nothing[kSize] = {};
#pragma unroll
    for (int j = 0; j < kDepth; ++j, offset += kAlong * view.stride[1]) {
      pieces[j] = Piece::pack(nothing);
      if (j < count) pieces[j] = Piece::load(static_cast<const T*>(view.data) + offset);
    }
  }

  __device__ __forceinline__ void add_to(Peak<float> (&peaks)[kSize]) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      float most = peaks[i].most;
#pragma unroll
      for (int j = 0; j < kDepth; ++j) {
        if (j < count) most = cuda::max_or_nan(most, pieces[j][i]);
      }
      peaks[i].raise(most);
#pragma unroll
      for (int j = 0; j < kDepth; ++j) {
        if (j < count && pieces[j][i] == most) peaks[i].ties += 1;
      }
    }
  }

  __device__ __forceinline__ void store(const Shares<float> (&shares)[kSize], const View<3>& view,
                                        int64_t offset) const {
#pragma unroll
    for (int j = 0; j < kDepth; ++j, offset += kAlong * view.stride[1]) {
      float grads[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) grads[i] = shares[i](pieces[j][i]);
      if (j < count) Piece::pack(grads).store_global(static_cast<T*>(view.data) + offset);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    rows_kernel(const __grid_constant__ Problem p, int64_t blocks, int64_t strips) {
  constexpr int kSize = cuda::kVectorSize<T>;
  const block_centroids::Problem& f = p.forward;
  const int64_t index = (blockIdx.x * kThreads + threadIdx.x) / cuda::kWarpSize;
  const int64_t task = index / strips;
  const int64_t row = task / blocks;
  const int64_t block = task - row * blocks;
  const int along = static_cast<int>(threadIdx.x % cuda::kWarpSize / kAcross);
  const int64_t d = ((index - task * strips) * kAcross + threadIdx.x % kAcross) * kSize;
  const int64_t begin = block * f.positions.block_size;
  const int64_t count = lesser(f.positions.block_size, f.tokens - begin);
  const int64_t zeros = padding(f, count);
  const int64_t first = begin + along;
  const int64_t end = d < f.channels ? begin + count : 0;
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  if (row >= f.batch) return;

  uint32_t grads[kSize] = {};
  Peak<float> peaks[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (end > 0)
      grads[i] = cuda::fetch(p.grad_centroids, p.grad_centroids.offset(row, block, d + i));
    peaks[i] = Peak<float>::of_zeros(along == 0 ? zeros : 0);
  }
  Keys<T> keys = {};
  int64_t t = first;
#pragma unroll 1
  for (; t < end; t += kChunk) {
    keys.load(f.keys, f.keys.offset(row, t, d), end - t);
    keys.add_to(peaks);
  }

  Shares<float> shares[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    float most = peaks[i].most;
#pragma unroll
    for (int distance = kAcross; distance < cuda::kWarpSize; distance *= 2) {
      most = cuda::max_or_nan(most, __shfl_xor_sync(cuda::kAllLanes, most, distance));
    }
    peaks[i].raise(most);
    peaks[i].ties = cuda::warp_sum<kAlong, kAcross>(peaks[i].ties);
    shares[i] =
        Shares<float>::of(peaks[i], cuda::widen(p.grad_centroids.dtype, grads[i]), count + zeros);
  }
  // Backwards, as the last chunk is still at hand.
#pragma unroll 1
  for (t -= kChunk; t >= first; t -= kChunk) {
    if (t + kChunk < end) keys.load(f.keys, f.keys.offset(row, t, d), end - t);
    keys.store(shares, p.grad_keys, p.grad_keys.offset(row, t, d));
  }
}

__global__ void __launch_bounds__(kThreads)
    general_kernel(const __grid_constant__ Problem p, int64_t blocks) {
  const int64_t channels = p.forward.channels;
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x;
       index < p.forward.batch * blocks * channels; index += gridDim.x * kThreads) {
    run_channel<float>(p, index / channels / blocks, index / channels % blocks, index % channels);
  }
}

int64_t block_count(const Problem& p) {
  return ceil_div(p.forward.tokens, p.forward.positions.block_size);
}

void run_rows(const Problem& p, const Context& context) {
  cuda::with_element_type(p.forward.keys.dtype, [&]<class T>(T) {
    const auto strips = ceil_div<int64_t>(p.forward.channels, kAcross * cuda::kVectorSize<T>);
    const int64_t threads = p.forward.batch * block_count(p) * strips * cuda::kWarpSize;
    cuda::launch<rows_kernel<T>>(
        context, {.grid = ceil_div(threads, kThreads), .block = kThreads, .overlap = true}, p,
        block_count(p), strips);
  });
}

void run_general(const Problem& p, const Context& context) {
  const int64_t threads = p.forward.batch * block_count(p) * p.forward.channels;
  cuda::launch<general_kernel>(
      context, {lesser(ceil_div(threads, kThreads), cuda::kMaxGridX), kThreads}, p, block_count(p));
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  const View<3>& keys = p.forward.keys;
  const bool whole = p.forward.channels * size_of(keys.dtype) % 16 == 0;
  return whole && keys.has_aligned_rows(2, 16) && p.grad_keys.has_aligned_rows(2, 16)
             ? accepts()
             : declines("the rows of keys or grad_keys are not dense multiples of 16 bytes");
}

}  // namespace

constinit const Kernel<Problem> kCudaRows = {
    .name = "cuda_rows", .backend = Backend::kCuda, .supports = supports, .run = run_rows};
constinit const Kernel<Problem> kCudaGeneral = {
    .name = "cuda_general", .backend = Backend::kCuda, .general = true, .run = run_general};

}  // namespace dk::block_centroids::backward
