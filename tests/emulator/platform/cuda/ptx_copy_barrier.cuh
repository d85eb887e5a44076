// Stands in for src/platform/cuda/ptx_copy_barrier.cuh.
#pragma once

#include "platform/cuda/ptx_mma.cuh"

namespace dk::cuda {

inline void hold_for_copies(Barrier& /*barrier*/) { wait_for_copies(); }

}  // namespace dk::cuda
