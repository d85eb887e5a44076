// Asynchronous copies to shared memory that finish group by group, for rings of stages.
// tests/emulator has a stand-in for each.
#pragma once

#include "platform/cuda/ptx_mma.cuh"

namespace dk::cuda {

// `steps` times `stride` bytes on, in one instruction. Written in C++, this may take five.
template <class T>
__device__ __forceinline__ T* advance(T* pointer, int32_t steps, int32_t stride) {
  T* moved;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(moved) : "r"(steps), "r"(stride), "l"(pointer));
  return moved;
}

// If `wanted`, starts copying 8 or 16 bytes as part of the calling thread's open group. There is no
// branch, so that a run of these shares the work on its addresses.
template <int kBytes>
__device__ __forceinline__ void start_copy(void* to, const void* from, bool wanted = true) {
  const size_t global = __cvta_generic_to_global(from);
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::
            "r"(shared_address(to)),
        "l"(global), "r"(int{wanted})
        : "memory");
  } else {
    static_assert(kBytes == 8);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 8; }" ::"r"(
            shared_address(to)),
        "l"(global), "r"(int{wanted})
        : "memory");
  }
}

// A group may be empty.
__device__ __forceinline__ void close_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of the calling thread's groups but the last kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace dk::cuda
