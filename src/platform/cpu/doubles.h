// The copies of tile.h for the general kernels, whose rows hold doubles and have no padding.
#pragma once

#include "platform/cpu/tile.h"

namespace dk::cpu {

// Calls `visit(view, offset, entry)` for each element of the tile and its place among `rows`.
template <class Entry, class Visit>
void for_each_element(const Tile& tile, Entry* rows, int64_t stride, Visit visit) {
  const View<2> view{tile.data, tile.dtype, {tile.rows.stride, tile.columns.stride}};
  for (int64_t row = 0; row < tile.rows.size; ++row) {
    for (int64_t column = 0; column < tile.columns.size; ++column) {
      visit(view, view.offset(row, column), rows[row * stride + column]);
    }
  }
}

inline void load_doubles(const Tile& from, double* to, int64_t stride) {
  for_each_element(from, to, stride,
                   [](const View<2>& view, int64_t at, double& x) { x = view.load<double>(at); });
}

inline void store_doubles(const Tile& to, const double* from, int64_t stride) {
  for_each_element(to, from, stride,
                   [](const View<2>& view, int64_t at, double x) { view.store(at, x); });
}

}  // namespace dk::cpu
