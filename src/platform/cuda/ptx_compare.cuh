// Comparisons that C++ spells in several instructions. tests/emulator has a stand-in.
#pragma once

#include <cuda_runtime.h>

namespace dk::cuda {

// Unlike fmaxf, passes on a NaN from either side.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float most;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(most) : "f"(a), "f"(b));
  return most;
}

}  // namespace dk::cuda
