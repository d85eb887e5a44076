// Lets a barrier wait for asynchronous copies, from sm_80 on. tests/emulator has a stand-in.
#pragma once

#include "platform/cuda/ptx_mma.cuh"

namespace dk::cuda {

// Holds the barrier's phase open until the calling thread's copies have landed. It is no arrival.
__device__ __forceinline__ void hold_for_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

}  // namespace dk::cuda
