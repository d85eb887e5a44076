// A validated call of the gated RMS norm's backward pass.
#pragma once

#include "ops/gated_norm/problem.h"

namespace dk::gated_norm::backward {

// Plain data, so it can be a CUDA kernel argument. Each gradient is indexed like its tensor.
struct Problem {
  dk_device device = {};
  gated_norm::Problem forward;  // Without y and sum.

  View<4> grad_y, grad_x, grad_z;  // Always present.
  View<4> grad_sum, grad_residual;
  View<1> grad_weight, grad_bias;

  // Whether some gradient is a sum over the rows.
  DK_INLINE bool sums_rows() const { return grad_weight || grad_bias; }
};

// The only validation of this op. Throws Error.
Problem validate(const dk_gated_norm_backward_args& args);

}  // namespace dk::gated_norm::backward
