// Sums across a warp, and activations built on the special-function unit.
#pragma once

#include "platform/cuda/ptx.cuh"

namespace dk::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr float kLog2E = 1.4426950408889634F;

// Sums over groups of kLanes lanes that lie kStride apart. The whole warp must call it, and every
// lane of a group gets the same bits.
template <int kLanes = kWarpSize, int kStride = 1>
__device__ __forceinline__ float warp_sum(float x) {
#pragma unroll
  for (int distance = kStride; distance < kLanes * kStride; distance *= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * kLog2E); }

__device__ __forceinline__ float fast_sigmoid(float x) {
  return fast_reciprocal(1.0F + fast_exp2(x * -kLog2E));
}

// Not s (1 - s), which is 0 long before the slope is.
__device__ __forceinline__ float fast_sigmoid_slope(float x) {
  const float tail = fast_exp2(fabsf(x) * -kLog2E);
  return tail * fast_reciprocal((1.0F + tail) * (1.0F + tail));
}

}  // namespace dk::cuda
