// The gradients that no sequence computes, for kernels that run on the host.
#pragma once

#include "ops/delta_rule_backward/problem.h"

namespace dk::delta_rule::backward {

// Zeros the gradients of tokens in no sequence, and those of padding sequences, states included.
void zero_unused_gradients(const Problem& p);

}  // namespace dk::delta_rule::backward
