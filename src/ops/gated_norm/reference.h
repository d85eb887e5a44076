// The pieces of the float64 reference that the backward pass and the general CPU kernel share.
#pragma once

#include <cstdint>

#include "ops/gated_norm/problem.h"

namespace dk::gated_norm::reference {

double sigmoid(double z);
double activate(dk_norm_gate gate, double z);

// 1 / sqrt(mean(sum^2) + eps)
double inverse_rms(const Problem& p, RowIndex row);

void run_rows(const Problem& p, int64_t begin, int64_t end);

}  // namespace dk::gated_norm::reference
