// Reads q or k for the general kernels of both passes.
#pragma once

#include <cmath>

#include "ops/delta_rule/gates.h"

namespace dk::delta_rule {

// The row of the token and value head `at`, normalised if the call says so. Returns the factor
// that did that.
inline double load_key_row(const Problem& p, const View<4>& view, const TokenGates<double>& at,
                           double* row) {
  const int64_t head = p.key_head(at.head);
  double squares = 0;
  for (int64_t i = 0; i < p.key_dim; ++i) {
    row[i] = view.load<double>(view.offset(at.batch, at.token, head, i));
    squares += row[i] * row[i];
  }
  if (!p.normalize_qk) return 1;
  const double factor = 1 / std::sqrt(squares + p.qk_eps);
  for (int64_t i = 0; i < p.key_dim; ++i) row[i] *= factor;
  return factor;
}

}  // namespace dk::delta_rule
