// Asynchronous copies to shared memory, and the barriers that hand it over, from sm_80 on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "platform/cuda/ptx.cuh"

namespace dk::cuda {

// Lives in shared memory. A phase ends once `arrivals` threads have arrived; phases alternate in
// parity, starting with 0.
struct Barrier {
  uint64_t word;

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile(
        "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this))
        : "memory");
  }

  // Returns once the latest phase of this parity has ended.
  __device__ __forceinline__ void wait(uint32_t parity) {
    [[maybe_unused]] uint32_t tries = 0;
    while (!ends_soon(parity)) {
#ifndef NDEBUG
      if (++tries == 1U << 24U) __trap();
#endif
    }
  }

  // The same without waiting.
  __device__ __forceinline__ bool has_ended(uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return ended != 0;
  }

 private:
  // Suspends the warp for a while, since a spin would starve the others.
  __device__ __forceinline__ bool ends_soon(uint32_t parity) {
#if __CUDA_ARCH__ >= 900
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return ended != 0;
#else
    if (has_ended(parity)) return true;
    __nanosleep(20);
    return false;
#endif
  }
};

// The L2 policy for data that passes through once.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Starts copying 16 bytes to shared memory, or zeros unless `valid`; `from` is then not read.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

// copy_async for four bytes.
__device__ __forceinline__ void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// copy_async, always of 16 bytes, which L2 then gives up first.
__device__ __forceinline__ void copy_once_async(void* to, const void* from) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "l"(evict_first())
      : "memory");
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

// Waits for the calling thread's copies.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// The calling thread arrives once its copies have landed, and goes on at once.
__device__ __forceinline__ void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

}  // namespace dk::cuda
