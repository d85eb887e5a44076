// Convolves a block of channels, a strip of tokens at a time. Dense float32 tensors are used where
// they lie; anything else is staged through rows of floats.
#pragma once

#include "ops/causal_conv/cpu/stager.h"

namespace dk::causal_conv::DK_ISA {

class Block : public Stager {
 public:
  // Columns of a state that are staged whole, so that an update reads its state only once.
  static constexpr int64_t kSmallState = 4;

  Block(const Problem& p, Tiling tiling, cpu::Arena<float>& arena);

  // Computes tokens [begin, end) of sequence n. The call with `begin` 0 is the only one to read the
  // initial state, provided that others begin at W - 1 or later, and it writes the final state.
  void run(int64_t n, const Sequence& sequence, int64_t begin, int64_t end);

 private:
  struct Rows {
    float* data;
    int64_t stride;
  };

  const float* masked_taps(const float* oldest, int64_t stride, int64_t token);
  [[nodiscard]] int64_t strip_length(int64_t first, int64_t end) const;
  void run_strip(int64_t first, int64_t count, int64_t history);
  void write_state();

  float* outputs_;  // Holds the residual first.
  float* masked_;   // [W, channels]
};

}  // namespace dk::causal_conv::DK_ISA
