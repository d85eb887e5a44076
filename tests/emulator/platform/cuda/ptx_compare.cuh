// Stands in for src/platform/cuda/ptx_compare.cuh.
#pragma once

#include <cmath>

namespace dk::cuda {

inline float max_or_nan(float a, float b) { return a > b || std::isnan(a) ? a : b; }

}  // namespace dk::cuda
