// Arithmetic, warp and grid instructions that C++ cannot spell. All inline PTX is in the files
// ptx*.cuh, and tests/emulator has a stand-in for each.
#pragma once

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

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The lane's number, read anew at each call. Addresses derived from it are then not kept in
// registers across a loop, where dozens of them would spill.
__device__ __forceinline__ int fresh_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane & 31;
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

// Within 2^-22 of log2(x) near 1.
__device__ __forceinline__ float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Unlike fmaxf, passes on a NaN from either side.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float most;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(most) : "f"(a), "f"(b));
  return most;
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

// a * b + c in each half, rounded once.
template <class T>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    static_assert(std::is_same_v<T, Float16>);
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}

// word & mask | ones. Given two constants, the compiler would take two instructions.
__device__ __forceinline__ uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t ones) {
  uint32_t d;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(word), "r"(mask), "r"(ones));
  return d;
}

__device__ __forceinline__ uint32_t warp_max(uint32_t x) {
  return __reduce_max_sync(0xffffffffU, x);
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

// In each group of kLanes lanes that lie kStride apart, lane i gets in sums[set] the sum of the
// group's values[set][i]. That takes kLanes - 1 shuffles a set. The whole warp of a one-dimensional
// block must call it; `values` is spoilt.
template <int kLanes, int kStride = 1, int kSets>
__device__ __forceinline__ void scattered_sums(float (&values)[kSets][kLanes],
                                               float (&sums)[kSets]) {
#pragma unroll
  for (int half = kLanes / 2; half > 0; half /= 2) {
    const bool upper = (threadIdx.x & half * kStride) != 0;
#pragma unroll
    for (int n = 0; n < kSets * kLanes / 2; ++n) {
      float(&set)[kLanes] = values[n % kSets];
      const int i = n / kSets;
      if (i >= half) continue;
      const float kept = upper ? set[i + half] : set[i];
      const float given = upper ? set[i] : set[i + half];
      set[i] = kept + __shfl_xor_sync(0xffffffffU, given, half * kStride);
    }
  }
#pragma unroll
  for (int n = 0; n < kSets; ++n) sums[n] = values[n][0];
}

template <int kLanes>
__device__ __forceinline__ float scattered_sum(float (&values)[kLanes]) {
  float sum[1];
  scattered_sums<kLanes>(reinterpret_cast<float(&)[1][kLanes]>(values), sum);
  return sum[0];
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
