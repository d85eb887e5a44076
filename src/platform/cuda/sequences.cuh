// What every kernel owes to sequences it does not compute: the error flag, and rows of zeros.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/sequences.h"

namespace dk::cuda {

// One thread for each sequence is enough.
__device__ __forceinline__ void report_faults(const Sequence& sequence, int32_t* error_flag) {
  if (sequence.faults != 0 && error_flag != nullptr) atomicOr(error_flag, sequence.faults);
}

// Workers that share a loop: this one takes the steps `index`, `index + count`, and so on.
struct Share {
  int64_t index;
  int64_t count;
};

__device__ __forceinline__ Share share_of_block() { return {threadIdx.x, blockDim.x}; }

// For one-dimensional blocks.
__device__ __forceinline__ Share share_of_grid() {
  const int64_t block = (int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int64_t blocks = int64_t{gridDim.x} * gridDim.y * gridDim.z;
  return {block * blockDim.x + threadIdx.x, blocks * blockDim.x};
}

// Zeroes the tokens `range` of one row of `out`, which is [batch, token, head, channel].
__attribute__((noinline)) inline __device__ void zero_rows(const View<4>& out, int64_t batch,
                                                           TokenRange range, int64_t heads,
                                                           int64_t channels, Share share) {
  const int64_t elements = (range.end - range.begin) * heads * channels;
  for (int64_t i = share.index; i < elements; i += share.count) {
    const int64_t row = i / channels;
    out.store(out.offset(batch, range.begin + row / heads, row % heads, i % channels), 0.0F);
  }
}

// Zeroes the packed tokens that belong to no sequence. Every thread of the grid calls it.
__device__ __forceinline__ void zero_gaps(const Sequences& sequences, const View<4>& out,
                                          int64_t heads, int64_t channels) {
  if (!sequences.cu_seqlens) return;
  const TokenRange leading = sequences.leading_gap();
  const TokenRange trailing = sequences.trailing_gap();
  if (leading.begin < leading.end) zero_rows(out, 0, leading, heads, channels, share_of_grid());
  if (trailing.begin < trailing.end) zero_rows(out, 0, trailing, heads, channels, share_of_grid());
}

}  // namespace dk::cuda
