// Host kernels' outputs for the packed tokens that belong to no sequence.
#pragma once

#include <cstdint>

#include "ops/linear_attention/problem.h"

namespace dk::linear_attention {

// Zeros those tokens' [rows, columns] of a view, if it is present.
void zero_gaps(const Sequences& sequences, const View<4>& view, int64_t rows, int64_t columns);

// Does so for o and the history.
void zero_unused_outputs(const Problem& p);

}  // namespace dk::linear_attention
