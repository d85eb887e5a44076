// A validated call of linear attention's backward pass.
#pragma once

#include "ops/linear_attention/problem.h"

namespace dk::linear_attention::backward {

// Plain data, so it can be a CUDA kernel argument. Each gradient is indexed like its tensor, and is
// absent if it was not given or asked for.
struct Problem {
  dk_device device = {};
  linear_attention::Problem forward;  // Without o, final_state and history.

  View<4> grad_o, grad_q, grad_v;  // Always present. A shared v's gradient has one head.
  View<4> grad_k;                  // Absent exactly if the key is the query.
  View<3> grad_g;                  // Of a g per token.
  // [head]: that of `decay`, or of a g per head, which is gamma times that of the multiplier.
  View<1> grad_per_head;
  View<4> grad_final_state, grad_initial_state;
  View<5> grad_history;
};

// The only validation of this op. `args.forward` has passed read_struct. Throws Error.
Problem validate(const dk_linear_attention_backward_args& args);

}  // namespace dk::linear_attention::backward
