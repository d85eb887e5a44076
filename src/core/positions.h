// Where a call's tokens lie in their sequences, for the ops that cut sequences into blocks.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace dk {

class Arguments;

struct Positions {
  // Sums of a few of these do not overflow.
  static constexpr int64_t kLargest = int64_t{1} << 56;

  int64_t block_size = 1;
  int64_t offset = 0;
  View<1> offsets;  // [batch]

  // The position of a row's first token, or -1 for padding.
  DK_INLINE int64_t first(int64_t row) const {
    if (!offsets) return offset;
    const int64_t own = offsets.load_integer(offsets.offset(row));
    return own < 0 ? -1 : offset + lesser(own, int64_t{kLargest});
  }
};

// Checks the arguments, and the values of `offsets` if they are on the host. Throws Error.
Positions read_positions(Arguments& arguments, int64_t batch, int64_t block_size, int64_t offset,
                         const dk_tensor* offsets);

}  // namespace dk
