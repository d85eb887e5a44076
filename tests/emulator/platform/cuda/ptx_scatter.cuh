// Stands in for src/platform/cuda/ptx_scatter.cuh, and adds in the same order.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>

namespace dk::cuda {

template <int kLanes, int kStride = 1, int kSets>
void scattered_sums(float (&values)[kSets][kLanes], float (&sums)[kSets]) {
  const int own = emulator::lane() / kStride % kLanes;
  for (int set = 0; set < kSets; ++set) {
    std::array<float, kLanes> terms = std::to_array(values[set]);
    const std::array<float, kLanes>* all = emulator::exchange(terms);
    for (int i = 0; i < kLanes; ++i) terms[i] = all[emulator::lane() + (i - own) * kStride][own];
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) terms[i] += terms[i + half];
    }
    sums[set] = terms[0];
  }
}

template <int kLanes>
float scattered_sum(float (&values)[kLanes]) {
  float sum[1];
  scattered_sums<kLanes>(reinterpret_cast<float(&)[1][kLanes]>(values), sum);
  return sum[0];
}

}  // namespace dk::cuda
