// Stands in for src/platform/cuda/ptx_sm90_shared.cuh. It reads a at once, and b when waited for.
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

DK_UNCHECKED inline void read_left_operand(PendingProduct& product, uint64_t a, bool transposed) {
  const uint32_t start = (a & 0x3fffU) * 16;
  const uint32_t stride = (a >> 32U & 0x3fffU) * 16;
  if (a >> 62U != 1) emulator::trap("only the 128-byte swizzle is emulated");
  const unsigned char* shared = emulator::shared_memory();
  for (int half = 0; half < 2; ++half) {
    const int m = emulator::thread_rank() / 32 % 4 * 16 + emulator::lane() / 4 + 8 * half;
    for (int k = 0; k < 16; ++k) {
      const uint32_t at =
          transposed ? m * 2 + k / 8 * stride + k % 8 * 128 : m / 8 * stride + m % 8 * 128 + k * 2;
      product.a[half][k] =
          to_float(*reinterpret_cast<const BFloat16*>(shared + swizzle(start + at)));
    }
  }
}

template <bool kTransposeA, bool kTransposeB, int kEighths>
void wgmma_shared(float (&d)[kEighths][4], uint64_t a, uint64_t b, bool accumulate) {
  PendingProduct product{d, kEighths, {}, b, kTransposeB, accumulate};
  read_left_operand(product, a, kTransposeA);
  emulator::thread_slot<ProductQueue>().open.push_back(product);
}

}  // namespace dk::cuda
