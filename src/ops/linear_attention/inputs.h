// The part of linear attention's validation that its backward pass shares.
#pragma once

#include "core/arguments.h"
#include "ops/linear_attention/problem.h"

namespace dk::linear_attention {

// Checks and reads every argument but the outputs.
void read_inputs(const dk_linear_attention_args& args, Arguments& arguments, Problem& p);

}  // namespace dk::linear_attention
