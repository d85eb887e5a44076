// Scalar activation of the delta rule's gates, for the host and the device.
#pragma once

#include <cmath>

#include "ops/delta_rule/problem.h"

namespace dk::delta_rule {

template <class Real>
DK_INLINE Real sigmoid(Real x) {
  return 1 / (1 + std::exp(-x));
}

// The log decay that the value `raw` of g stands for; `raw` includes dt_bias.
template <class Real>
DK_INLINE Real activate_decay(const Problem& p, Real raw, Real a_log) {
  if (p.decay_form == DK_DECAY_LOG) return raw;
  if (p.decay_form == DK_DECAY_BOUNDED) {
    // exp(a_log) can overflow, and infinity times 0 is NaN.
    const Real argument = raw == 0 ? raw : std::exp(a_log) * raw;
    return static_cast<Real>(p.lower_bound) * sigmoid(argument);
  }
  // Far below 0, softplus is exp. Adding exponents avoids infinity times 0.
  if (raw < -40) return -std::exp(a_log + raw);
  return -std::exp(a_log) * (raw > 40 ? raw : std::log1p(std::exp(raw)));
}

// `may_double` holds for beta and erase, not for write.
template <class Real>
DK_INLINE Real activate_gate(const Problem& p, Real raw, bool may_double) {
  if (p.gate_form == DK_GATE_ACTIVATED) return raw;
  return (may_double && p.gate_form == DK_GATE_TWICE_SIGMOID ? 2 : 1) * sigmoid(raw);
}

// The activated gates of one token and value head, with absent gates at their neutral value.
template <class Real>
struct TokenGates {
  const Problem& p;
  int64_t batch;
  int64_t token;
  int64_t head;

  DK_INLINE Real log_decay(int64_t channel = 0) const {
    if (!p.g) return 0;
    const Real bias = p.dt_bias ? p.dt_bias.load<Real>(p.dt_bias.offset(head, channel)) : 0;
    const Real a_log = p.a_log ? p.a_log.load<Real>(p.a_log.offset(head)) : 0;
    return activate_decay(p, read(p.g, channel) + bias, a_log);
  }
  DK_INLINE Real log_value_decay(int64_t channel) const {
    return p.value_decay ? read(p.value_decay, channel) : 0;
  }
  DK_INLINE Real beta(int64_t channel = 0) const { return gate(p.beta, channel, true); }
  DK_INLINE Real erase(int64_t channel = 0) const { return gate(p.erase, channel, true); }
  DK_INLINE Real write(int64_t channel = 0) const { return gate(p.write, channel, false); }

 private:
  DK_INLINE Real read(const View<4>& view, int64_t channel) const {
    return view.load<Real>(view.offset(batch, token, head, channel));
  }
  DK_INLINE Real gate(const View<4>& view, int64_t channel, bool may_double) const {
    return view ? activate_gate(p, read(view, channel), may_double) : 1;
  }
};

}  // namespace dk::delta_rule
