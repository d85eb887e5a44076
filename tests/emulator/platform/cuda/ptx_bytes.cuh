// Stands in for src/platform/cuda/ptx_bytes.cuh.
#pragma once

#include <array>
#include <cstdint>

#include "platform/cuda/ptx_mma.cuh"

namespace dk::cuda {

DK_UNCHECKED inline void mma_bytes(int32_t (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                   uint32_t b1) {
  const auto* lanes = emulator::exchange(std::array{a[0], a[1], a[2], a[3], b0, b1});
  const int lane = emulator::lane();
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 32; ++k) {
      const uint32_t left = lanes[lane / 4 * 4 + k % 16 / 4][k / 16 * 2 + i / 2];
      const uint32_t right = lanes[(lane % 4 * 2 + i % 2) * 4 + k % 16 / 4][4 + k / 16];
      d[i] += static_cast<uint8_t>(left >> k % 4 * 8) * static_cast<int8_t>(right >> k % 4 * 8);
    }
  }
}

}  // namespace dk::cuda
