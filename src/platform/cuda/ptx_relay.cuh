// Waiting for a Relay's counters, and counting them down. tests/emulator has a stand-in for each.
#pragma once

#include <cstdint>

#include "platform/cuda/ptx_cluster.cuh"
#include "platform/cuda/relay.h"

namespace dk::cuda {

// If it is, the thread sees all that was written before each count_down.
__device__ __forceinline__ bool is_zero(const int32_t* counter) {
  int32_t left;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
               : "=r"(left)
               : "l"(__cvta_generic_to_global(counter))
               : "memory");
  return left == 0;
}

// In place of wait_for_previous_grid(), where that grid waited for all before it and then let this
// one start. It drops what the SM has cached from earlier.
__device__ __forceinline__ void join_relay(const Relay& relay) { is_zero(relay.counters); }

// Between two looks at a counter.
__device__ __forceinline__ void pause_for_counter() { __nanosleep(250); }

__device__ __forceinline__ void count_down(int32_t* counter, int32_t amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(__cvta_generic_to_global(counter)),
               "r"(-amount)
               : "memory");
}

// Orders the thread's own accesses to global memory with those by TMA. From sm_90 on.
__device__ __forceinline__ void fence_global_proxy() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Returns once the thread's committed TMA stores have been written. From sm_90 on.
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Two neighbouring SMs share an instruction cache, and a scan beside another kernel runs half as
// fast. As clusters of two, blocks get such neighbours. An odd grid is launched as it is.
template <auto kKernel, class... Args>
void launch_pairs(const Context& context, const LaunchShape& shape, const Args&... args) {
  launch_in_clusters<kKernel>(shape.grid.x % 2 == 0 ? 2 : 1, context, shape, args...);
}

}  // namespace dk::cuda
