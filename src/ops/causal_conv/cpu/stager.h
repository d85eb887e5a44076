// Brings the weights and inputs of a block of channels into rows of floats, for the convolution and
// its backward pass. Tokens count from the sequence's first; the initial state lies before that.
#pragma once

#include "ops/causal_conv/problem.h"
#include "platform/cpu/simd.h"
#include "platform/cpu/tasks.h"
#include "platform/cpu/tile.h"

namespace dk::causal_conv::DK_ISA {

using namespace cpu::DK_ISA;  // NOLINT(google-build-using-namespace)

// How a call is cut up. No token's result depends on it.
struct Tiling {
  bool along_tokens;  // Vectors run along tokens, and a row is a channel; else the reverse.
  int64_t channels;   // Of a block; whole vectors.
  int64_t strip;      // Tokens staged at once; whole vectors.
};

class Stager {
 public:
  // Moves to the channels from `first`, and loads their weights.
  void select_channels(int64_t first);

 protected:
  // There is room for the inputs of a strip and of `margin` more tokens.
  Stager(const Problem& p, Tiling tiling, int64_t margin, cpu::Arena<float>& arena);

  // Stages `count` times of (zeros, the initial state, x).
  void stage_inputs(int64_t first, int64_t count);

  [[nodiscard]] DK_INLINE cpu::Tile oriented(const cpu::Tile& tokens_by_channels) const {
    return tiling_.along_tokens ? tokens_by_channels.transposed() : tokens_by_channels;
  }

  [[nodiscard]] DK_INLINE cpu::Tile token_tile(const View<3>& view, int64_t token,
                                               int64_t count) const {
    const int64_t offset = view.offset(sequence_.batch, sequence_.begin + token, first_channel_);
    return oriented(
        cpu::tile_at(view, offset, {count, view.stride[1]}, {channels_, view.stride[2]}));
  }

  [[nodiscard]] DK_INLINE cpu::Tile state_tile(const View<3>& pool, int64_t slot, int64_t column,
                                               int64_t count) const {
    return oriented(cpu::tile_at(pool, pool.offset(slot, first_channel_, column),
                                 {count, pool.stride[2]}, {channels_, pool.stride[1]}));
  }

  [[nodiscard]] DK_INLINE int64_t id(int64_t token) const {
    if (sequence_.length == 0) return 0;
    const int64_t position = sequence_.begin + greater(token, int64_t{0});
    return p_.seq_idx.load_integer(p_.seq_idx.offset(sequence_.batch, position));
  }

  [[nodiscard]] DK_INLINE int64_t ring_column(int64_t token, int64_t columns) const {
    return ((ring_position_ % columns + token) % columns + columns) % columns;
  }

  [[nodiscard]] DK_INLINE float* staged_input(int64_t index) const {
    return inputs_ + index * (tiling_.along_tokens ? 1 : stride_);
  }

  const Problem& p_;
  Tiling tiling_;
  int64_t stride_;  // Between staged rows.
  float* weights_;  // [1 + W, channels]: the bias, then the taps
  float* inputs_;
  int64_t first_channel_ = 0;
  int64_t channels_ = 0;
  Sequence sequence_;
  int64_t ring_position_ = 0;
};

}  // namespace dk::causal_conv::DK_ISA
