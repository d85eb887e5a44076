// Stands in for src/platform/cuda/ptx_shared_mma.cuh. The product is done at once, by one lane of
// each warp.
#pragma once

#include <cstdint>
#include <cstring>

#include "platform/cuda/ptx_sm90.cuh"

namespace dk::cuda {

// Widens `count` rows of a, or columns of b, from `first`: to[k * count + i].
DK_UNCHECKED inline void widen_matrix(uint64_t descriptor, bool transposed, int first, int count,
                                      float* to) {
  const uint32_t start = (descriptor & 0x3fffU) * 16;
  const uint32_t leading = (descriptor >> 16U & 0x3fffU) * 16;
  const uint32_t stride = (descriptor >> 32U & 0x3fffU) * 16;
  if (descriptor >> 62U != 1) emulator::trap("only the 128-byte swizzle is emulated");
  const unsigned char* shared = emulator::shared_memory();
  for (int i = 0; i < count; i += transposed ? 8 : 1) {
    for (int k = 0; k < 16; k += transposed ? 1 : 8) {
      const int n = first + i;
      const uint32_t at = transposed ? n / 64 * leading + n % 64 * 2 + k / 8 * stride + k % 8 * 128
                                     : n / 8 * stride + n % 8 * 128 + k * 2;
      const auto* piece = reinterpret_cast<const BFloat16*>(shared + swizzle(start + at));
#pragma GCC unroll 8
      for (int e = 0; e < 8; ++e)
        to[k * count + i + e * (transposed ? 1 : count)] = to_float(piece[e]);
    }
  }
}

// Adds a warp's 16 rows of the product to each lane's accumulators.
DK_UNCHECKED inline void add_products(float* const* lanes, const float* a, const float* b,
                                      int columns, bool accumulate) {
  using Four = float __attribute__((vector_size(16), aligned(4)));
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < columns; column += 16) {
      Four sums[4] = {};
#pragma GCC unroll 64
      for (int i = 0; i < 64; ++i) {
        const auto* right = reinterpret_cast<const Four*>(b + i / 4 * columns + column);
        sums[i % 4] += a[i / 4 * 16 + row] * right[i % 4];
      }
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) {
        float& d = lanes[row % 8 * 4 + i % 8 / 2][(column + i) / 8 * 4 + row / 8 * 2 + i % 2];
        d = (accumulate ? d : 0) + sums[i / 4][i % 4];
      }
    }
  }
}

template <bool kTransposeA, bool kTransposeB, int kEighths>
void wgmma_tiles(float (&d)[kEighths][4], uint64_t a, uint64_t b, bool accumulate) {
  float* const* lanes = emulator::exchange(&d[0][0]);
  if (emulator::lane() == 0) {
    static float left[16 * 16];
    static float right[16 * 8 * kEighths];
    widen_matrix(a, kTransposeA, emulator::thread_rank() % 128 / 2, 16, left);
    widen_matrix(b, kTransposeB, 0, 8 * kEighths, right);
    add_products(lanes, left, right, 8 * kEighths, accumulate);
  }
  emulator::sync_warp();
}

}  // namespace dk::cuda
