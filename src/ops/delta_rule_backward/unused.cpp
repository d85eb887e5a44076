#include "ops/delta_rule_backward/unused.h"

namespace dk::delta_rule::backward {
namespace {

// Zeros view[first, second, :rows, :columns], if the view is present.
void zero(const View<4>& view, int64_t first, int64_t second, int64_t rows, int64_t columns) {
  if (!view) return;
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) view.store(view.offset(first, second, i, j), 0.0);
  }
}

void zero_tokens(const Problem& p, int64_t batch, TokenRange tokens) {
  const delta_rule::Problem& f = p.forward;
  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    zero(p.grad_q, batch, t, f.key_heads, f.key_dim);
    zero(p.grad_k, batch, t, f.key_heads, f.key_dim);
    zero(p.grad_v, batch, t, f.value_heads, f.value_dim);
    zero(p.grad_g, batch, t, f.value_heads, f.g_per_channel ? f.key_dim : 1);
    zero(p.grad_beta, batch, t, f.value_heads, f.beta_per_channel ? f.value_dim : 1);
    zero(p.grad_erase, batch, t, f.value_heads, f.erase_per_channel ? f.key_dim : 1);
    zero(p.grad_write, batch, t, f.value_heads, f.write_per_channel ? f.value_dim : 1);
    zero(p.grad_value_decay, batch, t, f.value_heads, f.value_dim);
  }
}

}  // namespace

void zero_unused_gradients(const Problem& p) {
  const delta_rule::Problem& f = p.forward;
  zero_tokens(p, 0, f.sequences.leading_gap());
  zero_tokens(p, 0, f.sequences.trailing_gap());
  for (int64_t n = 0; n < f.sequences.count; ++n) {
    const Sequence s = f.sequences[n];
    if (!s.padding) continue;
    zero_tokens(p, s.batch, {s.begin, s.begin + s.length});
    for (int64_t head = 0; head < f.value_heads; ++head) {
      zero(p.grad_initial_state, n, head, f.key_dim, f.value_dim);
    }
  }
}

}  // namespace dk::delta_rule::backward
