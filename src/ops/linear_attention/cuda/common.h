// What linear attention's CUDA kernels share, forward and backward.
#pragma once

#include <cstdint>

#include "core/error.h"
#include "ops/linear_attention/problem.h"

namespace dk::linear_attention {

// Whether a position among all rows' tokens belongs to a sequence that is not faulty.
DK_INLINE bool is_in_sequence(const Sequences& sequences, int64_t position) {
  if (!sequences.cu_seqlens) return true;
  if (sequences.count == 0) return false;
  const Sequence sequence = sequences[sequences.sequence_of_token(position)];
  return position >= sequence.begin && position < sequence.begin + sequence.length;
}

// For a launch that follows the one that wrote the final state: the next row must not run.
template <class Launch>
void without_fallback(const Launch& launch) {
  try {
    launch();
  } catch (const Error& error) {
    fail(error.status() == DK_ERROR_LAUNCH ? DK_ERROR_DEVICE : error.status(), error.what());
  }
}

}  // namespace dk::linear_attention
