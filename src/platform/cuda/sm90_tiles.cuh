// Products of tiles by wgmma.
#pragma once

#include <cstdint>

#include "platform/cuda/ptx_sm90.cuh"
#include "platform/cuda/tiles.cuh"

namespace dk::cuda {

// WarpMma for four consecutive warps that multiply by the same tile. Products run in the
// background: call begin() with the registers written since their last product, start products,
// commit() them as a group, and wait<n>() for all but the last n groups, naming their results.
struct WarpgroupMma {
  template <bool kAccumulate, int kRows, int kDepth, int kColumns>
  static __device__ __forceinline__ void times_transposed(Accumulator<kRows>& d,
                                                          const RegisterTile<BFloat16, kDepth>& a,
                                                          SharedTile<BFloat16, kRows, kColumns>& b,
                                                          int column = 0) {
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      wgmma<false>(d.x, a.x[step], describe(b, 0, column + 16 * step), kAccumulate || step > 0);
    }
  }

  template <int kDepth, int kColumns>
  static __device__ __forceinline__ void add_times(Accumulator<kColumns>& d,
                                                   const RegisterTile<BFloat16, kDepth>& a,
                                                   SharedTile<BFloat16, kDepth, kColumns>& b) {
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      wgmma<true>(d.x, a.x[step], describe(b, 16 * step, 0), true);
    }
  }

  template <int kRows, int kColumns>
  static __device__ __forceinline__ void store_transposed(
      SharedTile<BFloat16, kRows, kColumns>& tile, int column,
      const RegisterTile<BFloat16, kRows>& strip) {
#pragma unroll
    for (int j = 0; j < kRows / 16; ++j) {
      store_matrices_transposed(block_row_along(tile, 16 * j, column), strip.x[j]);
    }
  }

  template <class... Tiles>
  static __device__ __forceinline__ void begin(Tiles&... registers) {
    (pin_all(registers), ...);
    wgmma_fence();
  }

  static __device__ __forceinline__ void commit() { wgmma_commit(); }

  template <int kPending, class... Tiles>
  static __device__ __forceinline__ void wait(Tiles&... results) {
    wgmma_wait<kPending>();
    (pin_all(results), ...);
  }

 private:
  template <class Tile>
  static __device__ __forceinline__ void pin_all(Tile& tile) {
#pragma unroll
    for (auto& quad : tile.x) {
#pragma unroll
      for (auto& element : quad) pin(element);
    }
  }

  // A matrix descriptor: the start, the bytes from panel to panel and from 8 rows to the next 8,
  // all in units of 16, and the 128-byte swizzle. `row` is a multiple of 8.
  template <class Tile>
  static __device__ __forceinline__ uint64_t describe(Tile& tile, int row, int column) {
    constexpr uint32_t kHigh = 1024 / 16 | 1U << 30U;
    const uint32_t low = (shared_address(&tile) % (1U << 18U)) / 16 | Tile::kPanelBytes / 16 << 16U;
    const int offset = column / 64 * Tile::kPanelBytes + row * 128 + column % 64 * 2;
    return uint64_t{kHigh} << 32U | (low + offset / 16);
  }
};

}  // namespace dk::cuda
