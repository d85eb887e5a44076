// The causal convolution in float64, one token at a time. Every other kernel is tested against it.
#include "ops/causal_conv/reference.h"

#include <cmath>
#include <cstdint>

#include "ops/causal_conv/kernels.h"
#include "platform/cpu/sequences.h"

namespace dk::causal_conv {
namespace {

double activate(dk_activation activation, double x) {
  if (activation == DK_ACTIVATION_SILU) return x / (1 + std::exp(-x));
  return activation == DK_ACTIVATION_RELU && x < 0 ? 0 : x;
}

// y[t] = activation(bias + sum_j weight[j] * x[t - W + 1 + j]) + residual[t]
void write_output(const Problem& p, const ExactChannel& channel) {
  for (int64_t t = 0; t < channel.sequence().length; ++t) {
    double y = 0;
    if (channel.has_output(t)) {
      y = activate(p.activation, channel.sum(t));
      if (p.residual) y += p.residual.load<double>(channel.offset(p.residual, t));
    }
    p.y.store(channel.offset(p.y, t), y);
  }
}

// Oldest first: in place, no column is then overwritten before it has been read.
void write_state(const Problem& p, const ExactChannel& channel, int64_t d) {
  const int64_t columns = p.final_columns;
  const int64_t length = channel.sequence().length;
  for (int64_t t = length - columns; t < length; ++t) {
    const int64_t column =
        p.ring_positions ? channel.ring_column(t, columns) : t - length + columns;
    const double value = channel.id(t) == channel.id(length - 1) ? channel.input(t) : 0;
    p.final_state.store(p.final_state.offset(channel.sequence().write_slot, d, column), value);
  }
}

void run(const Problem& p, const Context& /*context*/) {
  cpu::zero_gaps(p.sequences, p.y, p.channels);
  for (int64_t n = 0; n < p.sequences.count; ++n) {
    const bool stores = p.sequences[n].write_slot != kNoSlot;
    for (int64_t d = 0; d < p.channels; ++d) {
      const ExactChannel channel(p, n, d);
      if (p.y) write_output(p, channel);
      if (stores) write_state(p, channel, d);
    }
  }
}

}  // namespace

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run};

}  // namespace dk::causal_conv
