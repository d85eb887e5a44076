// Gives a launch what positions.wgsl needs.
#pragma once

#include <cstdint>

#include "core/positions.h"
#include "platform/webgpu/launch.h"

namespace dk::webgpu {

// An integer tensor as int32 words, on a new last axis of words_in(view). WGSL has no int64.
template <int kRank>
int64_t words_in(const View<kRank>& view) {
  return view.dtype == DK_INT64 ? 2 : 1;
}

template <int kRank>
View<kRank + 1> as_words(const View<kRank>& view) {
  if (!view) return {};
  View<kRank + 1> words = {view.data, DK_INT32};
  for (int i = 0; i < kRank; ++i) words.stride[i] = view.stride[i] * words_in(view);
  words.stride[kRank] = 1;
  return words;
}

inline void add_positions(Launch& launch, const Positions& positions, int64_t batch) {
  launch.param("offset_low", positions.offset & INT32_MAX)
      .param("offset_high", positions.offset >> 31)
      .param("size_low", positions.block_size & INT32_MAX)
      .param("size_high", positions.block_size >> 31)
      .param("offset_words", words_in(positions.offsets))
      .input("offsets", as_words(positions.offsets), {batch, words_in(positions.offsets)});
}

}  // namespace dk::webgpu
