// The part of the delta rule's validation that its segment summary shares.
#pragma once

#include "core/arguments.h"
#include "ops/delta_rule/problem.h"

namespace dk::delta_rule {

// Checks and reads every argument but the states and o. Errors call q `q_name`.
void read_inputs(const dk_delta_rule_args& args, const char* q_name, Arguments& arguments,
                 Problem& p);

}  // namespace dk::delta_rule
