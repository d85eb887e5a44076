// The centroids on CUDA. A thread adds up a few channels of one block, token by token.
#include <cstdint>

#include "ops/block_centroids/kernels.h"
#include "ops/block_centroids/walk.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/vector.cuh"

namespace dk::block_centroids {
namespace {

constexpr int64_t kThreads = 64;

// A block has few threads, so their pieces are small, and they load many at once.
constexpr int64_t kPieceBytes = 8;

// Calls `action(row, first position, job, piece)` for this thread's share of the work.
template <class Action>
__device__ __forceinline__ void for_each_piece(const Problem& p, int64_t pieces, int64_t jobs,
                                               int32_t* error_flag, Action action) {
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < p.batch * jobs * pieces;
       index += gridDim.x * kThreads) {
    const int64_t task = index / pieces;
    const int64_t row = task / jobs;
    const int64_t first = p.positions.first(row);
    if (first < 0) continue;
    if (!p.positions.offsets || p.fits(first)) {
      action(row, first, task - row * jobs, index - task * pieces);
    } else if (error_flag != nullptr && index == row * jobs * pieces) {
      atomicOr(error_flag, DK_FLAG_BAD_LENGTHS);
    }
  }
}

// Adds the tokens from `keys`, kDepth at a time, while that many are left.
template <int kDepth, class T, int kSize>
__device__ __forceinline__ void add_tokens(Tally<float> (&tallies)[kSize], const T*& keys,
                                           int64_t stride, int64_t& left) {
#pragma unroll 1
  for (; left >= kDepth; left -= kDepth) {
    cuda::Vector<T, kSize> pieces[kDepth];
#pragma unroll
    for (auto& piece : pieces) {
      piece = cuda::Vector<T, kSize>::load(keys);
      keys += stride;
    }
#pragma unroll
    for (const auto& piece : pieces) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        tallies[i].sum += piece[i];
        tallies[i].most = cuda::max_or_nan(tallies[i].most, piece[i]);
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 8)
    rows_kernel(const __grid_constant__ Problem p, int64_t jobs, int32_t* error_flag) {
  constexpr int kSize = kPieceBytes / sizeof(T);
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const auto add_up = [&](int64_t row, int64_t first, int64_t job, int64_t piece) {
    for_each_segment(p, first, job, [&](const Segment& segment) {
      const int64_t d = piece * kSize;
      Tally<float> tallies[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) tallies[i].resume(p, row, segment, d + i);
      int64_t left = segment.end - segment.begin;
      const T* keys = left > 0 ? p.keys.pointer<T>(row, segment.begin, d) : nullptr;
      add_tokens<32>(tallies, keys, p.keys.stride[1], left);
      add_tokens<8>(tallies, keys, p.keys.stride[1], left);
      add_tokens<1>(tallies, keys, p.keys.stride[1], left);
#pragma unroll
      for (int i = 0; i < kSize; ++i) tallies[i].finish(p, row, segment, d + i);
    });
  };
  for_each_piece(p, p.channels / kSize, jobs, error_flag, add_up);
}

__global__ void __launch_bounds__(kThreads)
    general_kernel(const __grid_constant__ Problem p, int64_t jobs, int32_t* error_flag) {
  cuda::wait_for_previous_grid();
  for_each_piece(p, p.channels, jobs, error_flag,
                 [&](int64_t row, int64_t first, int64_t job, int64_t d) {
                   run_channel<float>(p, row, first, job, d);
                 });
}

template <auto kKernel>
void start(const Problem& p, const Context& context, int64_t pieces) {
  const int64_t jobs = jobs_per_row(p);
  const int64_t blocks = lesser(ceil_div(p.batch * jobs * pieces, kThreads), cuda::kMaxGridX);
  cuda::launch<kKernel>(context, {.grid = blocks, .block = kThreads, .overlap = true}, p, jobs,
                        context.error_flag);
}

void run_rows(const Problem& p, const Context& context) {
  cuda::with_element_type(p.keys.dtype, [&]<class T>(T) {
    start<rows_kernel<T>>(p, context, p.channels * int64_t{sizeof(T)} / kPieceBytes);
  });
}

void run_general(const Problem& p, const Context& context) {
  start<general_kernel>(p, context, p.channels);
}

// The general kernel is not much slower, so the fall to it is silent.
Verdict supports(const Problem& p, const Context& /*context*/) {
  const bool whole = p.channels * size_of(p.keys.dtype) % kPieceBytes == 0;
  return whole && p.keys.has_aligned_rows(2, kPieceBytes)
             ? accepts()
             : declines("the rows of keys are not dense multiples of 8 bytes");
}

}  // namespace

constinit const Kernel<Problem> kCudaRows = {
    .name = "cuda_rows", .backend = Backend::kCuda, .supports = supports, .run = run_rows};
constinit const Kernel<Problem> kCudaGeneral = {
    .name = "cuda_general", .backend = Backend::kCuda, .general = true, .run = run_general};

}  // namespace dk::block_centroids
