// Scalar derivatives of the gates' activations and of the normalisation, for host and device.
#pragma once

#include <cmath>

#include "ops/delta_rule/gates.h"

namespace dk::delta_rule::backward {

// Not s (1 - s), which is 0 long before the slope is.
template <class Real>
DK_INLINE Real sigmoid_slope(Real x) {
  const Real tail = std::exp(-std::abs(x));
  return tail / ((1 + tail) * (1 + tail));
}

// What one element of g contributes.
template <class Real>
struct DecayGradient {
  Real raw = 0;  // To g, and to dt_bias.
  Real a_log = 0;
};

// Takes the gradient of activate_decay(p, raw, a_log) back to its arguments. Where the decay
// underflows to 0, so does the true gradient: zeros come back, whatever rounding left in
// `gradient`.
template <class Real>
DK_INLINE DecayGradient<Real> decay_gradient(const delta_rule::Problem& p, Real raw, Real a_log,
                                             Real gradient) {
  constexpr Real kUnderflow = sizeof(Real) == sizeof(float) ? -104 : -746;
  const Real log_decay = activate_decay(p, raw, a_log);
  if (log_decay < kUnderflow || gradient == 0) return {};
  if (p.decay_form == DK_DECAY_LOG) return {gradient, 0};
  if (p.decay_form == DK_DECAY_SOFTPLUS) {
    // Far below 0, softplus is exp, which is its own slope.
    const Real slope = raw < -40 ? log_decay : -std::exp(a_log) * sigmoid(raw);
    return {gradient * slope, gradient * log_decay};
  }
  // exp(a_log) can overflow, and infinity times 0 is NaN.
  const Real rate = std::exp(a_log);
  const Real argument = raw == 0 ? raw : rate * raw;
  const Real inner = gradient * static_cast<Real>(p.lower_bound) * sigmoid_slope(argument);
  if (inner == 0) return {};
  return {inner * rate, inner * argument};
}

// The derivative of activate_gate(p, raw, may_double).
template <class Real>
DK_INLINE Real gate_slope(const delta_rule::Problem& p, Real raw, bool may_double) {
  if (p.gate_form == DK_GATE_ACTIVATED) return 1;
  return (may_double && p.gate_form == DK_GATE_TWICE_SIGMOID ? 2 : 1) * sigmoid_slope(raw);
}

// One element of x's gradient, for y = x * inverse_norm with inverse_norm = 1 / sqrt(sum x^2 +
// eps). `along` is the sum of y * gradient over the channels.
template <class Real>
DK_INLINE Real unnormalized_gradient(Real y, Real gradient, Real along, Real inverse_norm) {
  return inverse_norm * (gradient - y * along);
}

// Takes the gradients of one token's activated gates back to what the caller passed. A gate given
// per head has the one channel 0, and takes the sum of its channels' gradients.
template <class Real>
struct TokenGateGradients {
  const delta_rule::Problem& p;
  int64_t batch;
  int64_t token;
  int64_t head;

  // Each needs its gate to be present.
  DK_INLINE DecayGradient<Real> decay(int64_t channel, Real gradient) const {
    const Real bias = p.dt_bias ? p.dt_bias.load<Real>(p.dt_bias.offset(head, channel)) : 0;
    const Real a_log = p.a_log ? p.a_log.load<Real>(p.a_log.offset(head)) : 0;
    return decay_gradient(p, read(p.g, channel) + bias, a_log, gradient);
  }
  DK_INLINE Real beta(int64_t channel, Real gradient) const {
    return gradient * gate_slope(p, read(p.beta, channel), true);
  }
  DK_INLINE Real erase(int64_t channel, Real gradient) const {
    return gradient * gate_slope(p, read(p.erase, channel), true);
  }
  DK_INLINE Real write(int64_t channel, Real gradient) const {
    return gradient * gate_slope(p, read(p.write, channel), false);
  }

 private:
  DK_INLINE Real read(const View<4>& view, int64_t channel) const {
    return view.load<Real>(view.offset(batch, token, head, channel));
  }
};

}  // namespace dk::delta_rule::backward
