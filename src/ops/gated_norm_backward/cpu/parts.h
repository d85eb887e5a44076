// Cuts the rows into parts, each with its own sums for grad_weight and grad_bias. The cuts do not
// depend on the thread count, and the sums are added in order, so the bits never vary.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"
#include "ops/gated_norm_backward/problem.h"

namespace dk::gated_norm::backward {

struct Part {
  int64_t begin;
  int64_t end;
  double* sums;  // [2, D] zeros in the workspace, or null if no gradient needs them.
};

int64_t part_count(const Problem& p);
size_t sums_bytes(const Problem& p, const Context& context);

// The sums lie at the start of `workspace`.
Part start_part(const Problem& p, int64_t index, void* workspace);
void finish_parts(const Problem& p, void* workspace);

}  // namespace dk::gated_norm::backward
