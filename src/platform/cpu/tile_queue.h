// Tiles that a kernel needs next, to prefetch a few cache lines at a time from a hot loop. Unlike
// Upcoming it lists no lines, so the tiles may be of any size.
#pragma once

#include "platform/cpu/simd.h"
#include "platform/cpu/tile.h"

namespace dk::cpu::DK_ISA {

class TileQueue {
 public:
  DK_INLINE void clear() { count_ = next_ = row_ = byte_ = 0; }

  // An absent or empty tile, or one whose rows are not dense, adds nothing.
  DK_INLINE void add(const Tile& tile) {
    if (tile.dtype == 0 || tile.columns.stride != 1 || count_ == kCapacity) return;
    if (tile.rows.size <= 0 || tile.columns.size <= 0) return;
    const int64_t element = size_of(tile.dtype);
    entries_[count_++] = {tile.data, tile.rows.size, tile.rows.stride * element,
                          tile.columns.size * element};
  }

  DK_INLINE void fetch(int64_t lines) {
    if (next_ < count_) fetch_some(lines);
  }

 private:
  struct Entry {
    const void* data;
    int64_t rows;
    int64_t stride;  // In bytes, as is the width.
    int64_t width;
  };

  __attribute__((noinline)) void fetch_some(int64_t lines) {
    while (lines > 0 && next_ < count_) {
      const Entry& entry = entries_[next_];
      const void* row = address_at(entry.data, row_ * entry.stride);
      int64_t byte = byte_;
      for (; lines > 0 && byte < entry.width; --lines, byte += kCacheLine) prefetch(row, byte);
      byte_ = byte < entry.width ? byte : 0;
      if (byte_ == 0 && ++row_ == entry.rows) {
        row_ = 0;
        ++next_;
      }
    }
  }

  static constexpr int64_t kCapacity = 8;
  Entry entries_[kCapacity];
  int64_t count_ = 0;
  int64_t next_ = 0;
  int64_t row_ = 0;
  int64_t byte_ = 0;
};

}  // namespace dk::cpu::DK_ISA
