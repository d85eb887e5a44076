// The gradients of linear attention in float64: each step of the forward reference, in reverse.
// The rows of a state never mix, so it takes one key channel through the whole sequence at a time.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "ops/linear_attention_backward/kernels.h"
#include "ops/linear_attention_backward/unused.h"

namespace dk::linear_attention::backward {
namespace {

// S is the current row of the state, and A its gradient. j indexes value channels.
class Reversal {
 public:
  explicit Reversal(const Problem& p)
      : p_(p),
        f_(p.forward),
        values_(f_.value_dim),
        found_(f_.sequences.tokens * values_),
        v_(found_.size()),
        grad_o_(found_.size()),
        grad_v_(found_.size()),
        gamma_(f_.sequences.tokens),
        grad_gamma_(gamma_.size()),
        grad_per_head_(f_.heads),
        row_(values_) {}

  void run() {
    zero_unused_gradients(p_);
    for (n_ = 0; n_ < f_.sequences.count; ++n_) {
      s_ = f_.sequences[n_];
      for (head_ = 0; head_ < f_.heads; ++head_) {
        load_head();
        for (int64_t i = 0; i < f_.key_dim; ++i) {
          advance(i);
          reverse(i);
        }
        store_head();
      }
    }
    for (int64_t head = 0; p_.grad_per_head && head < f_.heads; ++head) {
      p_.grad_per_head.store(p_.grad_per_head.offset(head), grad_per_head_[head]);
    }
  }

 private:
  template <int kRank, class... Index>
  [[nodiscard]] double load(const View<kRank>& view, int64_t t, Index... index) const {
    return view.template load<double>(view.offset(s_.batch, s_.begin + t, head_, index...));
  }

  template <int kRank, class... Index>
  void store(double value, const View<kRank>& view, int64_t t, Index... index) const {
    view.store(view.offset(s_.batch, s_.begin + t, head_, index...), value);
  }

  void load_head() {
    for (int64_t t = 0; t < s_.length; ++t) {
      gamma_[t] = f_.gamma<double>(s_.batch, s_.begin + t, head_);
      grad_gamma_[t] = 0;
      for (int64_t j = 0; j < values_; ++j) {
        v_[t * values_ + j] = load(f_.v, t, j);
        grad_o_[t * values_ + j] = f_.scale * load(p_.grad_o, t, j);
        if (!f_.shared_value || head_ == 0) grad_v_[t * values_ + j] = 0;
      }
    }
  }

  void store_head() {
    for (int64_t t = 0; t < s_.length; ++t) {
      const double grad_decay = f_.g ? gamma_[t] * grad_gamma_[t] : grad_gamma_[t];
      if (p_.grad_g) store(grad_decay, p_.grad_g, t);
      grad_per_head_[head_] += grad_decay;
      for (int64_t j = 0; j < values_; ++j) store(grad_v_[t * values_ + j], p_.grad_v, t, j);
    }
  }

  void load_row(const View<4>& states, int64_t i) {
    for (int64_t j = 0; j < values_; ++j) {
      row_[j] = states ? states.load<double>(states.offset(n_, head_, i, j)) : 0;
    }
  }

  // Notes the S that each token finds.
  void advance(int64_t i) {
    load_row(f_.initial_state, i);
    for (int64_t t = 0; t < s_.length; ++t) {
      std::ranges::copy(row_, &found_[t * values_]);
      const double k = load(f_.k, t, i);
      const double first = f_.decay_last ? 1 : gamma_[t];
      const double last = f_.decay_last ? gamma_[t] : 1;
      for (int64_t j = 0; j < values_; ++j) {
        row_[j] = last * (first * row_[j] + k * v_[t * values_ + j]);
      }
    }
  }

  void reverse(int64_t i) {
    load_row(p_.grad_final_state, i);
    for (int64_t t = s_.length - 1; t >= 0; --t) reverse_token(t, i);
    const View<4>& out = p_.grad_initial_state;
    for (int64_t j = 0; out && j < values_; ++j) out.store(out.offset(n_, head_, i, j), row_[j]);
  }

  void reverse_token(int64_t t, int64_t i) {
    const double q = load(f_.q, t, i);
    const double k = load(f_.k, t, i);
    const double gamma = gamma_[t];
    double grad_q = 0;
    double grad_k = 0;
    double grad_gamma = 0;
    for (int64_t j = 0; j < values_; ++j) {
      const int64_t at = t * values_ + j;
      const double unwritten = f_.decay_last ? found_[at] : gamma * found_[at];
      const double written = unwritten + k * v_[at];
      double a = row_[j];
      const auto reverse_decay = [&](double before) {
        grad_gamma += a * before;
        a *= gamma;
      };
      const auto reverse_read = [&](double state) {
        grad_q += state * grad_o_[at];
        a += q * grad_o_[at];
      };
      if (f_.decay_last) reverse_decay(written);
      if (!f_.strict) reverse_read(written);
      grad_k += a * v_[at];
      grad_v_[at] += a * k;
      if (f_.strict) reverse_read(unwritten);
      if (!f_.decay_last) reverse_decay(found_[at]);
      row_[j] = p_.grad_history ? a + load(p_.grad_history, t, i, j) : a;
    }
    grad_gamma_[t] += grad_gamma;
    store(f_.key_is_query ? grad_q + grad_k : grad_q, p_.grad_q, t, i);
    if (p_.grad_k) store(grad_k, p_.grad_k, t, i);
  }

  const Problem& p_;
  const linear_attention::Problem& f_;
  int64_t values_;
  int64_t n_ = 0;
  int64_t head_ = 0;
  Sequence s_;
  std::vector<double> found_, v_, grad_o_, grad_v_;  // [token, j]. grad_o_ includes the scale.
  std::vector<double> gamma_, grad_gamma_, grad_per_head_, row_;
};

// All memory is allocated first, so that running out of it leaves the outputs untouched.
void run(const Problem& p, const Context& /*context*/) { Reversal(p).run(); }

}  // namespace

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run};

}  // namespace dk::linear_attention::backward
