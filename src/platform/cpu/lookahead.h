// Prefetching for kernels that stream one recurrent state after another.
#pragma once

#include "platform/cpu/simd.h"
#include "platform/cpu/tile.h"

namespace dk::cpu::DK_ISA {

// Prefetches the next state. A step's two passes drive it at half their own pace, so memory stays
// busy while the second one works from the cache. It follows several streams at once, as each of
// them enlists a hardware prefetcher: a single stream cannot keep enough lines in flight.
class Lookahead {
 public:
  // `state` has dense rows.
  DK_INLINE explicit Lookahead(const cpu::Tile& state)
      : row_(state.data),
        row_bytes_(state.columns.size * size_of(state.dtype)),
        row_stride_(state.rows.stride * size_of(state.dtype)),
        stream_stride_(state.rows.size / kStreams * row_stride_) {}

  template <int64_t kBytesDone>
  DK_INLINE void advance() {
    constexpr int64_t kBytesPerRound = 2 * kStreams * kCacheLine;
    static_assert(kBytesDone <= kBytesPerRound);
    done_ += kBytesDone;
    if (done_ < kBytesPerRound) return;
    done_ -= kBytesPerRound;
    DK_UNROLL for (int i = 0; i < kStreams; ++i) prefetch(row_, offset_ + i * stream_stride_);
    move_on(kCacheLine);
  }

  // The state's next kBytes, in one stream.
  template <int64_t kBytes>
  DK_INLINE void advance_in_order() {
    DK_UNROLL for (int64_t i = 0; i < kBytes; i += kCacheLine) prefetch(row_, offset_ + i);
    move_on(kBytes);
  }

 private:
  DK_INLINE void move_on(int64_t bytes) {
    offset_ += bytes;
    if (offset_ < row_bytes_) return;
    offset_ = 0;
    row_ = address_at(row_, row_stride_);
  }

  static constexpr int kStreams = 4;
  const void* row_;
  int64_t row_bytes_;
  int64_t row_stride_;
  int64_t stream_stride_;
  int64_t offset_ = 0;
  int64_t done_ = 0;
};

}  // namespace dk::cpu::DK_ISA
