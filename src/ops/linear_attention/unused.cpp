#include "ops/linear_attention/unused.h"

#include <initializer_list>

#include "platform/cpu/sequences.h"

namespace dk::linear_attention {

void zero_unused_outputs(const Problem& p) {
  cpu::zero_gaps(p.sequences, p.o, p.heads, p.value_dim);
  const View<5>& all = p.history;
  if (all.data == nullptr) return;
  for (int64_t head = 0; head < p.heads; ++head) {
    const View<4> states = {all.pointer<char>() + all.offset(0, 0, head) * size_of(all.dtype),
                            all.dtype,
                            {0, all.stride[1], all.stride[3], all.stride[4]}};
    cpu::zero_gaps(p.sequences, states, p.key_dim, p.value_dim);
  }
}

}  // namespace dk::linear_attention
