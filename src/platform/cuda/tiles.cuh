// Typed tiles in shared memory and in a warp's registers, and their products by mma.sync.
#pragma once

#include <cstdint>

#include "platform/cuda/math.cuh"
#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/ptx_mma.cuh"
#include "platform/cuda/vector.cuh"

namespace dk::cuda {

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// For a value that is the same across the warp: lets the compiler know, and use uniform registers.
__device__ __forceinline__ int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }

__device__ __forceinline__ int warp_index() {
  return uniform(static_cast<int>(threadIdx.x / kWarpSize));
}

// Panels of 128-byte rows, one after another. Within a row, 16-byte piece i lies at i ^ (row % 8).
// ldmatrix reads that without bank conflicts, and it is the 128-byte swizzle of TMA and wgmma.
template <class T, int kRowCount, int kColumnCount, int kPanelRows = kRowCount>
struct alignas(1024) SharedTile {
  using Element = T;
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kPanelColumns = 128 / sizeof(T);
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelStride = kPanelRows * 128;
  static_assert(kRows % 8 == 0);

  unsigned char bytes[(kPanels - 1) * kPanelStride + kRows * 128];

  __device__ __forceinline__ T* at(unsigned row, unsigned column) {
    const unsigned within = column % kPanelColumns * unsigned{sizeof(T)};
    return reinterpret_cast<T*>(
        bytes + (column / kPanelColumns * kPanelStride + row * 128 + (within ^ row % 8 * 16)));
  }

  // An element of the 16x16 block at (row, column). In this form, the compiler sees that most
  // blocks differ only by a constant.
  __device__ __forceinline__ T* at(unsigned row, unsigned column, unsigned down, unsigned along) {
    const unsigned in_block = down * 128 | (along * unsigned{sizeof(T)} ^ down % 8 * 16);
    const unsigned within = column % kPanelColumns * unsigned{sizeof(T)};
    return reinterpret_cast<T*>(bytes + (column / kPanelColumns * kPanelStride + row * 128) +
                                (in_block ^ within));
  }

  // The upper (0) or lower (1) half of the rows, as a tile.
  template <int kHalf>
  __device__ __forceinline__ auto& half() {
    using Half = SharedTile<T, kRows / 2, kColumns, kPanelRows>;
    return *reinterpret_cast<Half*>(at(kHalf * kRows / 2, 0));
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
  [[nodiscard]] __device__ __forceinline__ float get(int j, int i) const { return pairs[j][i % 2]; }
};

// 16 rows. x[j][2 * h + i] is the element (row + 8 * h, 8 * j + column + i).
template <int kColumns>
struct Accumulator {
  static_assert(kColumns % 16 == 0);
  float x[kColumns / 8][4];

  // The left (0) or right (1) half of the columns.
  template <int kHalf>
  __device__ __forceinline__ auto& half() {
    return *reinterpret_cast<Accumulator<kColumns / 2>*>(x[kHalf * kColumns / 16]);
  }

  // The columns from 16 * index.
  [[nodiscard]] __device__ __forceinline__ Accumulator<16> block(int index) const {
    return Accumulator<16>::generate([&](int j, int i) { return x[2 * index + j][i]; });
  }

  // Sets each x[j][i] to `function(j, i)`.
  template <class Function>
  static __device__ __forceinline__ Accumulator generate(Function function) {
    Accumulator result;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) result.x[i / 4][i % 4] = function(i / 4, i % 4);
    return result;
  }

  // Calls `function(element, row, column)` for this lane's elements.
  template <class Function>
  __device__ __forceinline__ void for_each(Function function) {
    const FragmentPlace place;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      function(x[i / 4][i % 4], place.row + i / 2 % 2 * 8, i / 4 * 8 + place.column + i % 2);
    }
  }

  __device__ __forceinline__ void scale(float factor) {
    *this = generate([&](int j, int i) { return x[j][i] * factor; });
  }

  __device__ __forceinline__ void scale_columns(const ColumnFactors<kColumns>& factors) {
    *this = generate([&](int j, int i) { return x[j][i] * factors.get(j, i); });
  }
};

// The left side of a product: 16 rows of a 16-bit type, laid out like an Accumulator.
template <class T, int kColumns>
struct RegisterTile {
  uint32_t x[kColumns / 16][4];

  // The element that matches Accumulator::x[j][i].
  [[nodiscard]] __device__ __forceinline__ float get(int j, int i) const {
    return unpack_half<T>(x[j / 2][j % 2 * 2 + i / 2], i % 2);
  }
};

// The right side of a product: 16x16, with the sum running along its rows. It differs from a
// RegisterTile only in the order of its registers, which mma.sync needs side by side.
template <class T>
struct RightBlock {
  uint32_t x[4];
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
__device__ __forceinline__ void* block_row_down(Tile& tile, int row, int column,
                                                int lane = lane_index()) {
  return tile.at(row, column, lane % 16, lane / 16 * 8);
}

template <class Tile>
__device__ __forceinline__ void* block_row_along(Tile& tile, int row, int column,
                                                 int lane = lane_index()) {
  return tile.at(row, column, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8);
}

// The 16x16 block at (row, column), for either side of a product.
template <class Tile>
__device__ __forceinline__ auto load_left(Tile& tile, int row, int column,
                                          int lane = lane_index()) {
  RegisterTile<typename Tile::Element, 16> block;
  load_matrices<false>(block.x[0], block_row_down(tile, row, column, lane));
  return block;
}

template <class Tile>
__device__ __forceinline__ auto load_right(Tile& tile, int row, int column,
                                           int lane = lane_index()) {
  RightBlock<typename Tile::Element> block;
  load_matrices<false>(block.x, block_row_along(tile, row, column, lane));
  return block;
}

// The same for the block's transpose.
template <class Tile>
__device__ __forceinline__ auto load_right_transposed(Tile& tile, int row, int column,
                                                      int lane = lane_index()) {
  RightBlock<typename Tile::Element> block;
  load_matrices<true>(block.x, block_row_down(tile, row, column, lane));
  return block;
}

// The transpose of the 16 columns from `column`.
template <class Tile>
__device__ __forceinline__ auto load_transposed(Tile& tile, int column) {
  RegisterTile<typename Tile::Element, Tile::kRows> strip;
#pragma unroll
  for (int j = 0; j < Tile::kRows / 16; ++j) {
    load_matrices<true>(strip.x[j], block_row_along(tile, 16 * j, column));
  }
  return strip;
}

// d += a b^T
template <class T>
__device__ __forceinline__ void add_row_products(Accumulator<16>& d, const RegisterTile<T, 16>& a,
                                                 const RightBlock<T>& b) {
  mma<T>(d.x[0], a.x[0], b.x[0], b.x[1]);
  mma<T>(d.x[1], a.x[0], b.x[2], b.x[3]);
}

// d += a b^T, with b rounded to TF32, and a too unless kExactLeft. The order of a sum's terms is
// free, so accumulators serve as they lie.
template <bool kExactLeft = false>
__device__ __forceinline__ void add_row_products(Accumulator<16>& d, const Accumulator<16>& a,
                                                 const Accumulator<16>& b) {
  // Tensor cores cut the low bits off. This adds about half of what they may cut.
  constexpr float kRound = 1.0F + 0.7F / 2048;
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    float left[4] = {a.x[step][0], a.x[step][2], a.x[step][1], a.x[step][3]};
    float cut[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cut[i] = left[i] - __uint_as_float(__float_as_uint(left[i]) & 0xffffe000U);
      if constexpr (!kExactLeft) left[i] *= kRound;
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float right[2] = {b.x[step][2 * j] * kRound, b.x[step][2 * j + 1] * kRound};
      mma_tf32(d.x[j], left, right[0], right[1]);
      if constexpr (kExactLeft) mma_tf32(d.x[j], cut, right[0], right[1]);
    }
  }
}

// Products of a warp's registers with a shared tile. WarpgroupMma has the same functions, and its
// products are asynchronous; here begin and wait have nothing to do.
struct WarpMma {
  static constexpr bool kAsynchronous = false;

  // d (+)= a b^T, with the columns of b from `column`.
  template <bool kAccumulate, class T, int kDepth, class Tile>
  static __device__ __forceinline__ void times_transposed(Accumulator<Tile::kRows>& d,
                                                          const RegisterTile<T, kDepth>& a, Tile& b,
                                                          int column = 0) {
    if constexpr (!kAccumulate) d = {};
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
#pragma unroll
      for (int j = 0; j < Tile::kRows / 16; ++j) {
        const RightBlock<T> block = load_right(b, 16 * j, column + 16 * step);
        mma<T>(d.x[2 * j], a.x[step], block.x[0], block.x[1]);
        mma<T>(d.x[2 * j + 1], a.x[step], block.x[2], block.x[3]);
      }
    }
  }

  // d (+)= a b, with the columns of b from `column`.
  template <bool kAccumulate, int kColumns, class T, class Tile>
  static __device__ __forceinline__ void times(Accumulator<kColumns>& d,
                                               const RegisterTile<T, Tile::kRows>& a, Tile& b,
                                               int column = 0) {
    if constexpr (!kAccumulate) d = {};
#pragma unroll
    for (int step = 0; step < Tile::kRows / 16; ++step) {
#pragma unroll
      for (int j = 0; j < kColumns / 16; ++j) {
        const RightBlock<T> block = load_right_transposed(b, 16 * step, column + 16 * j);
        mma<T>(d.x[2 * j], a.x[step], block.x[0], block.x[1]);
        mma<T>(d.x[2 * j + 1], a.x[step], block.x[2], block.x[3]);
      }
    }
  }

  // The inverse of load_transposed.
  template <class T, class Tile>
  static __device__ __forceinline__ void store_transposed(
      Tile& tile, int column, const RegisterTile<T, Tile::kRows>& strip) {
    const FragmentPlace place;
#pragma unroll
    for (int m = 0; m < Tile::kRows / 4; ++m) {
      T* to = tile.at(m / 2 * 8 + place.row, column + m % 2 * 8 + place.column);
      *reinterpret_cast<uint32_t*>(to) = transpose_matrix(strip.x[m / 4][m % 4]);
    }
  }

  template <class... Tiles>
  static __device__ __forceinline__ void begin(Tiles&... /*operands*/) {}
  // Call it between writing a tile and the barrier that hands it to products.
  static __device__ __forceinline__ void publish_tiles() {}
  static __device__ __forceinline__ void commit() {}
  template <int kPending, class... Tiles>
  static __device__ __forceinline__ void wait(Tiles&... /*results*/) {}
};

}  // namespace dk::cuda
