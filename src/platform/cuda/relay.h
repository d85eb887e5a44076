// Lets a kernel work on the tokens that the kernel before it has finished, while that one still
// runs.
//
// A kernel waits only for earlier kernels of its stream, whose blocks have all started by then. So
// nothing can deadlock, and kernels that run one after the other give the same result.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace dk::cuda {

// For each tile of each sequence, how much of the earlier kernel's work is still to be done.
struct Relay {
  static constexpr int kTokens = 32;   // Of a tile
  static constexpr int kSpacing = 32;  // Counters that share a cache line would share its queue.

  int32_t* counters = nullptr;
  int64_t tiles = 0;  // For each sequence

  DK_INLINE explicit operator bool() const { return counters != nullptr; }

  // `token` is counted from the sequence's first.
  [[nodiscard]] DK_INLINE int32_t* at(unsigned sequence, unsigned token) const {
    return counters + (sequence * tiles + token / kTokens) * kSpacing;
  }
};

}  // namespace dk::cuda
