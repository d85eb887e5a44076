// grad_weight and grad_bias, without atomics: each part of a grid leaves its own sums in the
// workspace, as [part, 2, D] floats, and a second kernel adds them in a fixed order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"
#include "ops/gated_norm_backward/problem.h"

namespace dk::gated_norm::backward {

inline size_t partial_sums_bytes(const Problem& p, int64_t parts) {
  return p.sums_rows() ? parts * 2 * p.forward.channels * sizeof(float) : 0;
}

// Reads only the sums of gradients that are present.
void add_partial_sums(const Problem& p, const Context& context, int64_t parts);

}  // namespace dk::gated_norm::backward
