// A matrix cut from a tensor of any floating dtype and strides.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace dk::cpu {

// An empty tensor, such as the history of a filter with one tap, has strides but no address.
DK_INLINE void* element_at(void* data, dk_dtype dtype, int64_t offset) {
  return data == nullptr ? nullptr : static_cast<char*>(data) + offset * size_of(dtype);
}

struct Axis {
  int64_t size = 1;
  int64_t stride = 0;  // In elements.
};

struct Tile {
  void* data = nullptr;
  dk_dtype dtype = 0;
  Axis rows;
  Axis columns;

  DK_INLINE Tile transposed() const { return {data, dtype, columns, rows}; }

  // Up to `height` rows from `row`, and up to `width` columns from `column`.
  DK_INLINE Tile part(int64_t row, int64_t height, int64_t column, int64_t width) const {
    const int64_t offset = row * rows.stride + column * columns.stride;
    return {element_at(data, dtype, offset),
            dtype,
            {lesser(height, rows.size - row), rows.stride},
            {lesser(width, columns.size - column), columns.stride}};
  }

  template <class T>
  DK_INLINE T* pointer(int64_t row, int64_t column) const {
    return static_cast<T*>(data) + row * rows.stride + column * columns.stride;
  }
};

// The tile of `view` whose first element is at `offset`.
template <int kRank>
DK_INLINE Tile tile_at(const View<kRank>& view, int64_t offset, Axis rows, Axis columns) {
  return {element_at(view.data, view.dtype, offset), view.dtype, rows, columns};
}

void fill_with_zeros(const Tile& tile);

#ifdef DK_ISA
namespace DK_ISA {

// Copies between a tile and rows of floats that are `stride` apart. Each such row must have room
// for whole vectors; a load sets that padding to zero. Nothing outside the tile is touched.
void load_tile(const Tile& from, float* to, int64_t stride);
void store_tile(const Tile& to, const float* from, int64_t stride);

}  // namespace DK_ISA
#endif

}  // namespace dk::cpu
