// Runs of elements that move in one access, and their conversion to and from float.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"
#include "platform/cuda/ptx.cuh"
#include "platform/cuda/ptx_global.cuh"

namespace dk::cuda {

// The number of elements in the widest access.
template <class T>
inline constexpr int kVectorSize = 16 / sizeof(T);

// The first (0) or second (1) element of a word that holds two.
template <class T>
__device__ __forceinline__ float unpack_half(uint32_t pair, int which) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<float>(which == 0 ? pair << 16U : pair & 0xffff0000U);
  } else {
    return to_float(Float16{static_cast<uint16_t>(which == 0 ? pair : pair >> 16U)});
  }
}

// Held as words, so that 16-bit elements share registers. Index it only with constants.
template <class T, int kSize = kVectorSize<T>>
struct alignas(lesser<size_t>(16, kSize * sizeof(T))) Vector {
  static_assert(kSize * sizeof(T) % 4 == 0);
  static constexpr int kWords = kSize * sizeof(T) / 4;
  uint32_t words[kWords];

  static __device__ __forceinline__ Vector load(const T* from) {
    return *reinterpret_cast<const Vector*>(from);
  }

  static __device__ __forceinline__ Vector pack(const float* values) {
    Vector packed;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        packed.words[i] = bit_cast<uint32_t>(values[i]);
      } else {
        packed.words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return packed;
  }

  __device__ __forceinline__ void store(T* to) const { *reinterpret_cast<Vector*>(to) = *this; }

  __device__ __forceinline__ void store_global(T* to) const { store_words(to, words); }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<float>(words[i]);
    } else {
      return unpack_half<T>(words[i / 2], i % 2);
    }
  }

  __device__ __forceinline__ void unpack(float* values) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = (*this)[i];
  }
};

// Calls `function` with a value of the element type. `dtype` is one of the device's three.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `function` exists on one side only.
#endif
template <class Function>
DK_INLINE void with_element_type(dk_dtype dtype, const Function& function) {
  if (dtype == DK_BFLOAT16) {
    function(BFloat16{});
  } else if (dtype == DK_FLOAT16) {
    function(Float16{});
  } else {
    function(float{});
  }
}

}  // namespace dk::cuda
