// Stands in for src/platform/cuda/ptx.cuh.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/dtype.h"

namespace dk::cuda {

template <class T = unsigned char>
T* dynamic_shared() {
  return reinterpret_cast<T*>(emulator::shared_memory());
}

inline float flush_subnormal(float x) {
  return std::fabs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x;
}

inline float fast_exp2(float x) { return flush_subnormal(std::exp2(x)); }

inline float fast_reciprocal(float x) { return flush_subnormal(1.0F / flush_subnormal(x)); }

// Adds in the order of the shuffles that it replaces.
template <int kLanes, int kStride = 1, int kCount>
void warp_sums(float (&values)[kCount]) {
  const auto* all = emulator::exchange(values);
  const int first = emulator::lane() & ~((kLanes - 1) * kStride);
  for (int i = 0; i < kCount; ++i) {
    float sums[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] = all[first + lane * kStride][i];
    for (int step = 1; step < kLanes; step *= 2) {
      for (int lane = 0; lane < kLanes; lane += 2 * step) sums[lane] += sums[lane + step];
    }
    values[i] = sums[0];
  }
}

template <class T>
uint32_t pack_pair(float low, float high) {
  return from_float<T>(low).bits | uint32_t{from_float<T>(high).bits} << 16U;
}

inline uint32_t load_bits(const void* address, bool wide) {
  return wide ? *static_cast<const uint32_t*>(address) : *static_cast<const uint16_t*>(address);
}

template <int kWords>
void store_words(void* address, const uint32_t (&words)[kWords]) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(words) != 0) emulator::trap("misaligned store");
  std::memcpy(address, words, sizeof(words));
}

// Reads, so that AddressSanitizer checks the address.
inline void prefetch_to_l2(const void* address) {
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(address);
}

// Kernels never overlap here.
inline void wait_for_previous_grid() {}
inline void allow_next_grid() {}

}  // namespace dk::cuda
