// Marks the small functions that host and device code share.
#pragma once

// Always inlined: a copy built with wider vector instructions must never reach the linker.
#ifdef __CUDACC__
#define DK_INLINE __host__ __device__ __forceinline__
#else
#define DK_INLINE __attribute__((always_inline)) inline
#endif

namespace dk {

template <class T>
DK_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
DK_INLINE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

template <class T>
DK_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
DK_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

}  // namespace dk
