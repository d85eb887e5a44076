// What every kernel owes to sequences it does not compute: the error flag, and rows of zeros.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/sequences.h"

namespace dk::cuda {

// An element of an index tensor, read now and put together later so that reads can overlap.
class IndexBits {
 public:
  __device__ __forceinline__ IndexBits(const View<1>& view, int64_t n) : dtype_(view.dtype) {
    const int64_t at = view.offset(n);
    if (dtype_ == DK_INT32) single_ = static_cast<const int32_t*>(view.data)[at];
    if (dtype_ == DK_INT64) wide_ = static_cast<const int64_t*>(view.data)[at];
    if (dtype_ == DK_BOOL) byte_ = static_cast<const uint8_t*>(view.data)[at];
  }

  [[nodiscard]] __device__ __forceinline__ int64_t value_or(int64_t absent) const {
    return dtype_ == 0 ? absent : wide_ + single_ + byte_;
  }

 private:
  dk_dtype dtype_;
  int32_t single_ = 0;
  uint32_t byte_ = 0;
  int64_t wide_ = 0;
};

DK_INLINE bool has_indices(const Sequences& sequences) {
  return (sequences.cu_seqlens.dtype | sequences.read_slots.dtype | sequences.fresh.dtype) != 0;
}

// The same as sequences[n], with at most one wait for memory.
__device__ __forceinline__ Sequence fetch_sequence(const Sequences& sequences, int64_t n) {
  if (!has_indices(sequences) && n >= sequences.first_valid_slot) {
    return {.batch = n,
            .length = sequences.tokens,
            .read_slot = sequences.initial_slots == kNoSlot ? kNoSlot : n,
            .write_slot = sequences.final_slots == kNoSlot ? kNoSlot : n};
  }
  const IndexBits begin(sequences.cu_seqlens, n);
  const IndexBits end(sequences.cu_seqlens, n + 1);
  const IndexBits read(sequences.read_slots, n);
  const IndexBits write(sequences.write_slots, n);
  const IndexBits fresh(sequences.fresh, n);
  // The checks run on a call that has this sequence alone. The compiler keeps it in registers.
  int64_t values[] = {begin.value_or(0), end.value_or(sequences.tokens), read.value_or(n),
                      write.value_or(n), fresh.value_or(0)};
  Sequences alone = sequences;
  alone.cu_seqlens = {values, DK_INT64, {1}};
  alone.read_slots = {values + 2, DK_INT64};
  alone.write_slots = {values + 3, DK_INT64};
  alone.fresh = {values + 4, DK_INT64};
  Sequence sequence = alone[0];
  sequence.batch = sequences.cu_seqlens ? 0 : n;
  return sequence;
}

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
