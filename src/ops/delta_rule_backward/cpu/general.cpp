// The gradients in float64, with chunks of one token.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/delta_rule/cpu/key_row.h"
#include "ops/delta_rule_backward/cpu/rows.h"
#include "ops/delta_rule_backward/cpu/schedule.h"
#include "ops/delta_rule_backward/derivatives.h"
#include "platform/cpu/doubles.h"

namespace dk::delta_rule::backward {
namespace {

// A step's memory and its token's gates. i indexes key channels, and j value channels.
struct Token {
  const Step<double>& step;
  const delta_rule::Problem& f = step.p.forward;
  const Slice& slice = step.tokens.slice;
  TokenGates<double> gates{f, slice.sequence.batch, slice.sequence.begin + step.tokens.first,
                           slice.head};
  int64_t keys = f.key_dim;
  int64_t values = f.value_dim;

  double* k = step.record;
  double* q = k + keys;
  double* decay = q + keys;
  double* erase = decay + keys;
  double* value_decay = erase + keys;
  double* beta = value_decay + values;
  double* error = beta + values;
  double* inverse_norms = error + values;  // Of k, then of q.

  double* grad_k = step.work;
  double* grad_q = grad_k + keys;
  double* grad_decay = grad_q + keys;
  double* grad_probe = grad_decay + keys;
  double* grad_beta = grad_probe + keys;
  double* grad_write = grad_beta + values;

  static int64_t record_size(const delta_rule::Problem& f) {
    return 4 * f.key_dim + 3 * f.value_dim + 2;
  }
  static int64_t work_size(const delta_rule::Problem& f) { return 4 * f.key_dim + 2 * f.value_dim; }

  double read(const View<4>& view, int64_t channel) const {
    return view.load<double>(view.offset(gates.batch, gates.token, gates.head, channel));
  }
  void write(const View<4>& view, int64_t channel, double x) const {
    if (view) view.store(view.offset(gates.batch, gates.token, gates.head, channel), x);
  }
};

void advance(const Step<double>& step, double* next) {
  const Token t{step};
  const delta_rule::Problem& f = t.f;
  t.inverse_norms[0] = load_key_row(f, f.k, t.gates, t.k);
  t.inverse_norms[1] = load_key_row(f, f.q, t.gates, t.q);
  for (int64_t i = 0; i < t.keys; ++i) {
    t.decay[i] = i == 0 || f.g_per_channel ? std::exp(t.gates.log_decay(i)) : t.decay[0];
    t.erase[i] = i == 0 || f.erase_per_channel ? t.gates.erase(i) : t.erase[0];
  }
  for (int64_t j = 0; j < t.values; ++j) {
    const double* row = step.state + j * t.keys;
    const double fade = f.value_decay ? std::exp(t.gates.log_value_decay(j)) : 1;
    double known = 0;
    for (int64_t i = 0; i < t.keys; ++i) known += row[i] * t.decay[i] * t.erase[i] * t.k[i];
    t.value_decay[j] = fade;
    t.beta[j] = j == 0 || f.beta_per_channel ? t.gates.beta(j) : t.beta[0];
    t.error[j] = t.gates.write(j) * t.read(f.v, j) - fade * known;
    if (next == nullptr) continue;
    const double u = t.beta[j] * t.error[j];
    for (int64_t i = 0; i < t.keys; ++i) {
      next[j * t.keys + i] = fade * t.decay[i] * row[i] + t.k[i] * u;
    }
  }
}

// Undoes the token for value channel j, whose row of the state's gradient is `grad_row`.
void undo_row(const Token& t, int64_t j, double* grad_row) {
  const Problem& p = t.step.p;
  const double* row = t.step.state + j * t.keys;
  const double grad_o = t.f.scale * t.read(p.grad_o, j);
  const double u = t.beta[j] * t.error[j];
  const double fade = t.value_decay[j];
  double grad_u = 0;
  for (int64_t i = 0; i < t.keys; ++i) {
    grad_row[i] += t.q[i] * grad_o;
    grad_u += grad_row[i] * t.k[i];
    t.grad_q[i] += (fade * t.decay[i] * row[i] + t.k[i] * u) * grad_o;
    t.grad_k[i] += grad_row[i] * u;
  }
  const double grad_error = t.beta[j] * grad_u;
  double grad_fade = 0;
  for (int64_t i = 0; i < t.keys; ++i) {
    const double decayed = fade * t.decay[i] * row[i];
    const double grad_decayed = grad_row[i] - t.erase[i] * t.k[i] * grad_error;
    t.grad_probe[i] -= decayed * grad_error;
    t.grad_decay[i] += decayed * grad_decayed;
    grad_fade += decayed * grad_decayed;
    grad_row[i] = fade * t.decay[i] * grad_decayed;
  }
  t.grad_beta[j] = grad_u * t.error[j];
  t.grad_write[j] = grad_error * t.read(t.f.v, j);
  t.write(p.grad_v, j, grad_error * t.gates.write(j));
  t.write(p.grad_value_decay, j, grad_fade);
}

// `grad_erase` is that of the activated gate, as are the token's own.
void store_gates(const Token& t, const double* grad_erase, double* parameters) {
  const Problem& p = t.step.p;
  const TokenGateGradients<double> raw{t.f, t.gates.batch, t.gates.token, t.gates.head};
  const auto store = [&](const View<4>& view, bool per_channel, const double* gradients,
                         int64_t size, auto to_raw) {
    if (!per_channel)
      t.write(view, 0, to_raw(0, std::accumulate(gradients, gradients + size, 0.0)));
    for (int64_t c = 0; per_channel && c < size; ++c) t.write(view, c, to_raw(c, gradients[c]));
  };
  if (t.f.g) {
    store(p.grad_g, t.f.g_per_channel, t.grad_decay, t.keys, [&](int64_t i, double x) {
      const DecayGradient<double> gradient = raw.decay(i, x);
      if (parameters != nullptr) {
        parameters[0] += gradient.a_log;
        parameters[p.dt_bias_per_channel ? 1 + i : 1] += gradient.raw;
      }
      return gradient.raw;
    });
  }
  if (p.grad_erase) {
    store(p.grad_erase, t.f.erase_per_channel, grad_erase, t.keys,
          [&](int64_t i, double x) { return raw.erase(i, x); });
  }
  if (p.grad_beta) {
    store(p.grad_beta, t.f.beta_per_channel, t.grad_beta, t.values,
          [&](int64_t j, double x) { return raw.beta(j, x); });
  }
  if (p.grad_write) {
    store(p.grad_write, t.f.write_per_channel, t.grad_write, t.values,
          [&](int64_t j, double x) { return raw.write(j, x); });
  }
}

void undo(const Step<double>& step, const StepGradients<double>& gradients) {
  const Token t{step};
  std::fill_n(step.work, Token::work_size(t.f), 0.0);
  for (int64_t j = 0; j < t.values; ++j) undo_row(t, j, gradients.state + j * t.keys);
  for (int64_t i = 0; i < t.keys; ++i) {
    t.grad_k[i] += t.grad_probe[i] * t.erase[i];
    t.grad_probe[i] *= t.k[i];
  }
  store_gates(t, t.grad_probe, gradients.parameters);
  for (int64_t side = 0; side < 2; ++side) {  // k, then q
    const double* y = t.k + side * t.keys;
    const double* gradient = t.grad_k + side * t.keys;
    const double along = t.f.normalize_qk ? std::inner_product(y, y + t.keys, gradient, 0.0) : 0;
    double* sums = gradients.keys + side * t.keys;
    for (int64_t i = 0; i < t.keys; ++i) {
      const double term = unnormalized_gradient(y[i], gradient[i], along, t.inverse_norms[side]);
      sums[i] = gradients.first ? term : sums[i] + term;
    }
  }
}

Method<double> method_for(const delta_rule::Problem& f) {
  return {.chunk_tokens = 1,
          .depth = f.key_dim,
          .state_stride = f.key_dim,
          .state_size = f.value_dim * f.key_dim,
          .record_size = Token::record_size(f),
          .work_size = Token::work_size(f),
          .advance = advance,
          .undo = undo,
          .load = cpu::load_doubles,
          .store = cpu::store_doubles};
}

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return scheduled_workspace_bytes(p, method_for(p.forward));
}

void run(const Problem& p, const Context& context) {
  run_scheduled(p, context, method_for(p.forward));
}

}  // namespace

constinit const Kernel<Problem> kCpuGeneral = {.name = "cpu_general",
                                               .backend = Backend::kCpu,
                                               .general = true,
                                               .workspace_bytes = workspace_bytes,
                                               .run = run};

}  // namespace dk::delta_rule::backward
