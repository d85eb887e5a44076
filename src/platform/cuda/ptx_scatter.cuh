// Sums across lanes that leave each lane one result. tests/emulator does it in one exchange.
#pragma once

#include <cuda_runtime.h>

namespace dk::cuda {

// In each group of kLanes adjacent lanes, lane i gets the sum of the group's values[i]. That takes
// kLanes - 1 shuffles. The whole warp of a one-dimensional block must call it; `values` is spoilt.
template <int kLanes>
__device__ __forceinline__ float scattered_sum(float (&values)[kLanes]) {
#pragma unroll
  for (int half = kLanes / 2; half > 0; half /= 2) {
    const bool upper = (threadIdx.x & half) != 0;
#pragma unroll
    for (int i = 0; i < kLanes / 2; ++i) {
      if (i >= half) continue;
      const float kept = upper ? values[i + half] : values[i];
      const float given = upper ? values[i] : values[i + half];
      values[i] = kept + __shfl_xor_sync(0xffffffffU, given, half);
    }
  }
  return values[0];
}

}  // namespace dk::cuda
