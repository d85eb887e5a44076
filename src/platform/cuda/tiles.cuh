// Typed tiles in shared memory and in a warp's registers, and their products by mma.sync.
#pragma once

#include <cstdint>

#include "platform/cuda/math.cuh"
#include "platform/cuda/ptx_mma.cuh"
#include "platform/cuda/vector.cuh"

namespace dk::cuda {

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// Taken from lane 0, so that the compiler knows it to be the same across the warp.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarpSize, 0);
}

// Panels of 128-byte rows, one after another. Within a row, 16-byte piece i lies at i ^ (row % 8).
// ldmatrix reads that without bank conflicts, and it is the 128-byte swizzle of TMA and wgmma.
template <class T, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kPanelColumns = 128 / sizeof(T);
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * 128;
  static_assert(kRows % 8 == 0);

  unsigned char bytes[kPanels * kPanelBytes];

  __device__ __forceinline__ T* at(unsigned row, unsigned column) {
    const unsigned within = column % kPanelColumns * unsigned{sizeof(T)};
    return reinterpret_cast<T*>(
        bytes + (column / kPanelColumns * kPanelBytes + row * 128 + (within ^ row % 8 * 16)));
  }
};

// A lane's place in register tiles: it holds rows `row` and `row + 8`, and of every 8 columns the
// two from `column`.
struct FragmentPlace {
  int lane = lane_index();
  int row = lane / 4;
  int column = lane % 4 * 2;
};

// One number for each of a lane's columns.
template <int kColumns>
struct ColumnFactors {
  Vector<float, 2> pairs[kColumns / 8];

  // `all` is aligned to 8 bytes.
  __device__ __forceinline__ explicit ColumnFactors(const float* all) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      pairs[j] = Vector<float, 2>::load(all + 8 * j + FragmentPlace().column);
    }
  }

  // The factor for Accumulator::x[j][i].
  __device__ __forceinline__ float get(int j, int i) const { return pairs[j][i % 2]; }
};

// 16 rows. x[j][2 * h + i] is the element (row + 8 * h, 8 * j + column + i).
template <int kColumns>
struct Accumulator {
  static_assert(kColumns % 16 == 0);
  float x[kColumns / 8][4];

  // Calls `function(element, row, column)` for this lane's elements.
  template <class Function>
  __device__ __forceinline__ void for_each(Function function) {
    const FragmentPlace place;
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        function(x[j][i], place.row + i / 2 * 8, 8 * j + place.column + i % 2);
      }
    }
  }

  __device__ __forceinline__ void scale(float factor) {
    for_each([&](float& element, int, int) { element *= factor; });
  }

  __device__ __forceinline__ void scale_columns(const ColumnFactors<kColumns>& factors) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) x[i / 4][i % 4] *= factors.get(i / 4, i % 4);
  }
};

// 16 rows of a 16-bit type, laid out like an Accumulator: the left side of a product.
template <class T, int kColumns>
struct RegisterTile {
  uint32_t x[kColumns / 16][4];

  // The element that matches Accumulator::x[j][i].
  __device__ __forceinline__ float get(int j, int i) const {
    return unpack_half<T>(x[j / 2][j % 2 * 2 + i / 2], i % 2);
  }
};

template <class T, int kColumns>
__device__ __forceinline__ RegisterTile<T, kColumns> round_to(const Accumulator<kColumns>& from) {
  RegisterTile<T, kColumns> to;
#pragma unroll
  for (int j = 0; j < kColumns / 8; ++j) {
    to.x[j / 2][j % 2 * 2] = pack_pair<T>(from.x[j][0], from.x[j][1]);
    to.x[j / 2][j % 2 * 2 + 1] = pack_pair<T>(from.x[j][2], from.x[j][3]);
  }
  return to;
}

// What this lane points to when a warp moves the 16x16 block at (row, column) as four matrices,
// taken down the block's columns first or along its rows first.
template <class Tile>
__device__ __forceinline__ void* block_row_down(Tile& tile, int row, int column) {
  const int lane = lane_index();
  return tile.at(row + lane % 16, column + lane / 16 * 8);
}

template <class Tile>
__device__ __forceinline__ void* block_row_along(Tile& tile, int row, int column) {
  const int lane = lane_index();
  return tile.at(row + lane % 8 + lane / 16 * 8, column + lane / 8 % 2 * 8);
}

// The 16x16 block at (row, column).
template <class T, int kRows, int kColumns>
__device__ __forceinline__ RegisterTile<T, 16> load_block(SharedTile<T, kRows, kColumns>& tile,
                                                          int row, int column) {
  RegisterTile<T, 16> block;
  load_matrices<false>(block.x[0], block_row_down(tile, row, column));
  return block;
}

// The transpose of the 16 columns from `column`.
template <class T, int kRows, int kColumns>
__device__ __forceinline__ RegisterTile<T, kRows> load_transposed(
    SharedTile<T, kRows, kColumns>& tile, int column) {
  RegisterTile<T, kRows> strip;
#pragma unroll
  for (int j = 0; j < kRows / 16; ++j) {
    load_matrices<true>(strip.x[j], block_row_along(tile, 16 * j, column));
  }
  return strip;
}

// d += a b^T
template <class T>
__device__ __forceinline__ void add_row_products(Accumulator<16>& d, const RegisterTile<T, 16>& a,
                                                 const RegisterTile<T, 16>& b) {
  mma<T>(d.x[0], a.x[0], b.x[0][0], b.x[0][2]);
  mma<T>(d.x[1], a.x[0], b.x[0][1], b.x[0][3]);
}

// Products of a warp's registers with a shared tile. WarpgroupMma has the same functions, and its
// products are asynchronous; here begin, commit and wait have nothing to do.
struct WarpMma {
  // d (+)= a b^T, with the columns of b from `column`.
  template <bool kAccumulate, class T, int kRows, int kDepth, int kColumns>
  static __device__ __forceinline__ void times_transposed(Accumulator<kRows>& d,
                                                          const RegisterTile<T, kDepth>& a,
                                                          SharedTile<T, kRows, kColumns>& b,
                                                          int column = 0) {
    if constexpr (!kAccumulate) d = {};
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
#pragma unroll
      for (int j = 0; j < kRows / 16; ++j) {
        uint32_t block[4];
        load_matrices<false>(block, block_row_along(b, 16 * j, column + 16 * step));
        mma<T>(d.x[2 * j], a.x[step], block[0], block[1]);
        mma<T>(d.x[2 * j + 1], a.x[step], block[2], block[3]);
      }
    }
  }

  // d += a b
  template <class T, int kDepth, int kColumns>
  static __device__ __forceinline__ void add_times(Accumulator<kColumns>& d,
                                                   const RegisterTile<T, kDepth>& a,
                                                   SharedTile<T, kDepth, kColumns>& b) {
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
#pragma unroll
      for (int j = 0; j < kColumns / 16; ++j) {
        uint32_t block[4];
        load_matrices<true>(block, block_row_down(b, 16 * step, 16 * j));
        mma<T>(d.x[2 * j], a.x[step], block[0], block[1]);
        mma<T>(d.x[2 * j + 1], a.x[step], block[2], block[3]);
      }
    }
  }

  // The inverse of load_transposed.
  template <class T, int kRows, int kColumns>
  static __device__ __forceinline__ void store_transposed(SharedTile<T, kRows, kColumns>& tile,
                                                          int column,
                                                          const RegisterTile<T, kRows>& strip) {
    const FragmentPlace place;
#pragma unroll
    for (int m = 0; m < kRows / 4; ++m) {
      T* to = tile.at(m / 2 * 8 + place.row, column + m % 2 * 8 + place.column);
      *reinterpret_cast<uint32_t*>(to) = transpose_matrix(strip.x[m / 4][m % 4]);
    }
  }

  template <class... Tiles>
  static __device__ __forceinline__ void begin(Tiles&... /*registers*/) {}
  static __device__ __forceinline__ void commit() {}
  template <int kPending, class... Tiles>
  static __device__ __forceinline__ void wait(Tiles&... /*results*/) {}
};

}  // namespace dk::cuda
