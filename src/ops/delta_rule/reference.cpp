// The delta rule in float64, one token at a time. Every other kernel is tested against it.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "ops/delta_rule/gates.h"
#include "ops/delta_rule/kernels.h"
#include "ops/delta_rule/matrix.h"
#include "platform/cpu/sequences.h"
#include "platform/cpu/threads.h"

namespace dk::delta_rule {
namespace {

// The recurrence of one value head. i indexes key channels and j value channels.
class Recurrence {
 public:
  Recurrence(const Problem& p, bool invariant)
      : p_(p),
        rounds_state_(invariant && p.q.dtype != DK_FLOAT64),
        state_(p.key_dim, p.value_dim),
        q_(p.key_dim),
        k_(p.key_dim),
        erased_key_(p.key_dim),
        decay_(p.key_dim),
        value_decay_(p.value_dim),
        u_(p.value_dim),
        read_(p.value_dim) {}

  void run(const Sequence& sequence, int64_t head) {
    load_state(sequence.read_slot, head);
    for (int64_t t = 0; t < sequence.length; ++t) step(sequence.batch, sequence.begin + t, head);
    if (sequence.write_slot != kNoSlot) store_state(sequence.write_slot, head);
  }

 private:
  void step(int64_t batch, int64_t token, int64_t head) {
    const int64_t keys = p_.key_dim;
    const int64_t values = p_.value_dim;
    const TokenGates<double> gates = {p_, batch, token, head};
    load_key(p_.q, batch, token, head, q_);
    load_key(p_.k, batch, token, head, k_);

    // S <- Diag(exp g) S Diag(exp value_decay)
    for (int64_t j = 0; j < values; ++j) value_decay_[j] = std::exp(gates.log_value_decay(j));
    for (int64_t i = 0; i < keys; ++i) decay_[i] = std::exp(gates.log_decay(i));
    state_.scale(decay_, value_decay_);

    // u = beta * (write * v - S^T (erase * k))
    for (int64_t i = 0; i < keys; ++i) erased_key_[i] = gates.erase(i) * k_[i];
    state_.transposed_times(erased_key_, read_);
    for (int64_t j = 0; j < values; ++j) {
      const auto v = p_.v ? p_.v.load<double>(p_.v.offset(batch, token, head, j)) : 0;
      u_[j] = gates.beta(j) * (gates.write(j) * v - read_[j]);
    }

    // S <- S + k u^T
    state_.add_outer(1, k_, u_);

    // o = scale * S^T q
    if (p_.o) {
      state_.transposed_times(q_, read_);
      for (int64_t j = 0; j < values; ++j) {
        p_.o.store(p_.o.offset(batch, token, head, j), p_.scale * read_[j]);
      }
    }

    if (rounds_state_) state_.round_to_float();
  }

  void load_key(const View<4>& view, int64_t batch, int64_t token, int64_t head, Vector& x) const {
    double squares = 0;
    for (int64_t i = 0; i < p_.key_dim; ++i) {
      x[i] = view.load<double>(view.offset(batch, token, p_.key_head(head), i));
      squares += x[i] * x[i];
    }
    if (!p_.normalize_qk) return;
    for (double& element : x) element /= std::sqrt(squares + p_.qk_eps);
  }

  void load_state(int64_t slot, int64_t head) {
    const View<4>& pool = p_.initial_state;
    for (int64_t i = 0; i < p_.key_dim; ++i) {
      for (int64_t j = 0; j < p_.value_dim; ++j) {
        state_.at(i, j) = slot == kNoSlot ? 0 : pool.load<double>(pool.offset(slot, head, i, j));
      }
    }
  }

  void store_state(int64_t slot, int64_t head) {
    const View<4>& pool = p_.final_state;
    for (int64_t i = 0; i < p_.key_dim; ++i) {
      for (int64_t j = 0; j < p_.value_dim; ++j) {
        pool.store(pool.offset(slot, head, i, j), state_.at(i, j));
      }
    }
  }

  const Problem& p_;
  bool rounds_state_;  // To float32 after each token, as a split there would.
  Matrix state_;
  Vector q_, k_, erased_key_, decay_, value_decay_, u_, read_;
};

void run(const Problem& p, const Context& context) {
  const int64_t items = p.sequences.count * p.value_heads;
  const int64_t workers = std::min(items, cpu::thread_count(context));
  // Allocated first, so that running out of memory leaves the outputs untouched.
  std::vector<Recurrence> recurrences(workers, Recurrence(p, context.invariant));

  cpu::zero_unused(p.sequences, p.o, p.value_heads, p.value_dim);
  cpu::parallel_for(context, workers, [&](int64_t worker) {
    for (int64_t item = worker; item < items; item += workers) {
      const Sequence sequence = p.sequences[item / p.value_heads];
      if (!sequence.padding) recurrences[worker].run(sequence, item % p.value_heads);
    }
  });
}

}  // namespace

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run};

}  // namespace dk::delta_rule
