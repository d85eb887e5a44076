// Host kernels' outputs for the packed tokens that belong to no sequence.
#pragma once

#include "ops/linear_attention/problem.h"

namespace dk::linear_attention {

// Zeroes them in o and the history.
void zero_unused_outputs(const Problem& p);

}  // namespace dk::linear_attention
