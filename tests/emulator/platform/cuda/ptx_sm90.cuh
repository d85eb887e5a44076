// Stands in for src/platform/cuda/ptx_sm90.cuh.
#pragma once

#include <cstdint>
#include <cstring>
#include <deque>
#include <vector>

#include "platform/cuda/ptx_mma.cuh"
#include "platform/cuda/tensor_map.cuh"

namespace dk::cuda {

inline void store_matrices_transposed(void* row, const uint32_t (&m)[4]) {
  require_shared(row, 16, 16);
  const auto* lanes = emulator::exchange(std::to_array(m));
  const int matrix = emulator::lane() / 8;
  const int r = emulator::lane() % 8;
  for (int c = 0; c < 8; ++c) {
    static_cast<MatrixRow*>(row)->element[c] = lanes[4 * c + r / 2][matrix] >> r % 2 * 16;
  }
}

inline void fence_async_proxy() {}
template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}
inline void wgmma_fence() {}
inline void pin(float& /*x*/) {}
inline void pin(uint32_t& /*x*/) {}
inline void prefetch_box(const TensorMap& /*map*/, BoxOrigin /*at*/) {}

DK_INLINE uint32_t swizzle(uint32_t address) { return address ^ (address >> 7U & 7U) << 4U; }

inline void arrive_expecting(Barrier& barrier, uint32_t bytes) {
  barrier.missing_bytes += static_cast<int32_t>(bytes);
  barrier.arrive();
}

inline void load_box(void* to, const TensorMap& map, BoxOrigin at, Barrier& barrier) {
  require_shared(to, size_t{128} * map.box_tokens, 1024);
  for (int row = 0; row < map.box_tokens; ++row) {
    for (int column = 0; column < kBoxChannels; column += 8) {
      void* piece =
          emulator::shared_memory() + swizzle(shared_address(to) + 128 * row + 2 * column);
      std::memset(piece, 0, 16);
      if (at.token + row >= map.size[1] || at.channel + column >= map.size[3]) continue;
      const auto* from =
          map.view.pointer<uint16_t>(at.batch, at.token + row, at.head, at.channel + column);
      std::memcpy(piece, from, 16);
    }
  }
  barrier.missing_bytes -= 128 * map.box_tokens;
  barrier.end_phase_if_complete();
}

// A product reads shared memory and writes its result only when it is waited for.
struct PendingProduct {
  float (*d)[4];
  int eighths;
  float a[2][16];  // This lane's two rows.
  uint64_t descriptor;
  bool transpose_b;
  bool accumulate;

  DK_UNCHECKED void run() const {
    const uint32_t start = (descriptor & 0x3fffU) * 16;
    const uint32_t leading = (descriptor >> 16U & 0x3fffU) * 16;
    const uint32_t stride = (descriptor >> 32U & 0x3fffU) * 16;
    if (descriptor >> 62U != 1) emulator::trap("only the 128-byte swizzle is emulated");
    const unsigned char* shared = emulator::shared_memory();
    const int first_column = emulator::lane() % 4 * 2;
    for (int i = 0; i < 2 * eighths; ++i) {
      const int n = i / 2 * 8 + first_column + i % 2;
      float* out = d[i / 2] + i % 2;
      if (!accumulate) out[0] = out[2] = 0;
      for (int k = 0; k < 16; ++k) {
        const uint32_t at = transpose_b
                                ? n / 64 * leading + n % 64 * 2 + k / 8 * stride + k % 8 * 128
                                : n / 8 * stride + n % 8 * 128 + k * 2;
        const uint32_t address = start + at;
        const float b = to_float(*reinterpret_cast<const BFloat16*>(shared + swizzle(address)));
        out[0] += a[0][k] * b;
        out[2] += a[1][k] * b;
      }
    }
  }
};

struct ProductQueue {
  std::vector<PendingProduct> open;
  std::deque<std::vector<PendingProduct>> committed;
};

template <bool kTransposeB, int kEighths>
void wgmma(float (&d)[kEighths][4], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  const LaneOperands* row =
      emulator::exchange(widen_operands<BFloat16>(a, 0, 0)) + emulator::lane() / 4 * 4;
  PendingProduct product{d, kEighths, {}, b, kTransposeB, accumulate};
  for (int half = 0; half < 2; ++half) {
    for (int k = 0; k < 16; ++k) product.a[half][k] = row[k % 8 / 2].a[k / 8 * 2 + half][k % 2];
  }
  emulator::thread_slot<ProductQueue>().open.push_back(product);
}

inline void wgmma_commit() {
  auto& queue = emulator::thread_slot<ProductQueue>();
  queue.committed.emplace_back().swap(queue.open);
}

template <int kPending>
void wgmma_wait() {
  auto& groups = emulator::thread_slot<ProductQueue>().committed;
  for (; groups.size() > kPending; groups.pop_front()) {
    for (const PendingProduct& product : groups.front()) product.run();
  }
}

}  // namespace dk::cuda
