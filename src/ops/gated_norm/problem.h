// A validated call of the gated RMS norm. deltakern/gated_norm.h has the formula.
#pragma once

#include <cstdint>

#include "core/view.h"
#include "deltakern/gated_norm.h"

namespace dk::gated_norm {

// A row's place in tensors of shape [batch, token, head, channel].
struct RowIndex {
  int64_t batch, token, head;

  DK_INLINE int64_t offset(const View<4>& view, int64_t channel = 0) const {
    return view.offset(batch, token, head, channel);
  }
};

// Plain data, so it can be a CUDA kernel argument. Tensors of fewer axes gain leading ones.
struct Problem {
  dk_device device = {};
  int64_t rows = 0;    // batch * tokens * heads
  int64_t tokens = 1;  // At least 1 if there are rows, as is `heads`.
  int64_t heads = 1;
  int64_t channels = 0;  // D >= 1

  View<4> x, z, residual, y, sum;  // [batch, token, head, channel]
  View<1> weight, bias;            // [channel]
  double eps = 0;
  double weight_shift = 0;
  dk_norm_gate gate = DK_NORM_GATE_SILU;

  DK_INLINE RowIndex locate(int64_t row) const {
    return {row / heads / tokens, row / heads % tokens, row % heads};
  }

  // What the normalised row is multiplied by, and what is then added.
  template <class Real>
  DK_INLINE Real scale(int64_t channel) const {
    if (!weight) return 1;
    return weight.load<Real>(weight.offset(channel)) + static_cast<Real>(weight_shift);
  }
  template <class Real>
  DK_INLINE Real offset(int64_t channel) const {
    return bias ? bias.load<Real>(bias.offset(channel)) : 0;
  }

  // x + residual
  template <class Real>
  DK_INLINE Real input(RowIndex row, int64_t channel) const {
    const Real value = x.load<Real>(row.offset(x, channel));
    return residual ? value + residual.load<Real>(row.offset(residual, channel)) : value;
  }
};

// The only validation of this op. Throws Error.
Problem validate(const dk_gated_norm_args& args);

}  // namespace dk::gated_norm
