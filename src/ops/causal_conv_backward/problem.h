// A validated call of the causal convolution's backward pass.
#pragma once

#include <cstdint>

#include "ops/causal_conv/problem.h"

namespace dk::causal_conv::backward {

// Plain data, so it can be a CUDA kernel argument. Each gradient is indexed like its tensor, and is
// absent if it was not asked for.
struct Problem {
  dk_device device = {};
  // Without residual, ring positions, y and final_state: no sequence has a write slot.
  causal_conv::Problem forward;

  View<3> grad_y;  // Present if the weight is.
  View<3> grad_x, grad_residual;
  View<2> grad_weight;
  View<1> grad_bias;
  View<3> grad_final_state, grad_initial_state;  // [sequence, channel, column]
  int64_t final_columns = 0;                     // S of those two; 0 if absent.
  int64_t initial_columns = 0;

  [[nodiscard]] DK_INLINE bool sums_over_tokens() const { return grad_weight || grad_bias; }
};

// The only validation of this op. Throws Error.
Problem validate(const dk_causal_conv_backward_args& args);

}  // namespace dk::causal_conv::backward
