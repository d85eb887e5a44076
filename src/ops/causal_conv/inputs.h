// The part of the convolution's validation that its backward pass shares.
#pragma once

#include <cstdint>

#include "core/arguments.h"
#include "ops/causal_conv/problem.h"

namespace dk::causal_conv {

// Checks and reads every argument but y and the final state. Write slots need `stores_state`.
void read_inputs(const dk_causal_conv_args& args, bool stores_state, Arguments& arguments,
                 Problem& p);

// S of a checked state, or 0 without one. Throws if it is too narrow for the filter.
int64_t state_columns(const char* name, const dk_tensor* state, const Problem& p);

}  // namespace dk::causal_conv
