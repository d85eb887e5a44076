// Host kernels' gradients for the packed tokens that belong to no sequence.
#pragma once

#include "ops/linear_attention_backward/problem.h"

namespace dk::linear_attention::backward {

void zero_unused_gradients(const Problem& p);

}  // namespace dk::linear_attention::backward
