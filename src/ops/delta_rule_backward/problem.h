// A validated call of the delta rule's backward pass.
#pragma once

#include "ops/delta_rule/problem.h"

namespace dk::delta_rule::backward {

// Plain data, so it can be a CUDA kernel argument. Each gradient is indexed like its tensor, and is
// absent if it was not asked for.
struct Problem {
  dk_device device = {};
  // Without o and final_state: no sequence has a write slot.
  delta_rule::Problem forward;

  View<4> grad_o, grad_q, grad_k, grad_v;  // Always present.
  View<4> grad_g, grad_beta, grad_erase, grad_write, grad_value_decay;
  View<1> grad_a_log;
  View<2> grad_dt_bias;
  // Indexed [sequence, head, key channel, value channel], whichever layout the caller chose.
  View<4> grad_final_state, grad_initial_state;

  bool dt_bias_per_channel = false;
};

// The only validation of this op. `args.forward` has passed read_struct. Throws Error.
Problem validate(const dk_delta_rule_backward_args& args);

}  // namespace dk::delta_rule::backward
