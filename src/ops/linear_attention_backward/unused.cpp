#include "ops/linear_attention_backward/unused.h"

#include "platform/cpu/sequences.h"

namespace dk::linear_attention::backward {

void zero_unused_gradients(const Problem& p) {
  const linear_attention::Problem& f = p.forward;
  const View<3>& g = p.grad_g;
  cpu::zero_gaps(f.sequences, p.grad_q, f.heads, f.key_dim);
  cpu::zero_gaps(f.sequences, p.grad_k, f.heads, f.key_dim);
  cpu::zero_gaps(f.sequences, p.grad_v, f.shared_value ? 1 : f.heads, f.value_dim);
  cpu::zero_gaps(f.sequences, {g.data, g.dtype, {0, g.stride[1], g.stride[2]}}, f.heads, 1);
}

}  // namespace dk::linear_attention::backward
