// Sums across lanes that leave each lane one result. tests/emulator does it in one exchange.
#pragma once

#include <cuda_runtime.h>

namespace dk::cuda {

// In each group of kLanes lanes that lie kStride apart, lane i gets in sums[set] the sum of the
// group's values[set][i]. That takes kLanes - 1 shuffles a set. The whole warp of a one-dimensional
// block must call it; `values` is spoilt.
template <int kLanes, int kStride = 1, int kSets>
__device__ __forceinline__ void scattered_sums(float (&values)[kSets][kLanes],
                                               float (&sums)[kSets]) {
#pragma unroll
  for (int half = kLanes / 2; half > 0; half /= 2) {
    const bool upper = (threadIdx.x & half * kStride) != 0;
#pragma unroll
    for (int n = 0; n < kSets * kLanes / 2; ++n) {
      float(&set)[kLanes] = values[n % kSets];
      const int i = n / kSets;
      if (i >= half) continue;
      const float kept = upper ? set[i + half] : set[i];
      const float given = upper ? set[i] : set[i + half];
      set[i] = kept + __shfl_xor_sync(0xffffffffU, given, half * kStride);
    }
  }
#pragma unroll
  for (int n = 0; n < kSets; ++n) sums[n] = values[n][0];
}

template <int kLanes>
__device__ __forceinline__ float scattered_sum(float (&values)[kLanes]) {
  float sum[1];
  scattered_sums<kLanes>(reinterpret_cast<float(&)[1][kLanes]>(values), sum);
  return sum[0];
}

}  // namespace dk::cuda
