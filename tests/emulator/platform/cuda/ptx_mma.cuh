// Stands in for src/platform/cuda/ptx_mma.cuh.
#pragma once

#include <array>
#include <cstdint>

#include "core/dtype.h"
#include "platform/cuda/ptx.cuh"

// These loops take most of an emulated run, and touch only registers.
#define DK_UNCHECKED __attribute__((noinline, no_sanitize("address", "undefined"), optimize("O2")))

namespace dk::cuda {

struct MatrixRow {
  uint16_t element[8];
};

template <bool kTranspose>
DK_UNCHECKED void load_matrices(uint32_t (&m)[4], const void* row) {
  require_shared(row, 16, 16);
  const void* const* addresses = emulator::exchange(row);
  const int r = emulator::lane() / 4;
  const int c = emulator::lane() % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    const auto* const* rows = reinterpret_cast<const MatrixRow* const*>(addresses) + 8 * i;
    m[i] = kTranspose ? rows[c]->element[r] | uint32_t{rows[c + 1]->element[r]} << 16U
                      : rows[r]->element[c] | uint32_t{rows[r]->element[c + 1]} << 16U;
  }
  emulator::sync_warp();
}

inline uint32_t transpose_matrix(uint32_t m) {
  const uint32_t* pairs = emulator::exchange(m);
  const int r = emulator::lane() / 4;
  const int c = emulator::lane() % 4 * 2;
  const auto element = [&](int row) { return pairs[4 * row + r / 2] >> r % 2 * 16 & 0xffffU; };
  return element(c) | element(c + 1) << 16U;
}

// What one lane holds of a 16x16 and a 16x8 operand.
struct LaneOperands {
  float a[4][2];
  float b[2][2];
};

template <class T>
DK_UNCHECKED LaneOperands widen_operands(const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  LaneOperands wide;
  for (unsigned half = 0; half < 2; ++half) {
    for (int i = 0; i < 4; ++i) wide.a[i][half] = to_float(T{uint16_t(a[i] >> 16 * half)});
    wide.b[0][half] = to_float(T{uint16_t(b0 >> 16 * half)});
    wide.b[1][half] = to_float(T{uint16_t(b1 >> 16 * half)});
  }
  return wide;
}

template <class T>
DK_UNCHECKED void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const LaneOperands* lanes = emulator::exchange(widen_operands<T>(a, b0, b1));
  const int lane = emulator::lane();
  const LaneOperands* rows = lanes + lane / 4 * 4;
  const LaneOperands* columns = lanes + lane % 4 * 8;
  float sums[4] = {d[0], d[1], d[2], d[3]};  // Local, so that they stay in registers.
#pragma GCC unroll 16
  for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      sums[i] += rows[k % 8 / 2].a[k / 8 * 2 + i / 2][k % 2] *
                 columns[i % 2 * 4 + k % 8 / 2].b[k / 8][k % 2];
    }
  }
  for (int i = 0; i < 4; ++i) d[i] = sums[i];
}

DK_UNCHECKED inline void mma_tf32(float (&d)[4], const float (&a)[4], float b0, float b1) {
  std::array<float, 6> own = {a[0], a[1], a[2], a[3], b0, b1};
  for (float& x : own) x = bit_cast<float>(bit_cast<uint32_t>(x) & 0xffffe000U);
  const auto* lanes = emulator::exchange(own);
  const int lane = emulator::lane();
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      d[i] += lanes[lane / 4 * 4 + k % 4][k / 4 * 2 + i / 2] *
              lanes[(lane % 4 * 2 + i % 2) * 4 + k % 4][4 + k / 4];
    }
  }
}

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
