// A validated tensor as kernels see it. Sizes live in the op's Problem.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace dk {

// Plain data, so it can be a CUDA kernel argument. An axis of size 1 has stride 0.
template <int kRank>
struct View {
  void* data = nullptr;
  dk_dtype dtype = 0;  // 0 when the tensor is absent
  int64_t stride[kRank] = {};

  DK_INLINE explicit operator bool() const { return dtype != 0; }

  // Omitted trailing indices are 0.
  template <class... Index>
  DK_INLINE int64_t offset(Index... index) const {
    static_assert(sizeof...(Index) <= kRank);
    int axis = 0;
    int64_t sum = 0;
    ((sum += static_cast<int64_t>(index) * stride[axis++]), ...);
    return sum;
  }

  template <class T, class... Index>
  DK_INLINE T* pointer(Index... index) const {
    return static_cast<T*>(data) + offset(index...);
  }

  // Reads any floating dtype. Only the host has float64.
  template <class Real>
  DK_INLINE Real load(int64_t at) const {
    if (dtype == DK_BFLOAT16) return to_float(static_cast<const BFloat16*>(data)[at]);
    if (dtype == DK_FLOAT16) return to_float(static_cast<const Float16*>(data)[at]);
#ifndef __CUDA_ARCH__
    if (dtype == DK_FLOAT64) return static_cast<Real>(static_cast<const double*>(data)[at]);
#endif
    return static_cast<const float*>(data)[at];
  }

  template <class Real>
  DK_INLINE void store(int64_t at, Real value) const {
    const auto single = static_cast<float>(value);
    if (dtype == DK_BFLOAT16) {
      static_cast<BFloat16*>(data)[at] = from_float<BFloat16>(single);
    } else if (dtype == DK_FLOAT16) {
      static_cast<Float16*>(data)[at] = from_float<Float16>(single);
#ifndef __CUDA_ARCH__
    } else if (dtype == DK_FLOAT64) {
      static_cast<double*>(data)[at] = value;
#endif
    } else {
      static_cast<float*>(data)[at] = single;
    }
  }

  DK_INLINE int64_t load_integer(int64_t at) const {
    if (dtype == DK_INT32) return static_cast<const int32_t*>(data)[at];
    if (dtype == DK_INT64) return static_cast<const int64_t*>(data)[at];
    return static_cast<const uint8_t*>(data)[at];
  }

  // Whether `axis` is dense and each of its rows starts on a multiple of `bytes`.
  DK_INLINE bool has_aligned_rows(int axis, int64_t bytes) const {
    bool aligned = stride[axis] == 1 && reinterpret_cast<uintptr_t>(data) % bytes == 0;
    for (int i = 0; i < kRank; ++i) {
      aligned = aligned && (i == axis || stride[i] * size_of(dtype) % bytes == 0);
    }
    return aligned;
  }
};

}  // namespace dk
