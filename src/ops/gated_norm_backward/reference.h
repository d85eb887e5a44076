// The pieces of the float64 reference that the CPU kernels share.
#pragma once

#include <cstdint>

#include "ops/gated_norm_backward/problem.h"

namespace dk::gated_norm::backward::reference {

// Adds these rows' shares of grad_weight and grad_bias to `sums`, [2, D], unless it is null.
void run_rows(const Problem& p, int64_t begin, int64_t end, double* sums);

void store_sums(const Problem& p, const double* sums);

}  // namespace dk::gated_norm::backward::reference
