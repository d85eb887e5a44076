// Stands in for src/platform/cuda/ptx.cuh.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "core/dtype.h"

namespace dk::cuda {

template <class T = unsigned char>
T* dynamic_shared() {
  return reinterpret_cast<T*>(emulator::shared_memory());
}

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - emulator::shared_memory();
}

inline void require_shared(const void* pointer, size_t bytes, size_t alignment) {
  const size_t address = shared_address(pointer);
  if (address % alignment != 0 || address + bytes > emulator::shared_memory_bytes()) {
    emulator::trap("a misaligned or out-of-bounds address in shared memory");
  }
}

inline int fresh_lane() { return emulator::lane(); }

inline float flush_subnormal(float x) {
  return std::fabs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x;
}

inline float fast_exp2(float x) { return flush_subnormal(std::exp2(x)); }

inline float fast_reciprocal(float x) { return flush_subnormal(1.0F / flush_subnormal(x)); }

inline float fast_log2(float x) { return std::log2(x); }

inline float max_or_nan(float a, float b) { return a > b || std::isnan(a) ? a : b; }

template <class T>
uint32_t pack_pair(float low, float high) {
  return from_float<T>(low).bits | uint32_t{from_float<T>(high).bits} << 16U;
}

template <class T>
__attribute__((noinline)) uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](unsigned i) {
    const auto widen = [&](uint32_t pair) { return to_float(T{uint16_t(pair >> 16 * i)}); };
    return std::fma(widen(a), widen(b), widen(c));
  };
  return pack_pair<T>(half(0), half(1));
}

inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t ones) {
  return (word & mask) | ones;
}

inline uint32_t warp_max(uint32_t x) {
  const uint32_t* values = emulator::exchange(x);
  return *std::max_element(values, values + emulator::kLanes);
}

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

// So does this.
template <int kLanes, int kStride = 1, int kSets>
void scattered_sums(float (&values)[kSets][kLanes], float (&sums)[kSets]) {
  const int own = emulator::lane() / kStride % kLanes;
  for (int set = 0; set < kSets; ++set) {
    std::array<float, kLanes> terms = std::to_array(values[set]);
    const std::array<float, kLanes>* all = emulator::exchange(terms);
    for (int i = 0; i < kLanes; ++i) terms[i] = all[emulator::lane() + (i - own) * kStride][own];
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) terms[i] += terms[i + half];
    }
    sums[set] = terms[0];
  }
}

template <int kLanes>
float scattered_sum(float (&values)[kLanes]) {
  float sum[1];
  scattered_sums<kLanes>(reinterpret_cast<float(&)[1][kLanes]>(values), sum);
  return sum[0];
}

// Kernels never overlap here.
inline void wait_for_previous_grid() {}

inline void allow_next_grid() {}

}  // namespace dk::cuda
