// The checks of what a call's index tensors and journal hold, which only the host can make.
#pragma once

#include "ops/mixer/problem.h"

namespace dk::mixer {

// Throws Error.
void check_indices(const Problem& p);

}  // namespace dk::mixer
