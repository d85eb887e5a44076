// Stands in for src/platform/cuda/ptx_pairs.cuh.
#pragma once

#include <cmath>
#include <cstdint>

#include "platform/cuda/vector.cuh"

namespace dk::cuda {

template <class T>
__attribute__((noinline)) uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int i) {
    return std::fma(unpack_half<T>(a, i), unpack_half<T>(b, i), unpack_half<T>(c, i));
  };
  return pack_pair<T>(half(0), half(1));
}

inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t ones) {
  return (word & mask) | ones;
}

}  // namespace dk::cuda
