// Single instructions that C++ cannot spell. tests/emulator has a stand-in for each.
#pragma once

#include <cuda_runtime.h>

#ifdef __CUDACC__  // Host files include this too, through launch.cuh.

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"

namespace dk::cuda {

// The block's dynamic shared memory, aligned to 1024 bytes.
template <class T = unsigned char>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

// These two are within 2 ulp, and flush subnormals to zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// warp_sum of several values at once. It is here so that the emulator can do it in one exchange.
template <int kLanes, int kStride = 1, int kCount>
__device__ __forceinline__ void warp_sums(float (&values)[kCount]) {
#pragma unroll
  for (int distance = kStride; distance < kLanes * kStride; distance *= 2) {
#pragma unroll
    for (float& x : values) x += __shfl_xor_sync(0xffffffffU, x, distance);
  }
}

// Rounds two floats to a 16-bit type. `low` comes first in memory.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(std::is_same_v<T, Float16>);
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Reads 32 bits if `wide`, else 16. There is no branch, so many such loads can be in flight.
__device__ __forceinline__ uint32_t load_bits(const void* address, bool wide) {
  uint32_t bits;
  asm volatile(
      "{ .reg .pred wide; setp.ne.u32 wide, %2, 0;\n"
      "  @wide ld.global.u32 %0, [%1];\n"
      "  @!wide ld.global.u16 %0, [%1]; }"
      : "=r"(bits)
      : "l"(__cvta_generic_to_global(address)), "r"(static_cast<uint32_t>(wide))
      : "memory");
  return bits;
}

// Writes 1, 2 or 4 words in one access. Left to itself, the compiler may split the store.
template <int kWords>
__device__ __forceinline__ void store_words(void* address, const uint32_t (&words)[kWords]) {
  const size_t global = __cvta_generic_to_global(address);
  if constexpr (kWords == 4) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else if constexpr (kWords == 2) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(global), "r"(words[0]), "r"(words[1])
                 : "memory");
  } else {
    static_assert(kWords == 1);
    asm volatile("st.global.u32 [%0], %1;" ::"l"(global), "r"(words[0]) : "memory");
  }
}

// Only a hint, so it may come before wait_for_previous_grid().
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Returns once the stream's previous kernel has finished. See LaunchShape::overlap.
__device__ __forceinline__ void wait_for_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, a following kernel that overlaps may start.
__device__ __forceinline__ void allow_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace dk::cuda

#endif  // __CUDACC__
