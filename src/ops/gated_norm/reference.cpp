// The gated RMS norm in float64, one row at a time. Every other kernel is tested against it.
#include "ops/gated_norm/reference.h"

#include <cmath>

#include "ops/gated_norm/kernels.h"

namespace dk::gated_norm {
namespace reference {

double sigmoid(double z) { return 1 / (1 + std::exp(-z)); }

double activate(dk_norm_gate gate, double z) {
  return gate == DK_NORM_GATE_SILU ? z * sigmoid(z) : sigmoid(z);
}

double inverse_rms(const Problem& p, RowIndex row) {
  double squares = 0;
  for (int64_t d = 0; d < p.channels; ++d) {
    const auto sum = p.input<double>(row, d);
    squares += sum * sum;
  }
  return 1 / std::sqrt(squares / static_cast<double>(p.channels) + p.eps);
}

void run_rows(const Problem& p, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end; ++index) {
    const RowIndex row = p.locate(index);
    const double inverse = inverse_rms(p, row);
    for (int64_t d = 0; d < p.channels; ++d) {
      const auto sum = p.input<double>(row, d);
      const double affine = sum * inverse * p.scale<double>(d) + p.offset<double>(d);
      const double gate = activate(p.gate, p.z.load<double>(row.offset(p.z, d)));
      p.y.store(row.offset(p.y, d), affine * gate);
      if (p.sum) p.sum.store(row.offset(p.sum, d), sum);
    }
  }
}

}  // namespace reference

constinit const Kernel<Problem> kReference = {
    .name = "reference",
    .backend = Backend::kReference,
    .general = true,
    .run = [](const Problem& p, const Context& /*context*/) { reference::run_rows(p, 0, p.rows); }};

}  // namespace dk::gated_norm
