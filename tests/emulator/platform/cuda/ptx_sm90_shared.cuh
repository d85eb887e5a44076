// Stands in for src/platform/cuda/ptx_sm90_shared.cuh.
#pragma once

#include <array>
#include <cstdint>

#include "platform/cuda/ptx_sm90.cuh"

namespace dk::cuda {

inline void store_matrices(void* row, const uint32_t (&m)[4]) {
  require_shared(row, 16, 16);
  const auto* lanes = emulator::exchange(std::to_array(m)) + emulator::lane() % 8 * 4;
  for (int pair = 0; pair < 4; ++pair) {
    static_cast<uint32_t*>(row)[pair] = lanes[pair][emulator::lane() / 8];
  }
}

template <bool kTransposeA, bool kTransposeB, int kEighths>
void wgmma_shared(float (&d)[kEighths][4], uint64_t a, uint64_t b, bool accumulate) {
  emulator::thread_slot<ProductQueue>().open.push_back(
      {d[0], 8 * kEighths, accumulate, {b, kTransposeB}, {a, kTransposeA}});
}

}  // namespace dk::cuda
