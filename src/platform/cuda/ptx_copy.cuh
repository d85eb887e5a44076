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

// Loads of read-only memory with no branch, which leave L1 alone. Unless `valid`, the words keep
// their values.
__device__ __forceinline__ void load_if(bool valid, uint32_t& word, const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.L1::no_allocate.b32 %0, [%2]; }"
      : "+r"(word)
      : "r"(int{valid}), "l"(from));
}

template <int kWords>
__device__ __forceinline__ void load_if(bool valid, uint32_t (&words)[kWords], const void* from) {
  if constexpr (kWords == 2) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.L1::no_allocate.v2.b32 {%0, %1}, "
        "[%3]; }"
        : "+r"(words[0]), "+r"(words[1])
        : "r"(int{valid}), "l"(from));
  } else {
    static_assert(kWords == 4);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, "
        "%3}, [%5]; }"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
        : "r"(int{valid}), "l"(from));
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
