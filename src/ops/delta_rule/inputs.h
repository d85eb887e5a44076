// The part of the delta rule's validation that the ops built on it share.
#pragma once

#include "core/arguments.h"
#include "ops/delta_rule/problem.h"

namespace dk::delta_rule {

// Checks and reads every argument but the states and o. Errors call q `q_name`.
void read_inputs(const dk_delta_rule_args& args, const char* q_name, Arguments& arguments,
                 Problem& p);

// The part of that which follows q, k, v and the sequences. `p` must have their sizes.
void read_options_and_gates(const dk_delta_rule_args& args, Arguments& arguments, Problem& p);

// A tensor of states, in the caller's layout.
struct StateArgument {
  const char* name;
  const dk_tensor* tensor;
  bool per_sequence = false;  // Otherwise it is a pool of slots.
  bool output = false;
  const char* in_place = nullptr;  // The input that an output may be the same view as.
};

// Checks it, and fills a view that is indexed [slot, head, key channel, value channel].
void read_state(View<4>& view, const StateArgument& state, dk_state_layout layout,
                Arguments& arguments, const Problem& p);

}  // namespace dk::delta_rule
