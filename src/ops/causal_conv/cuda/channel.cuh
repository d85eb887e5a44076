// One channel of one sequence, at any strides: its history, its outputs and its final state.
//
// Every kernel gives the states of a sequence's channel to a single thread, which also computes the
// outputs that reach back into the history. It reads before it writes, so in-place states cannot
// race. All kernels add taps in the same order, and so give the same bits.
#pragma once

#include <cstdint>

#include "ops/causal_conv/problem.h"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/math.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::causal_conv {

template <int kSize>
__device__ __forceinline__ void activate(dk_activation activation, float (&values)[kSize]) {
  if (activation == DK_ACTIVATION_SILU) {
#pragma unroll
    for (float& x : values) x = __fmul_rn(x, cuda::fast_sigmoid(x));  // Never fused with an add.
  } else if (activation == DK_ACTIVATION_RELU) {
#pragma unroll
    for (float& x : values) x = x < 0 ? 0 : x;
  }
}

// The history has the id of the first token. The sequence must not be empty.
__device__ __forceinline__ int64_t id_at(const Problem& p, const Sequence& sequence, int64_t t) {
  if (!p.seq_idx) return 0;
  const int64_t token = sequence.begin + greater(t, int64_t{0});
  return p.seq_idx.load_integer(p.seq_idx.offset(sequence.batch, token));
}

// The same tensor with a head axis, as the functions that zero rows take it.
DK_INLINE View<4> rows_of(const View<3>& y) {
  return {y.data, y.dtype, {y.stride[0], y.stride[1], 0, y.stride[2]}};
}

__device__ __forceinline__ void zero_gaps(const Problem& p) {
  if (p.sequences.cu_seqlens && p.y) cuda::zero_gaps(p.sequences, rows_of(p.y), 1, p.channels);
}

// Time 0 is the sequence's first token, and the initial state lies before that.
class Channel {
 public:
  __device__ __forceinline__ Channel(const Problem& p, int64_t n, int64_t channel)
      : p_(p), sequence_(cuda::fetch_sequence(p.sequences, n)), channel_(channel) {
    if (p.ring_positions) {
      const int64_t position = p.ring_positions.load_integer(p.ring_positions.offset(n));
      ring_size_ = greater(greater(p.initial_columns, p.final_columns), int64_t{1});
      ring_start_ = wrap(position);
    }
  }

  [[nodiscard]] __device__ __forceinline__ const Sequence& sequence() const { return sequence_; }

  [[nodiscard]] __device__ __forceinline__ int64_t offset(const View<3>& view, int64_t t) const {
    return view.offset(sequence_.batch, sequence_.begin + t, channel_);
  }

  // The bits of the initial state at a time before 0; zeros where it has none.
  [[nodiscard]] __device__ __forceinline__ uint32_t fetch_history(int64_t t) const {
    if (sequence_.read_slot == kNoSlot || t < -p_.initial_columns) return 0;
    int64_t column = ring_start_ + t;
    if (column < 0) column += p_.initial_columns;
    const View<3>& state = p_.initial_state;
    return cuda::fetch(state, state.offset(sequence_.read_slot, channel_, column));
  }

  [[nodiscard]] __device__ __forceinline__ float input(int64_t t) const {
    return widen_input(t, fetch_input(t));
  }

  // What the activation is applied to, at a token of that id. Any width, with every operand read
  // from memory.
  [[nodiscard]] __device__ __forceinline__ float sum(int64_t t, int64_t id) const {
    float total = p_.bias ? p_.bias.load<float>(p_.bias.offset(channel_)) : 0;
#pragma unroll 1
    for (int64_t j = 0; j < p_.width; ++j) {
      const int64_t source = t - p_.width + 1 + j;
      const uint32_t weight = cuda::fetch(p_.weight, p_.weight.offset(channel_, j));
      const float x = input(source);
      if (id_at(p_, sequence_, source) != id) continue;
      total = fmaf(cuda::widen(p_.weight.dtype, weight), x, total);
    }
    return total;
  }

  __device__ __forceinline__ void write_output(int64_t t) const {
    const int64_t id = id_at(p_, sequence_, t);
    float y[1] = {0};
    if (!sequence_.padding && id >= 0) {
      y[0] = sum(t, id);
      activate(p_.activation, y);
      if (p_.residual) y[0] += p_.residual.load<float>(offset(p_.residual, t));
    }
    p_.y.store(offset(p_.y, t), y[0]);
  }

  // Oldest first: in place, no column is then overwritten before it has been read.
  __device__ __forceinline__ void write_state() const {
    if (sequence_.write_slot == kNoSlot) return;
    constexpr int kBatch = 4;
    const int64_t length = sequence_.length;
    const View<3>& state = p_.final_state;
    const bool has_ids = p_.seq_idx && length > 0;
    const bool same_ring = p_.ring_positions && !has_ids && state.data == p_.initial_state.data &&
                           sequence_.read_slot == sequence_.write_slot;
    int64_t first = length - p_.final_columns;
    if (same_ring) first = greater(first, int64_t{0});  // The history is where it belongs.
    int64_t column = p_.ring_positions ? wrap(ring_start_ + first) : 0;
#pragma unroll 1
    for (; first < length; first += kBatch) {
      uint32_t bits[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) bits[i] = first + i < length ? fetch_input(first + i) : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t t = first + i;
        if (t >= length) break;
        const bool kept = !has_ids || id_at(p_, sequence_, t) == id_at(p_, sequence_, length - 1);
        state.store(state.offset(sequence_.write_slot, channel_, column),
                    kept ? widen_input(t, bits[i]) : 0.0F);
        if (++column == p_.final_columns) column = 0;
      }
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int64_t wrap(int64_t position) const {
    const int64_t rest = position % ring_size_;
    return rest < 0 ? rest + ring_size_ : rest;
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t fetch_input(int64_t t) const {
    return t < 0 ? fetch_history(t) : cuda::fetch(p_.x, offset(p_.x, t));
  }
  [[nodiscard]] __device__ __forceinline__ float widen_input(int64_t t, uint32_t bits) const {
    return cuda::widen(t < 0 ? p_.initial_state.dtype : p_.x.dtype, bits);
  }

  const Problem& p_;
  Sequence sequence_;
  int64_t channel_;
  int64_t ring_size_ = 1;
  int64_t ring_start_ = 0;  // The column of time 0; a plain state is a ring that starts at 0.
};

}  // namespace dk::causal_conv
