// TMA's copies of plain runs of bytes, from sm_90 on. tests/emulator has a stand-in for each.
// Addresses and sizes are multiples of 16.
#pragma once

#include <cstdint>

#include "platform/cuda/ptx_sm90.cuh"

namespace dk::cuda {

__device__ __forceinline__ void load_bytes(void* to, const void* from, uint32_t bytes,
                                           Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Into the L2 cache. Only a hint, so it may come before wait_for_previous_grid().
__device__ __forceinline__ void prefetch_bytes(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)),
               "r"(bytes));
}

}  // namespace dk::cuda
