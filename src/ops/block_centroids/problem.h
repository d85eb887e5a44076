// Validated calls of the block centroids and their gradient. deltakern/block_index.h defines them.
#pragma once

#include <cstdint>

#include "core/positions.h"
#include "deltakern/block_index.h"

namespace dk::block_centroids {

// Plain data, so it can be a CUDA kernel argument.
struct Problem {
  dk_device device = {};
  int64_t batch = 0;
  int64_t tokens = 0;
  int64_t channels = 0;  // D >= 1
  int64_t blocks = 0;    // N, the room in `centroids`
  Positions positions;
  bool pad_zeros = false;

  View<3> keys;                        // [batch, token, channel]
  View<3> centroids;                   // [batch, block, channel]
  View<3> initial_state, final_state;  // [batch, sum or maximum, channel]

  // Whether `centroids` has room for a row that starts at this position.
  DK_INLINE bool fits(int64_t first) const {
    return tokens == 0 || (first + tokens - 1) / positions.block_size < blocks;
  }
};

// The only validation of this op. Throws Error.
Problem validate(const dk_block_centroids_args& args);

namespace backward {

struct Problem {
  dk_device device = {};
  block_centroids::Problem forward;  // From position 0, with only its keys.
  View<3> grad_centroids, grad_keys;
};

Problem validate(const dk_block_centroids_backward_args& args);

}  // namespace backward
}  // namespace dk::block_centroids
