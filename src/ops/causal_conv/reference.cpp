// The causal convolution in float64, one token at a time. Every other kernel is tested against it.
#include <cmath>
#include <cstdint>

#include "ops/causal_conv/kernels.h"

namespace dk::causal_conv {
namespace {

int64_t modulo(int64_t a, int64_t b) { return (a % b + b) % b; }

double activate(dk_activation activation, double x) {
  if (activation == DK_ACTIVATION_SILU) return x / (1 + std::exp(-x));
  return activation == DK_ACTIVATION_RELU && x < 0 ? 0 : x;
}

// One channel of one sequence. Time 0 is its first token, and the initial state lies before that.
class Channel {
 public:
  Channel(const Problem& p, int64_t n, int64_t channel)
      : p_(p), sequence_(p.sequences[n]), channel_(channel) {
    if (p.ring_positions) position_ = p.ring_positions.load_integer(p.ring_positions.offset(n));
  }

  // y[t] = activation(bias + sum_j weight[j] * x[t - W + 1 + j]) + residual[t]
  void write_output() const {
    for (int64_t t = 0; t < sequence_.length; ++t) {
      p_.y.store(offset(p_.y, t), sequence_.padding || id(t) < 0 ? 0 : output(t));
    }
  }

  // Oldest first: in place, no column is then overwritten before it has been read.
  void write_state() const {
    const int64_t columns = p_.final_columns;
    const int64_t length = sequence_.length;
    for (int64_t t = length - columns; t < length; ++t) {
      const int64_t column = p_.ring_positions ? ring_column(t, columns) : t - length + columns;
      const double value = id(t) == id(length - 1) ? input(t) : 0;
      p_.final_state.store(p_.final_state.offset(sequence_.write_slot, channel_, column), value);
    }
  }

 private:
  [[nodiscard]] double output(int64_t t) const {
    double sum = p_.bias ? p_.bias.load<double>(p_.bias.offset(channel_)) : 0;
    for (int64_t j = 0; j < p_.width; ++j) {
      const int64_t source = t - p_.width + 1 + j;
      if (id(source) != id(t)) continue;
      sum += p_.weight.load<double>(p_.weight.offset(channel_, j)) * input(source);
    }
    const double y = activate(p_.activation, sum);
    return p_.residual ? y + p_.residual.load<double>(offset(p_.residual, t)) : y;
  }

  // (zeros, the initial state, x) at time t.
  [[nodiscard]] double input(int64_t t) const {
    if (t >= 0) return p_.x.load<double>(offset(p_.x, t));
    const int64_t columns = p_.initial_columns;
    if (sequence_.read_slot == kNoSlot || t < -columns) return 0;
    const int64_t column = p_.ring_positions ? ring_column(t, columns) : columns + t;
    const View<3>& state = p_.initial_state;
    return state.load<double>(state.offset(sequence_.read_slot, channel_, column));
  }

  [[nodiscard]] int64_t id(int64_t t) const {
    if (!p_.seq_idx || sequence_.length == 0) return 0;
    const int64_t token = sequence_.begin + greater(t, int64_t{0});
    return p_.seq_idx.load_integer(p_.seq_idx.offset(sequence_.batch, token));
  }

  [[nodiscard]] int64_t ring_column(int64_t t, int64_t columns) const {
    return modulo(position_ % columns + t, columns);
  }

  [[nodiscard]] int64_t offset(const View<3>& view, int64_t t) const {
    return view.offset(sequence_.batch, sequence_.begin + t, channel_);
  }

  const Problem& p_;
  Sequence sequence_;
  int64_t channel_;
  int64_t position_ = 0;
};

void zero_output(const Problem& p, TokenRange tokens) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    for (int64_t d = 0; d < p.channels; ++d) p.y.store(p.y.offset(0, token, d), 0.0);
  }
}

void run(const Problem& p, const Context& /*context*/) {
  if (p.y) {
    zero_output(p, p.sequences.leading_gap());
    zero_output(p, p.sequences.trailing_gap());
  }
  for (int64_t n = 0; n < p.sequences.count; ++n) {
    const bool stores = p.sequences[n].write_slot != kNoSlot;
    for (int64_t d = 0; d < p.channels; ++d) {
      const Channel channel(p, n, d);
      if (p.y) channel.write_output();
      if (stores) channel.write_state();
    }
  }
}

}  // namespace

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run};

}  // namespace dk::causal_conv
