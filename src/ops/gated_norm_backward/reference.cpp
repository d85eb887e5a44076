// The norm's gradients in float64. With r = 1 / rms and n = r * sum, a row has
//
//     grad_n   = grad_y * gate(z) * (weight + weight_shift)
//     grad_x   = r * (grad_n - n * mean(grad_n * n)) + grad_sum
//     grad_z   = grad_y * (n * (weight + weight_shift) + bias) * gate'(z)
#include "ops/gated_norm_backward/reference.h"

#include <vector>

#include "ops/gated_norm/reference.h"
#include "ops/gated_norm_backward/kernels.h"

namespace dk::gated_norm::backward {
namespace reference {
namespace {

using gated_norm::reference::activate;
using gated_norm::reference::inverse_rms;
using gated_norm::reference::sigmoid;

double slope(dk_norm_gate gate, double z) {
  return sigmoid(z) * (gate == DK_NORM_GATE_SILU ? 1 + z * sigmoid(-z) : sigmoid(-z));
}

void run_row(const Problem& p, RowIndex row, double* sums) {
  const gated_norm::Problem& f = p.forward;
  const auto load = [&](const View<4>& view, int64_t d) {
    return view ? view.load<double>(row.offset(view, d)) : 0;
  };
  const double inverse = inverse_rms(f, row);
  double mean = 0;
  for (int64_t d = 0; d < f.channels; ++d) {
    const double grad_n = load(p.grad_y, d) * activate(f.gate, load(f.z, d)) * f.scale<double>(d);
    mean += grad_n * f.input<double>(row, d) * inverse / static_cast<double>(f.channels);
  }
  for (int64_t d = 0; d < f.channels; ++d) {
    const double n = f.input<double>(row, d) * inverse;
    const double z = load(f.z, d);
    const double grad_y = load(p.grad_y, d);
    const double grad_affine = grad_y * activate(f.gate, z);
    const auto scale = f.scale<double>(d);
    const double grad_x = inverse * (grad_affine * scale - n * mean) + load(p.grad_sum, d);
    p.grad_x.store(row.offset(p.grad_x, d), grad_x);
    if (p.grad_residual) p.grad_residual.store(row.offset(p.grad_residual, d), grad_x);
    p.grad_z.store(row.offset(p.grad_z, d),
                   grad_y * (n * scale + f.offset<double>(d)) * slope(f.gate, z));
    if (sums == nullptr) continue;
    sums[d] += grad_affine * n;
    sums[f.channels + d] += grad_affine;
  }
}

void run(const Problem& p, const Context& /*context*/) {
  std::vector<double> sums(2 * p.forward.channels);
  run_rows(p, 0, p.forward.rows, sums.data());
  store_sums(p, sums.data());
}

}  // namespace

void run_rows(const Problem& p, int64_t begin, int64_t end, double* sums) {
  for (int64_t row = begin; row < end; ++row) run_row(p, p.forward.locate(row), sums);
}

void store_sums(const Problem& p, const double* sums) {
  const int64_t channels = p.forward.channels;
  for (int64_t d = 0; d < channels; ++d) {
    if (p.grad_weight) p.grad_weight.store(p.grad_weight.offset(d), sums[d]);
    if (p.grad_bias) p.grad_bias.store(p.grad_bias.offset(d), sums[channels + d]);
  }
}

}  // namespace reference

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = reference::run};

}  // namespace dk::gated_norm::backward
