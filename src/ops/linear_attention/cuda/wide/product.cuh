// What both kernels of a Product share: its jobs, their steps, and the way out for their sums.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ops/linear_attention/cuda/wide/product.h"
#include "platform/cuda/tiles.cuh"

namespace dk::linear_attention::wide {

using Square = cuda::SharedTile<BFloat16, kSide, kSide>;

struct Range {
  int begin = 0;
  int end = 0;
};

// One tile of one part.
struct Job {
  // `turn` rotates the rows, so that a block's jobs are not all the deep ones of a triangle.
  __device__ __forceinline__ Job(const Product& p, unsigned index, unsigned turn) {
    const unsigned matrix = index / p.tiles / p.parts;
    auto tile = static_cast<int>(index % p.tiles);
    part = static_cast<int>(index / p.tiles % p.parts);
    head = static_cast<int>(matrix % p.chunks.heads);
    chunk = p.chunks[static_cast<int>(matrix / p.chunks.heads)];
    if (p.triangular) {
      for (; tile * p.tile_columns > row; row += kTileRows) tile -= row / p.tile_columns + 1;
      column = tile * p.tile_columns;
    } else {
      row = static_cast<int>((tile + turn) % p.row_tiles) * kTileRows;
      column = tile / p.row_tiles * p.tile_columns;
    }
    rows =
        (p.out.rows == Rows::kKeys ? static_cast<int>(p.out.tensor.size[1]) : chunk.length) - row;
    columns = static_cast<int>(p.out.tensor.size[3]) - column;
    if (p.triangular) columns = lesser(columns, row + kTileRows - column);
  }

  [[nodiscard]] __device__ __forceinline__ Range depth_of(const Product& p,
                                                          const Term& term) const {
    if (!term.a || chunk.length == 0 || rows <= 0 || term.skipped.include(chunk)) return {};
    if (term.depth == Depth::kChannels) {
      const auto channels = static_cast<int>(term.a.tensor.size[3]);
      if (p.parts == 1) return {0, channels};
      return {part * p.part_depth, lesser(channels, (part + 1) * p.part_depth)};
    }
    return {term.depth == Depth::kLaterTokens ? row : 0, term.depth == Depth::kEarlierTokens
                                                             ? lesser(chunk.length, row + kTileRows)
                                                             : chunk.length};
  }

  // Of a (side 0) or b (side 1).
  [[nodiscard]] __device__ __forceinline__ cuda::BoxOrigin first_square(const Term& term, int side,
                                                                        Range depth) const {
    const int across = side == 0 ? row : column;
    const bool down = sums_rows(term.form, side);
    const Matrix& matrix = side == 0 ? term.a : term.b;
    return matrix.origin(chunk, head, down ? depth.begin : across, down ? across : depth.begin);
  }

  [[nodiscard]] __device__ __forceinline__ cuda::BoxOrigin corner(const Product& p) const {
    return p.out.origin(chunk, head, row, column, part);
  }

  Chunk chunk;
  int head, part;
  int row = 0, column;
  int rows, columns;  // From there to the matrix's edges
};

// Calls `function` with the form as a constant.
template <class Function>
__device__ __forceinline__ void with_form(Form form, const Function& function) {
  if (form == Form::kABt) {
    function(std::integral_constant<Form, Form::kABt>{});
  } else if (form == Form::kAB) {
    function(std::integral_constant<Form, Form::kAB>{});
  } else {
    function(std::integral_constant<Form, Form::kAtB>{});
  }
}

// Whether rows of `out` can be written 16 bytes at a time.
inline bool takes_whole_pieces(const Matrix& out) {
  return out.tensor.is_addressable() && out.tensor.size[3] % 8 == 0;
}

// 16 rows of sums on their way out, in the output's dtype.
template <class T>
using Strip = cuda::SharedTile<T, 16, 256 / sizeof(T)>;

// Writes the Strip's width of `sums`, from column `first`.
template <int kColumns>
__device__ __forceinline__ void fill(Strip<float>& strip, const cuda::Accumulator<kColumns>& sums,
                                     int first) {
  const cuda::FragmentPlace place = {cuda::fresh_lane()};
#pragma unroll
  for (int i = 0; i < Strip<float>::kColumns / 4; ++i) {
    cuda::Vector<float, 2>::pack(sums.x[first / 8 + i / 2] + i % 2 * 2)
        .store(strip.at(place.row + i % 2 * 8, i / 2 * 8 + place.column));
  }
}

template <class T, int kColumns>
__device__ __forceinline__ void fill(Strip<T>& strip, const cuda::RegisterTile<T, kColumns>& sums) {
  const cuda::FragmentPlace place = {cuda::fresh_lane()};
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    *reinterpret_cast<uint32_t*>(strip.at(place.row + i % 2 * 8, i / 2 * 8 + place.column)) =
        sums.x[i / 4][i % 4];
  }
}

// A warp copies at most `rows` and `columns` of its Strip to `at`.
template <class T>
__device__ __forceinline__ void drain(Strip<T>& strip, const Matrix& out, bool whole_pieces,
                                      cuda::BoxOrigin at, int rows, int columns) {
  constexpr int kColumns = Strip<T>::kColumns;
  const View<4>& view = out.tensor.view;
  T* corner = view.pointer<T>(at.batch, at.token, at.head, at.channel);
  const int width = whole_pieces ? cuda::kVectorSize<T> : 1;
  const int end = lesser(rows, 16) * kColumns;
#pragma unroll 1
  for (int i = cuda::fresh_lane() * width; i < end; i += cuda::kWarpSize * width) {
    const int row = i / kColumns;
    const int column = i % kColumns;
    if (column >= columns) continue;
    T* to = corner + view.offset(0, row, 0, column);
    if (whole_pieces) {
      cuda::Vector<T>::load(strip.at(row, column)).store_global(to);
    } else {
      *to = *strip.at(row, column);
    }
  }
}

}  // namespace dk::linear_attention::wide
