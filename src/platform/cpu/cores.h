// The cores that this process may use.
#pragma once

#include <cstdint>

namespace dk::cpu {

// The cores in the process's affinity mask, capped by its container's CPU quota. At least 1.
int64_t usable_cores();

// Lets the calling thread run on any core of the process, even if its parent thread was pinned.
void spread_over_usable_cores();

}  // namespace dk::cpu
