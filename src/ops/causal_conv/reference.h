// What the float64 references of the convolution and of its backward pass share.
#pragma once

#include <cstdint>

#include "ops/causal_conv/problem.h"

namespace dk::causal_conv {

// One channel of one sequence. Time 0 is its first token, and the initial state lies before that.
class ExactChannel {
 public:
  ExactChannel(const Problem& p, int64_t n, int64_t channel)
      : p_(p), sequence_(p.sequences[n]), channel_(channel) {
    if (p.ring_positions) position_ = p.ring_positions.load_integer(p.ring_positions.offset(n));
  }

  [[nodiscard]] const Sequence& sequence() const { return sequence_; }

  // If not, y[t] is zero whatever the inputs are.
  [[nodiscard]] bool has_output(int64_t t) const { return !sequence_.padding && id(t) >= 0; }

  [[nodiscard]] double weight(int64_t j) const {
    return p_.weight.load<double>(p_.weight.offset(channel_, j));
  }

  // bias + sum_j weight[j] * x[t - W + 1 + j]
  [[nodiscard]] double sum(int64_t t) const {
    double total = p_.bias ? p_.bias.load<double>(p_.bias.offset(channel_)) : 0;
    for (int64_t j = 0; j < p_.width; ++j) {
      const int64_t source = t - p_.width + 1 + j;
      if (id(source) == id(t)) total += weight(j) * input(source);
    }
    return total;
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
    return ((position_ % columns + t) % columns + columns) % columns;
  }

  [[nodiscard]] int64_t offset(const View<3>& view, int64_t t) const {
    return view.offset(sequence_.batch, sequence_.begin + t, channel_);
  }

 private:
  const Problem& p_;
  Sequence sequence_;
  int64_t channel_;
  int64_t position_ = 0;
};

}  // namespace dk::causal_conv
