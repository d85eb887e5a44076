// lavapipe silently ends a thread's loops once they have run 65,535 iterations in all.
#pragma once

#include <cstdint>

#include "core/error.h"
#include "core/kernel.h"
#include "platform/webgpu/software.h"

namespace dk::webgpu {

// Refuses a launch that a software adapter might cut short. In the bound of `iterations`, each
// loop counts one more for its exit, even in a branch that is not taken.
inline void check_loops(const Context& context, int64_t iterations) {
  constexpr int64_t kMost = 65535;
  constexpr int64_t kOutsideMainLoops = 500;
  if (iterations + kOutsideMainLoops <= kMost || !is_software(context)) return;
  fail(DK_ERROR_UNSUPPORTED, "a thread may need ", iterations + kOutsideMainLoops,
       " loop iterations, past a software adapter's limit of ", kMost);
}

}  // namespace dk::webgpu
