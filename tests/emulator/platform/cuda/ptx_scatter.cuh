// Stands in for src/platform/cuda/ptx_scatter.cuh, and adds in the same order.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>

namespace dk::cuda {

template <int kLanes>
float scattered_sum(float (&values)[kLanes]) {
  std::array<float, kLanes> terms;
  std::copy_n(values, kLanes, terms.begin());
  const std::array<float, kLanes>* all = emulator::exchange(terms);
  const int own = emulator::lane() % kLanes;
  for (int i = 0; i < kLanes; ++i) terms[i] = all[emulator::lane() - own + i][own];
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) terms[i] += terms[i + half];
  }
  return terms[0];
}

}  // namespace dk::cuda
