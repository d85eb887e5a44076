// WGSL has no int64, so a shader that needs every bit of an index takes it as int32 words.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace dk::webgpu {

template <int kRank>
int64_t words_in(const View<kRank>& view) {
  return view.dtype == DK_INT64 ? 2 : 1;
}

// With a last axis for the low and the high word. An int32 has its one word in both places.
template <int kRank>
View<kRank + 1> as_words(const View<kRank>& view) {
  if (!view) return {};
  View<kRank + 1> words = {view.data, DK_INT32};
  for (int i = 0; i < kRank; ++i) words.stride[i] = view.stride[i] * words_in(view);
  words.stride[kRank] = words_in(view) - 1;
  return words;
}

}  // namespace dk::webgpu
