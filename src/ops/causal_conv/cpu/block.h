// Convolves a block of channels, a strip of tokens at a time. Dense float32 tensors are used where
// they lie; anything else is staged through rows of floats.
#pragma once

#include "ops/causal_conv/problem.h"
#include "platform/cpu/simd.h"
#include "platform/cpu/tasks.h"
#include "platform/cpu/tile.h"

namespace dk::causal_conv::DK_ISA {

// How a call is cut up. No result depends on it.
struct Tiling {
  bool along_tokens;  // Vectors run along tokens, and a row is a channel; else the reverse.
  int64_t channels;   // Of a block; whole vectors.
  int64_t strip;      // Tokens staged at once; whole vectors.
};

class Block {
 public:
  // Columns of a state that are staged whole, so that an update reads its state only once.
  static constexpr int64_t kSmallState = 4;

  Block(const Problem& p, Tiling tiling, cpu::Arena<float>& arena);

  // Moves to the channels from `first`, and loads their weights.
  void select_channels(int64_t first);

  // Computes tokens [begin, end) of sequence n. The call with `begin` 0 is the only one to read the
  // initial state, provided that others begin at W - 1 or later, and it writes the final state.
  void run(int64_t n, const Sequence& sequence, int64_t begin, int64_t end);

 private:
  struct Rows {
    float* data;
    int64_t stride;
  };

  [[nodiscard]] cpu::Tile oriented(const cpu::Tile& tokens_by_channels) const;
  [[nodiscard]] cpu::Tile token_tile(const View<3>& view, int64_t token, int64_t count) const;
  [[nodiscard]] cpu::Tile state_tile(const View<3>& pool, int64_t slot, int64_t column,
                                     int64_t count) const;
  [[nodiscard]] int64_t id(int64_t token) const;
  [[nodiscard]] int64_t ring_column(int64_t token, int64_t columns) const;
  [[nodiscard]] float* staged_input(int64_t index) const;

  void stage_inputs(int64_t first, int64_t count);
  const float* masked_taps(const float* oldest, int64_t stride, int64_t token);
  void run_strip(int64_t first, int64_t count, int64_t history);
  void write_state();

  const Problem& p_;
  Tiling tiling_;
  int64_t stride_;  // Between staged rows.
  float* weights_;  // [1 + W, channels]: the bias, then the taps
  float* inputs_;
  float* outputs_;  // Holds the residual first.
  float* masked_;   // [W, channels]
  int64_t first_channel_ = 0;
  int64_t channels_ = 0;
  Sequence sequence_;
  int64_t ring_position_ = 0;
};

}  // namespace dk::causal_conv::DK_ISA
