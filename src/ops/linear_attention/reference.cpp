// Linear attention in float64, one token at a time. Every other kernel is tested against it.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "ops/linear_attention/kernels.h"
#include "ops/linear_attention/unused.h"
#include "platform/cpu/threads.h"

namespace dk::linear_attention {
namespace {

// The recurrence of one head. i indexes key channels and j value channels.
class Recurrence {
 public:
  Recurrence(const Problem& p, bool invariant)
      : p_(p),
        rounds_state_(invariant && p.q.dtype != DK_FLOAT64),
        state_(p.key_dim * p.value_dim),
        row_(p.value_dim) {}

  void run(int64_t n, int64_t head) {
    const Sequence s = p_.sequences[n];
    const View<4>& initial = p_.initial_state;
    for_state([&](double& entry, int64_t i, int64_t j) {
      entry = initial ? initial.load<double>(initial.offset(n, head, i, j)) : 0;
    });
    for (int64_t t = 0; t < s.length; ++t) step(s.batch, s.begin + t, head);
    if (p_.final_state) store_state(p_.final_state, n, head);
  }

 private:
  void step(int64_t batch, int64_t token, int64_t head) {
    if (p_.history) store_state(p_.history, batch, token, head);
    if (!p_.decay_last) decay(batch, token, head);
    if (p_.strict) read(batch, token, head);
    write(batch, token, head);
    if (!p_.strict) read(batch, token, head);
    if (p_.decay_last) decay(batch, token, head);
    if (!rounds_state_) return;
    for (double& entry : state_) entry = static_cast<float>(entry);
  }

  // S <- gamma S
  void decay(int64_t batch, int64_t token, int64_t head) {
    const auto gamma = p_.gamma<double>(batch, token, head);
    for (double& entry : state_) entry *= gamma;
  }

  // S <- S + k v^T
  void write(int64_t batch, int64_t token, int64_t head) {
    const int64_t values = p_.value_dim;
    for (int64_t j = 0; j < values; ++j) {
      row_[j] = p_.v.load<double>(p_.v.offset(batch, token, head, j));
    }
    for (int64_t i = 0; i < p_.key_dim; ++i) {
      const auto k = p_.k.load<double>(p_.k.offset(batch, token, head, i));
      for (int64_t j = 0; j < values; ++j) state_[i * values + j] += k * row_[j];
    }
  }

  // o = scale * S^T q
  void read(int64_t batch, int64_t token, int64_t head) {
    const int64_t values = p_.value_dim;
    std::fill(row_.begin(), row_.end(), 0.0);
    for (int64_t i = 0; i < p_.key_dim; ++i) {
      const auto q = p_.q.load<double>(p_.q.offset(batch, token, head, i));
      for (int64_t j = 0; j < values; ++j) row_[j] += state_[i * values + j] * q;
    }
    for (int64_t j = 0; j < values; ++j) {
      p_.o.store(p_.o.offset(batch, token, head, j), p_.scale * row_[j]);
    }
  }

  template <int kRank, class... Index>
  void store_state(const View<kRank>& view, Index... index) {
    for_state([&](double entry, int64_t i, int64_t j) {
      view.store(view.offset(index..., i, j), entry);
    });
  }

  template <class Visit>
  void for_state(Visit visit) {
    for (int64_t i = 0; i < p_.key_dim; ++i) {
      for (int64_t j = 0; j < p_.value_dim; ++j) visit(state_[i * p_.value_dim + j], i, j);
    }
  }

  const Problem& p_;
  bool rounds_state_;  // To float32 after each token, as a split there would.
  std::vector<double> state_, row_;
};

void run(const Problem& p, const Context& context) {
  const int64_t items = p.sequences.count * p.heads;
  const int64_t workers = std::min(items, cpu::thread_count(context));
  // Allocated first, so that running out of memory leaves the outputs untouched.
  std::vector<Recurrence> recurrences(workers, Recurrence(p, context.invariant));

  zero_unused_outputs(p);
  cpu::parallel_for(context, workers, [&](int64_t worker) {
    for (int64_t item = worker; item < items; item += workers) {
      recurrences[worker].run(item / p.heads, item % p.heads);
    }
  });
}

}  // namespace

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run};

}  // namespace dk::linear_attention
