// A validated call of the segment summary: S_out = transition S_in + offset.
#pragma once

#include "ops/delta_rule/problem.h"

namespace dk::delta_rule::summary {

// Each result is the final state of a delta rule that has no outputs.
struct Passes {
  dk_device device = {};
  Problem offset;      // From zeros.
  Problem transition;  // From the identity, without v. The row that runs it supplies its data.
};

// The only validation of this op. Throws Error.
Passes validate(const dk_delta_rule_summary_args& args);

}  // namespace dk::delta_rule::summary
