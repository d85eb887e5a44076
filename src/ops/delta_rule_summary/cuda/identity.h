// The state that a transition starts from.
#pragma once

#include <cstdint>

#include "core/kernel.h"

namespace dk::delta_rule::summary {

// Writes a dense `size` x `size` identity on the context's stream.
void launch_identity(float* matrix, int64_t size, const Context& context);

}  // namespace dk::delta_rule::summary
