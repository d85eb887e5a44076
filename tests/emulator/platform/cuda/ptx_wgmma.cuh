// Stands in for src/platform/cuda/ptx_wgmma.cuh.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <vector>

#include "platform/cuda/ptx_mma.cuh"
#include "platform/cuda/ptx_tma.cuh"

namespace dk::cuda {

inline void store_matrices(void* row, const uint32_t (&m)[4]) {
  require_shared(row, 16, 16);
  const auto* lanes = emulator::exchange(std::to_array(m)) + emulator::lane() % 8 * 4;
  for (int pair = 0; pair < 4; ++pair) {
    static_cast<uint32_t*>(row)[pair] = lanes[pair][emulator::lane() / 8];
  }
}

inline void store_matrices_transposed(void* row, const uint32_t (&m)[4]) {
  require_shared(row, 16, 16);
  const auto* lanes = emulator::exchange(std::to_array(m));
  const int matrix = emulator::lane() / 8;
  const int r = emulator::lane() % 8;
  for (int c = 0; c < 8; ++c) {
    static_cast<MatrixRow*>(row)->element[c] = lanes[4 * c + r / 2][matrix] >> r % 2 * 16;
  }
}

template <int kRegisters>
void shrink_registers() {}

template <int kRegisters>
void grow_registers() {}

// A product reads shared memory and writes its result only when it is waited for.
struct PendingProduct {
  // A matrix in shared memory.
  struct Operand {
    uint64_t descriptor = 0;
    bool transposed = false;

    // Widens `count` rows of a, or columns of b, from `first`: to[k * count + i].
    DK_UNCHECKED void widen(int first, int count, float* to) const {
      const uint32_t start = (descriptor & 0x3fffU) * 16;
      const uint32_t leading = (descriptor >> 16U & 0x3fffU) * 16;
      const uint32_t stride = (descriptor >> 32U & 0x3fffU) * 16;
      if (descriptor >> 62U != 1) emulator::trap("only the 128-byte swizzle is emulated");
      const unsigned char* shared = emulator::shared_memory();
      const int step = transposed ? 1 : count;
      for (int i = 0; i < count; i += transposed ? 8 : 1) {
        for (int k = 0; k < 16; k += transposed ? 1 : 8) {
          const int n = first + i;
          const uint32_t at = transposed
                                  ? n / 64 * leading + n % 64 * 2 + k / 8 * stride + k % 8 * 128
                                  : n / 8 * stride + n % 8 * 128 + k * 2;
          const auto* piece = reinterpret_cast<const BFloat16*>(shared + swizzle(start + at));
#pragma GCC unroll 8
          for (int e = 0; e < 8; ++e) to[k * count + i + e * step] = to_float(piece[e]);
        }
      }
    }
  };

  float* d;
  int columns;
  bool accumulate;
  Operand b;
  Operand a = {};  // Without a descriptor, it is in `registers`.
  uint32_t registers[4] = {};

  // A warp's 16 rows, all done by one lane, which is several times quicker than each for itself.
  DK_UNCHECKED static void run(const PendingProduct* const* lanes, size_t index) {
    using Four = float __attribute__((vector_size(16), aligned(4)));
    static float left[16 * 16];
    static float right[16 * 256];
    const PendingProduct& p = lanes[0][index];
    p.b.widen(0, p.columns, right);
    if (p.a.descriptor != 0) p.a.widen(emulator::thread_rank() / 32 % 4 * 16, 16, left);
    for (int i = 0; p.a.descriptor == 0 && i < 16 * 16; ++i) {
      const int k = i / 16;
      const int row = i % 16;
      const uint32_t pair = lanes[row % 8 * 4 + k % 8 / 2][index].registers[k / 8 * 2 + row / 8];
      left[i] = to_float(BFloat16{static_cast<uint16_t>(pair >> k % 2 * 16)});
    }
    for (int row = 0; row < 16; ++row) {
      float* out[4];
      for (int i = 0; i < 4; ++i) out[i] = lanes[row % 8 * 4 + i][index].d + row / 8 * 2;
      for (int column = 0; column < p.columns; column += 16) {
        Four sums[4] = {};
#pragma GCC unroll 64
        for (int i = 0; i < 64; ++i) {
          const auto* terms = reinterpret_cast<const Four*>(right + i / 4 * p.columns + column);
          sums[i % 4] += left[i / 4 * 16 + row] * terms[i % 4];
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16; ++i) {
          float& sum = out[i % 8 / 2][column / 2 + i / 8 * 4 + i % 2];
          sum = (p.accumulate ? sum : 0) + sums[i / 4][i % 4];
        }
      }
    }
  }
};

struct ProductQueue {
  std::vector<PendingProduct> open;
  std::deque<std::vector<PendingProduct>> committed;
};

inline void wgmma_fence() {}

inline void wgmma_commit() {
  auto& queue = emulator::thread_slot<ProductQueue>();
  queue.committed.emplace_back().swap(queue.open);
}

template <int kPending>
void wgmma_wait() {
  auto& groups = emulator::thread_slot<ProductQueue>().committed;
  for (; groups.size() > kPending; groups.pop_front()) {
    const PendingProduct* const* lanes = emulator::exchange(groups.front().data());
    for (size_t i = 0; emulator::lane() == 0 && i < groups.front().size(); ++i) {
      PendingProduct::run(lanes, i);
    }
    emulator::sync_warp();
  }
}

inline void pin(float& /*x*/) {}

inline void pin(uint32_t& /*x*/) {}

template <bool kTransposeB, int kEighths>
void wgmma(float (&d)[kEighths][4], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  emulator::thread_slot<ProductQueue>().open.push_back(
      {d[0], 8 * kEighths, accumulate, {b, kTransposeB}, {}, {a[0], a[1], a[2], a[3]}});
}

template <bool kTransposeA, bool kTransposeB, int kEighths>
void wgmma_shared(float (&d)[kEighths][4], uint64_t a, uint64_t b, bool accumulate) {
  emulator::thread_slot<ProductQueue>().open.push_back(
      {d[0], 8 * kEighths, accumulate, {b, kTransposeB}, {a, kTransposeA}});
}

}  // namespace dk::cuda
