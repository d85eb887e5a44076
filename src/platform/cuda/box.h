// What TMA copies: a box of consecutive tokens and 128 bytes of one head, into a SharedTile.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace dk::cuda {

// A [batch, token, head, channel] tensor. What lies outside it reads as zero.
struct BoxedTensor {
  View<4> view;
  int64_t size[4];
  int box_tokens;

  [[nodiscard]] bool is_addressable() const {
    bool fits = view.has_aligned_rows(3, 16);
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t stride = view.stride[axis];
      fits = fits && size[axis] <= INT32_MAX && (stride > 0 || size[axis] == 1) &&
             stride < int64_t{1} << 38U;
    }
    return fits;
  }
};

struct BoxOrigin {
  int batch, token, head, channel;
};

}  // namespace dk::cuda
