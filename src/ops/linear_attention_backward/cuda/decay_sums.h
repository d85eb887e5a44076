// Adds what blocks found for each token into the decay's gradient, in a fixed order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"
#include "ops/linear_attention_backward/problem.h"

namespace dk::linear_attention::backward {

// [part, head, position among all rows' tokens]: terms of the gradient of a token's g, or of its
// multiplier if the problem has `decay`. Only the positions of sequences need be written.
struct DecaySums {
  static bool are_needed(const Problem& p) { return p.grad_g || p.grad_per_head; }

  DecaySums(const Problem& p, int64_t parts, void* memory)
      : data(static_cast<float*>(memory)),
        parts(are_needed(p) ? parts : 0),
        heads(p.forward.heads),
        positions(p.forward.sequences.batch * p.forward.sequences.tokens) {}

  [[nodiscard]] size_t bytes() const {
    return round_up<size_t>(parts * heads * positions * sizeof(float), DK_WORKSPACE_ALIGNMENT);
  }

  [[nodiscard]] DK_INLINE float* at(int64_t part, int64_t head, int64_t position) const {
    return data + (part * heads + head) * positions + position;
  }

  float* data;
  int64_t parts;  // 0 if the gradient was not asked for
  int64_t heads, positions;
};

// Writes all of grad_g or grad_per_head, if there is one.
void add_decay_sums(const Problem& p, const Context& context, const DecaySums& sums);

}  // namespace dk::linear_attention::backward
