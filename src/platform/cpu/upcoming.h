// The cache lines that a kernel needs next. A head's rows lie pages apart, where no hardware
// prefetcher follows them. Most are fetched a few at a time from a hot loop: a burst would stall.
#pragma once

#include "platform/cpu/simd.h"
#include "platform/cpu/tile.h"

namespace dk::cpu::DK_ISA {

class Upcoming {
 public:
  DK_INLINE void clear() { left_ = 0; }

  // Each row's first line is fetched at once: a prefetch waits for its page's address, and these
  // waits then overlap. Of a row that is not dense, that is all. An absent tensor adds nothing.
  void add(const Tile& tile) {
    if (tile.dtype == 0) return;
    const int64_t element = size_of(tile.dtype);
    const int64_t last = tile.columns.stride == 1 ? (tile.columns.size - 1) * element : 0;
    int64_t size = left_;
    for (int64_t i = 0; i < tile.rows.size; ++i) {
      const void* row = address_at(tile.data, i * tile.rows.stride * element);
      const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(row) % kCacheLine);
      prefetch(row, 0);
      for (int64_t at = kCacheLine - skew; at <= last && size < kCapacity; at += kCacheLine) {
        lines_[size++] = address_at(row, at);
      }
    }
    left_ = size;
  }

  DK_INLINE void spread_over(int64_t steps) { per_step_ = ceil_div(left_, steps); }

  DK_INLINE void step() {
    const int64_t rest = greater(left_ - per_step_, int64_t{0});
    for (int64_t i = left_; i > rest; --i) prefetch(lines_[i - 1], 0);
    left_ = rest;
  }

 private:
  static constexpr int64_t kCapacity = 1024;
  const void* lines_[kCapacity];
  int64_t left_ = 0;
  int64_t per_step_ = 0;
};

}  // namespace dk::cpu::DK_ISA
