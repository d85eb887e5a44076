// Products of tiles by wgmma, and their copies by TMA.
#pragma once

#include <cstdint>

#include "platform/cuda/ptx_tma.cuh"
#include "platform/cuda/ptx_wgmma.cuh"
#include "platform/cuda/tiles.cuh"

namespace dk::cuda {

// WarpMma for four consecutive warps that multiply by the same tile. Products run in the
// background: begin() with their register operands, start them, commit() them as a group, and
// wait<n>() for all but the last n groups, naming their results.
struct WarpgroupMma {
  static constexpr bool kAsynchronous = true;

  template <bool kAccumulate, int kDepth, class Tile>
  static __device__ __forceinline__ void times_transposed(Accumulator<Tile::kRows>& d,
                                                          const RegisterTile<BFloat16, kDepth>& a,
                                                          Tile& b, int column = 0) {
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      wgmma<false>(d.x, a.x[step], describe(b, 0, column + 16 * step), kAccumulate || step > 0);
    }
  }

  template <bool kAccumulate, int kColumns, class Tile>
  static __device__ __forceinline__ void times(Accumulator<kColumns>& d,
                                               const RegisterTile<BFloat16, Tile::kRows>& a,
                                               Tile& b, int column = 0) {
#pragma unroll
    for (int step = 0; step < Tile::kRows / 16; ++step) {
      wgmma<true>(d.x, a.x[step], describe(b, 16 * step, column), kAccumulate || step > 0);
    }
  }

  template <class Tile>
  static __device__ __forceinline__ void store_transposed(
      Tile& tile, int column, const RegisterTile<BFloat16, Tile::kRows>& strip) {
#pragma unroll
    for (int j = 0; j < Tile::kRows / 16; ++j) {
      store_matrices_transposed(block_row_along(tile, 16 * j, column), strip.x[j]);
    }
  }

  template <class... Tiles>
  static __device__ __forceinline__ void begin(Tiles&... operands) {
    (pin_all(operands), ...);
    wgmma_fence();
  }

  static __device__ __forceinline__ void publish_tiles() { fence_async_proxy(); }

  static __device__ __forceinline__ void commit() { wgmma_commit(); }

  template <int kPending, class... Tiles>
  static __device__ __forceinline__ void wait(Tiles&... results) {
    wgmma_wait<kPending>();
    (pin_all(results), ...);
  }

 protected:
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
    constexpr uint64_t kLayout =
        uint64_t{Tile::kPanelStride / 16} << 16U | uint64_t{1024 / 16} << 32U | uint64_t{1} << 62U;
    const int offset = column / 64 * Tile::kPanelStride + row * 128 + column % 64 * 2;
    return kLayout + offset / 16 + shared_address(&tile) % (1U << 18U) / 16;
  }
};

// Calls `function(panel, origin)` for the box of each panel of a tile that begins at `origin`.
template <class Tile, class Function>
__device__ __forceinline__ void for_boxes(Tile& tile, BoxOrigin origin, Function function) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel, origin.channel += Tile::kPanelColumns) {
    function(tile.bytes + panel * Tile::kPanelStride, origin);
  }
}

}  // namespace dk::cuda
