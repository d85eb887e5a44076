#include "ops/delta_rule_backward/unused.h"

#include "platform/cpu/sequences.h"
#include "platform/cpu/tile.h"

namespace dk::delta_rule::backward {

void zero_unused_gradients(const Problem& p) {
  const delta_rule::Problem& f = p.forward;
  const auto zero = [&](const View<4>& view, int64_t heads, int64_t channels) {
    cpu::zero_unused(f.sequences, view, heads, channels);
  };
  zero(p.grad_q, f.key_heads, f.key_dim);
  zero(p.grad_k, f.key_heads, f.key_dim);
  zero(p.grad_v, f.value_heads, f.value_dim);
  zero(p.grad_g, f.value_heads, f.g_per_channel ? f.key_dim : 1);
  zero(p.grad_beta, f.value_heads, f.beta_per_channel ? f.value_dim : 1);
  zero(p.grad_erase, f.value_heads, f.erase_per_channel ? f.key_dim : 1);
  zero(p.grad_write, f.value_heads, f.write_per_channel ? f.value_dim : 1);
  zero(p.grad_value_decay, f.value_heads, f.value_dim);

  const View<4>& states = p.grad_initial_state;
  for (int64_t n = 0; states && n < f.sequences.count; ++n) {
    if (!f.sequences[n].padding) continue;
    for (int64_t head = 0; head < f.value_heads; ++head) {
      cpu::fill_with_zeros(cpu::tile_at(states, states.offset(n, head),
                                        {f.key_dim, states.stride[2]},
                                        {f.value_dim, states.stride[3]}));
    }
  }
}

}  // namespace dk::delta_rule::backward
