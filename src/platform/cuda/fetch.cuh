// Access to tensors whose dtype is known only at run time, without a kernel for each dtype.
//
// View::load converts at once, so each load waits for the one before. Here a kernel first fetches
// the bits of all it needs, and widens them to float afterwards.
#pragma once

#include <cstdint>

#include "core/view.h"
#include "platform/cuda/vector.cuh"

namespace dk::cuda {

__device__ __forceinline__ uint32_t fetch(dk_dtype dtype, const void* address) {
  return load_bits(address, dtype == DK_FLOAT32);
}

template <int kRank>
__device__ __forceinline__ uint32_t fetch(const View<kRank>& view, int64_t at) {
  return fetch(view.dtype, static_cast<char*>(view.data) + at * (view.dtype == DK_FLOAT32 ? 4 : 2));
}

// Zero bits give 0 for every dtype, that of an absent tensor included.
__device__ __forceinline__ float widen(dk_dtype dtype, uint32_t bits) {
  const auto other = bit_cast<float>(dtype == DK_BFLOAT16 ? bits << 16U : bits);
  return dtype == DK_FLOAT16 ? unpack_half<Float16>(bits, 0) : other;
}

__device__ __forceinline__ void store_as(dk_dtype dtype, void* address, float value) {
  const uint16_t brain = from_float<BFloat16>(value).bits;
  const uint16_t half = from_float<Float16>(value).bits;
  if (dtype == DK_FLOAT32) {
    *static_cast<float*>(address) = value;
  } else {
    *static_cast<uint16_t*>(address) = dtype == DK_BFLOAT16 ? brain : half;
  }
}

}  // namespace dk::cuda
