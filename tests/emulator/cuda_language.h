// What nvcc adds to C++: qualifiers, vector types and intrinsics.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "emulator.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming, bugprone-macro-*)
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // Unlike dynamic shared memory, it keeps the last block's values.

#define DK_VECTOR_TYPES(name, T)                             \
  struct alignas(2 * sizeof(T)) name##2 {                    \
    T x, y;                                                  \
  };                                                         \
  struct alignas(4 * sizeof(T)) name##4 {                    \
    T x, y, z, w;                                            \
  };                                                         \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
DK_VECTOR_TYPES(float, float)
DK_VECTOR_TYPES(int, int)
DK_VECTOR_TYPES(uint, unsigned)
#undef DK_VECTOR_TYPES

inline void __syncthreads() { dk::emulator::barrier_sync(0, 0); }
inline int __syncthreads_count(int vote) { return dk::emulator::barrier_sync(0, 0, vote != 0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0 ? 1 : 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(vote == 0) == 0 ? 1 : 0; }
inline void __threadfence() {}
inline void __threadfence_block() {}
[[noreturn]] inline void __trap() { dk::emulator::trap("the kernel trapped"); }

namespace dk::emulator {

inline void require_whole_warp(unsigned mask) {
  if (mask != 0xffffffffU) trap("only masks of the whole warp are emulated");
}

template <class T>
T read_lane(unsigned mask, T value, int source) {
  require_whole_warp(mask);
  return exchange(value)[source];
}

}  // namespace dk::emulator

inline void __syncwarp(unsigned mask = 0xffffffffU) {
  dk::emulator::require_whole_warp(mask);
  dk::emulator::sync_warp();
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  const int first = dk::emulator::lane() & -width;
  return dk::emulator::read_lane(mask, value, first + (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int width = 32) {
  const int lane = dk::emulator::lane();
  const int source = lane ^ distance;
  return dk::emulator::read_lane(mask, value, source / width > lane / width ? lane : source);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  const int lane = dk::emulator::lane();
  return dk::emulator::read_lane(mask, value, lane % width >= distance ? lane - distance : lane);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  const int lane = dk::emulator::lane();
  const bool inside = lane % width + distance < width;
  return dk::emulator::read_lane(mask, value, inside ? lane + distance : lane);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  dk::emulator::require_whole_warp(mask);
  const bool* votes = dk::emulator::exchange(vote != 0);
  const unsigned alive = dk::emulator::exchanging_lanes();
  unsigned ballot = 0;
  for (unsigned i = 0; i < 32; ++i) ballot |= (alive >> i & 1U) != 0 && votes[i] ? 1U << i : 0;
  return ballot;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0 ? 1 : 0; }
inline int __all_sync(unsigned mask, int vote) { return 1 - __any_sync(mask, vote == 0); }

template <class T>
T atomicExch(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, value);
}
template <class T>
T atomicAdd(T* at, std::type_identity_t<T> value) {
  return atomicExch(at, *at + value);
}
template <class T>
T atomicOr(T* at, std::type_identity_t<T> value) {
  return atomicExch(at, *at | value);
}
template <class T>
T atomicMax(T* at, std::type_identity_t<T> value) {
  return atomicExch(at, *at < value ? value : *at);
}
template <class T>
T atomicCAS(T* at, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return atomicExch(at, *at == expected ? value : *at);
}

template <class T>
T __ldg(const T* from) {
  return *from;
}

inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float x) { return 1.0F / std::sqrt(x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
template <class T>
T __ldcg(const T* from) {
  return *from;
}
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32U; }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32U | low) >> (shift % 32);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32U | low;
  unsigned result = 0;
  for (unsigned i = 0; i < 4; ++i)
    result |= (bytes >> (selector >> 4 * i & 7U) * 8 & 255U) << 8 * i;
  return result;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming, bugprone-macro-*)
