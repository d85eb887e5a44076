#include "platform/cpu/tile.h"

#include <cstring>

namespace dk::cpu {

void fill_with_zeros(const Tile& tile) {
  const Tile t = tile.rows.stride == 1 ? tile.transposed() : tile;
  const int64_t element = size_of(t.dtype);
  const int64_t run = t.columns.stride == 1 ? t.columns.size : 1;
  for (int64_t row = 0; row < t.rows.size; ++row) {
    for (int64_t column = 0; column < t.columns.size; column += run) {
      const int64_t offset = row * t.rows.stride + column * t.columns.stride;
      std::memset(static_cast<char*>(t.data) + offset * element, 0, run * element);
    }
  }
}

}  // namespace dk::cpu
