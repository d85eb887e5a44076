// The delta rule's gradients in float64, one token at a time. Every other kernel is tested against
// it. A sequence of T tokens is cut into segments of about sqrt(T). One pass keeps the state that
// enters each. Then, last segment first, its states are recomputed and its tokens are undone.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "ops/delta_rule/gates.h"
#include "ops/delta_rule/matrix.h"
#include "ops/delta_rule_backward/derivatives.h"
#include "ops/delta_rule_backward/kernels.h"
#include "ops/delta_rule_backward/unused.h"
#include "platform/cpu/threads.h"

namespace dk::delta_rule::backward {
namespace {

double sum(const Vector& x) { return std::accumulate(x.begin(), x.end(), 0.0); }

// Reads a row of q or k, normalised if the call says so. Returns the factor that did that.
double load_key(const delta_rule::Problem& f, const View<4>& view, int64_t batch, int64_t token,
                int64_t key_head, Vector& x) {
  double squares = 0;
  for (int64_t i = 0; i < f.key_dim; ++i) {
    x[i] = view.load<double>(view.offset(batch, token, key_head, i));
    squares += x[i] * x[i];
  }
  const double factor = f.normalize_qk ? 1 / std::sqrt(squares + f.qk_eps) : 1;
  for (double& element : x) element *= factor;
  return factor;
}

// One token of one value head, forwards and backwards. i indexes key channels and j value channels.
//
//     A = Diag(decay) S Diag(value_decay)      error = write * v - A^T (erase * k)
//     u = beta * error                         S' = A + k u^T        o = scale * S'^T q
struct Step {
  explicit Step(const Problem& problem) : p(problem), f(problem.forward) {
    for (Vector* x :
         {&q, &k, &decay, &erase, &erased_key, &grad_q, &grad_k, &grad_log_decay, &grad_erase}) {
      x->resize(f.key_dim);
    }
    for (Vector* x : {&v, &value_decay, &beta, &write, &error, &u, &grad_o, &grad_u, &grad_error,
                      &grad_v, &grad_log_value_decay, &grad_beta, &grad_write}) {
      x->resize(f.value_dim);
    }
  }

  void load(int64_t batch, int64_t token, int64_t head) {
    const TokenGates<double> gates = {f, batch, token, head};
    load_key(f, f.q, batch, token, f.key_head(head), q);
    load_key(f, f.k, batch, token, f.key_head(head), k);
    for (int64_t i = 0; i < f.key_dim; ++i) {
      decay[i] = i == 0 || f.g_per_channel ? std::exp(gates.log_decay(i)) : decay[0];
      erase[i] = i == 0 || f.erase_per_channel ? gates.erase(i) : erase[0];
      erased_key[i] = erase[i] * k[i];
    }
    for (int64_t j = 0; j < f.value_dim; ++j) {
      v[j] = f.v.load<double>(f.v.offset(batch, token, head, j));
      grad_o[j] = p.grad_o.load<double>(p.grad_o.offset(batch, token, head, j));
      value_decay[j] = f.value_decay ? std::exp(gates.log_value_decay(j)) : 1;
      beta[j] = j == 0 || f.beta_per_channel ? gates.beta(j) : beta[0];
      write[j] = j == 0 || f.write_per_channel ? gates.write(j) : write[0];
    }
  }

  // Turns S into S'.
  void advance(Matrix& state) {
    decay_and_read(state);
    state.add_outer(1, k, u);
  }

  // Turns the gradient of S' into that of S, and fills the token's gradients. S is used up.
  void undo(Matrix& state, Matrix& grad_state) {
    decay_and_read(state);

    // o = scale * S'^T q and S' = A + k u^T
    state.times(grad_o, grad_q);
    const double overlap = std::inner_product(u.begin(), u.end(), grad_o.begin(), 0.0);
    for (int64_t i = 0; i < f.key_dim; ++i) grad_q[i] = f.scale * (grad_q[i] + k[i] * overlap);
    grad_state.add_outer(f.scale, q, grad_o);
    grad_state.times(u, grad_k);
    grad_state.transposed_times(k, grad_u);

    // u = beta * error and error = write * v - ...
    for (int64_t j = 0; j < f.value_dim; ++j) {
      grad_beta[j] = grad_u[j] * error[j];
      grad_error[j] = grad_u[j] * beta[j];
      grad_v[j] = grad_error[j] * write[j];
      grad_write[j] = grad_error[j] * v[j];
    }

    // error = ... - A^T (erase * k)
    state.times(grad_error, grad_erase);
    for (int64_t i = 0; i < f.key_dim; ++i) {
      grad_k[i] -= grad_erase[i] * erase[i];
      grad_erase[i] *= -k[i];
    }
    grad_state.add_outer(-1, erased_key, grad_error);

    // A = Diag(decay) S Diag(value_decay)
    grad_state.product_sums(state, grad_log_decay, grad_log_value_decay);
    grad_state.scale(decay, value_decay);
  }

  // Turns S into A, and computes `error` and u.
  void decay_and_read(Matrix& state) {
    state.scale(decay, value_decay);
    state.transposed_times(erased_key, error);
    for (int64_t j = 0; j < f.value_dim; ++j) {
      error[j] = write[j] * v[j] - error[j];
      u[j] = beta[j] * error[j];
    }
  }

  const Problem& p;
  const delta_rule::Problem& f;
  // Normalised and activated, as are the tensors that the gradients here belong to.
  Vector q, k, v, decay, value_decay, beta, erase, write;
  Vector erased_key, error, u;
  Vector grad_o, grad_u, grad_error;
  Vector grad_q, grad_k, grad_v, grad_log_decay, grad_log_value_decay;
  Vector grad_beta, grad_erase, grad_write;
};

// What each sequence adds to the gradients of a_log and dt_bias: [sequence, head, channel of g].
class ParameterGradients {
 public:
  explicit ParameterGradients(const Problem& p)
      : p_(p),
        channels_(p.forward.g_per_channel ? p.forward.key_dim : 1),
        shares_(p.forward.sequences.count * p.forward.value_heads * channels_) {}

  DecayGradient<double>& share(int64_t n, int64_t head, int64_t channel) {
    return shares_[(n * p_.forward.value_heads + head) * channels_ + channel];
  }

  void store() {
    const View<2>& bias = p_.grad_dt_bias;
    for (int64_t head = 0; head < p_.forward.value_heads; ++head) {
      DecayGradient<double> total;
      for (int64_t i = 0; i < channels_; ++i) {
        double channel = 0;
        for (int64_t n = 0; n < p_.forward.sequences.count; ++n) {
          channel += share(n, head, i).raw;
          total.a_log += share(n, head, i).a_log;
        }
        total.raw += channel;
        if (bias && p_.dt_bias_per_channel) bias.store(bias.offset(head, i), channel);
      }
      if (bias && !p_.dt_bias_per_channel) bias.store(bias.offset(head), total.raw);
      if (p_.grad_a_log) p_.grad_a_log.store(p_.grad_a_log.offset(head), total.a_log);
    }
  }

 private:
  const Problem& p_;
  int64_t channels_;
  std::vector<DecayGradient<double>> shares_;
};

int64_t segment_length(int64_t tokens) {
  return static_cast<int64_t>(std::sqrt(static_cast<double>(tokens))) + 1;
}

// The gradients of one sequence and key head at a time, which sum over that head's value heads.
class Worker {
 public:
  Worker(const Problem& p, int64_t longest, ParameterGradients& parameters)
      : p_(p),
        f_(p.forward),
        parameters_(parameters),
        step_(p),
        grad_state_(f_.key_dim, f_.value_dim),
        checkpoints_(segment_length(longest), grad_state_),
        states_(checkpoints_),
        grad_q_(longest * f_.key_dim),
        grad_k_(grad_q_),
        key_(f_.key_dim) {}

  void run(int64_t n, int64_t key_head) {
    n_ = n;
    sequence_ = f_.sequences[n];
    if (sequence_.padding) return;
    std::fill_n(grad_q_.begin(), sequence_.length * f_.key_dim, 0.0);
    std::fill_n(grad_k_.begin(), sequence_.length * f_.key_dim, 0.0);
    for (head_ = 0; head_ < f_.value_heads; ++head_) {
      if (f_.key_head(head_) == key_head) run_value_head();
    }
    store_key_gradients(f_.q, key_head, grad_q_, p_.grad_q);
    store_key_gradients(f_.k, key_head, grad_k_, p_.grad_k);
  }

 private:
  void run_value_head() {
    const int64_t length = segment_length(sequence_.length);
    const int64_t segments = ceil_div(sequence_.length, length);
    load_state(f_.initial_state, sequence_.read_slot, checkpoints_[0]);
    for (int64_t s = 1; s < segments; ++s) {
      checkpoints_[s] = checkpoints_[s - 1];
      for (int64_t t = (s - 1) * length; t < s * length; ++t)
        load_token(t).advance(checkpoints_[s]);
    }

    load_state(p_.grad_final_state, p_.grad_final_state ? n_ : kNoSlot, grad_state_);
    for (int64_t s = segments - 1; s >= 0; --s) {
      const int64_t first = s * length;
      const int64_t count = std::min(length, sequence_.length - first);
      states_[0] = checkpoints_[s];
      for (int64_t t = 1; t < count; ++t) {
        states_[t] = states_[t - 1];
        load_token(first + t - 1).advance(states_[t]);
      }
      for (int64_t t = count - 1; t >= 0; --t) {
        load_token(first + t).undo(states_[t], grad_state_);
        store_token(first + t);
      }
    }
    store_initial_state_gradient();
  }

  Step& load_token(int64_t t) {
    step_.load(sequence_.batch, sequence_.begin + t, head_);
    return step_;
  }

  void store_token(int64_t t) {
    const int64_t token = sequence_.begin + t;
    for (int64_t i = 0; i < f_.key_dim; ++i) {
      grad_q_[t * f_.key_dim + i] += step_.grad_q[i];
      grad_k_[t * f_.key_dim + i] += step_.grad_k[i];
    }
    // Stores raw(channel, gradient) for each channel, or for the sum if the tensor has none.
    const auto store = [&](const View<4>& view, bool per_channel, const Vector& gradients,
                           auto raw) {
      const int64_t channels = per_channel ? std::ssize(gradients) : 1;
      for (int64_t c = 0; c < channels; ++c) {
        const double value = raw(c, per_channel ? gradients[c] : sum(gradients));
        if (view) view.store(view.offset(sequence_.batch, token, head_, c), value);
      }
    };
    const TokenGateGradients<double> gates = {f_, sequence_.batch, token, head_};
    const auto same = [](int64_t /*channel*/, double x) { return x; };
    const auto beta = [&](int64_t j, double x) { return gates.beta(j, x); };
    const auto erase = [&](int64_t i, double x) { return gates.erase(i, x); };
    const auto write = [&](int64_t j, double x) { return gates.write(j, x); };
    const auto decay = [&](int64_t i, double x) {
      const DecayGradient<double> gradient = gates.decay(i, x);
      parameters_.share(n_, head_, i).raw += gradient.raw;
      parameters_.share(n_, head_, i).a_log += gradient.a_log;
      return gradient.raw;
    };
    store(p_.grad_v, true, step_.grad_v, same);
    if (f_.value_decay) store(p_.grad_value_decay, true, step_.grad_log_value_decay, same);
    if (f_.g) store(p_.grad_g, f_.g_per_channel, step_.grad_log_decay, decay);
    if (f_.beta) store(p_.grad_beta, f_.beta_per_channel, step_.grad_beta, beta);
    if (f_.erase) store(p_.grad_erase, f_.erase_per_channel, step_.grad_erase, erase);
    if (f_.write) store(p_.grad_write, f_.write_per_channel, step_.grad_write, write);
  }

  void store_key_gradients(const View<4>& input, int64_t key_head, const Vector& sums,
                           const View<4>& output) {
    for (int64_t t = 0; t < sequence_.length; ++t) {
      const int64_t token = sequence_.begin + t;
      const double* gradient = &sums[t * f_.key_dim];
      const double factor = load_key(f_, input, sequence_.batch, token, key_head, key_);
      const double along = std::inner_product(key_.begin(), key_.end(), gradient, 0.0);
      for (int64_t i = 0; i < f_.key_dim; ++i) {
        output.store(output.offset(sequence_.batch, token, key_head, i),
                     f_.normalize_qk ? unnormalized_gradient(key_[i], gradient[i], along, factor)
                                     : gradient[i]);
      }
    }
  }

  void load_state(const View<4>& view, int64_t slot, Matrix& state) const {
    for (int64_t i = 0; i < f_.key_dim; ++i) {
      for (int64_t j = 0; j < f_.value_dim; ++j) {
        state.at(i, j) = slot == kNoSlot ? 0 : view.load<double>(view.offset(slot, head_, i, j));
      }
    }
  }

  void store_initial_state_gradient() {
    const View<4>& view = p_.grad_initial_state;
    if (!view) return;
    for (int64_t i = 0; i < f_.key_dim; ++i) {
      for (int64_t j = 0; j < f_.value_dim; ++j) {
        view.store(view.offset(n_, head_, i, j), grad_state_.at(i, j));
      }
    }
  }

  const Problem& p_;
  const delta_rule::Problem& f_;
  ParameterGradients& parameters_;
  int64_t n_ = 0;
  int64_t head_ = 0;
  Sequence sequence_;
  Step step_;
  Matrix grad_state_;
  std::vector<Matrix> checkpoints_;  // The state that enters each segment.
  std::vector<Matrix> states_;       // The state that enters each token of one segment.
  Vector grad_q_, grad_k_;           // [token, channel], of the normalised q and k.
  Vector key_;
};

void run(const Problem& p, const Context& context) {
  const delta_rule::Problem& f = p.forward;
  const int64_t items = f.sequences.count * f.key_heads;
  const int64_t count = std::min(items, cpu::thread_count(context));
  int64_t longest = 0;
  for (int64_t n = 0; n < f.sequences.count; ++n)
    longest = std::max(longest, f.sequences[n].length);
  // Allocated first, so that running out of memory leaves the outputs untouched.
  ParameterGradients parameters(p);
  std::vector<Worker> workers;
  workers.reserve(count);
  for (int64_t i = 0; i < count; ++i) workers.emplace_back(p, longest, parameters);

  zero_unused_gradients(p);
  cpu::parallel_for(context, count, [&](int64_t worker) {
    for (int64_t item = worker; item < items; item += count) {
      workers[worker].run(item / f.key_heads, item % f.key_heads);
    }
  });
  parameters.store();
}

}  // namespace

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run};

}  // namespace dk::delta_rule::backward
