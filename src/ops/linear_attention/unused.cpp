#include "ops/linear_attention/unused.h"

#include <initializer_list>

#include "platform/cpu/tile.h"

namespace dk::linear_attention {

void zero_gaps(const Sequences& sequences, const View<4>& view, int64_t rows, int64_t columns) {
  if (!view) return;
  for (const TokenRange gap : {sequences.leading_gap(), sequences.trailing_gap()}) {
    for (int64_t t = gap.begin; t < gap.end; ++t) {
      cpu::fill_with_zeros(
          cpu::tile_at(view, view.offset(0, t), {rows, view.stride[2]}, {columns, view.stride[3]}));
    }
  }
}

void zero_unused_outputs(const Problem& p) {
  zero_gaps(p.sequences, p.o, p.heads, p.value_dim);
  const View<5>& all = p.history;
  if (all.data == nullptr) return;
  for (int64_t head = 0; head < p.heads; ++head) {
    const View<4> states = {all.pointer<char>() + all.offset(0, 0, head) * size_of(all.dtype),
                            all.dtype,
                            {0, all.stride[1], all.stride[3], all.stride[4]}};
    zero_gaps(p.sequences, states, p.key_dim, p.value_dim);
  }
}

}  // namespace dk::linear_attention
