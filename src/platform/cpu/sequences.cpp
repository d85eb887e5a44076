#include "platform/cpu/sequences.h"

#include <initializer_list>

#include "platform/cpu/tile.h"

namespace dk::cpu {
namespace {

void zero_tokens(const View<4>& view, int64_t batch, TokenRange tokens, int64_t heads,
                 int64_t channels) {
  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    fill_with_zeros(
        tile_at(view, view.offset(batch, t), {heads, view.stride[2]}, {channels, view.stride[3]}));
  }
}

}  // namespace

void zero_gaps(const Sequences& sequences, const View<4>& view, int64_t heads, int64_t channels) {
  if (view.data == nullptr) return;
  zero_tokens(view, 0, sequences.leading_gap(), heads, channels);
  zero_tokens(view, 0, sequences.trailing_gap(), heads, channels);
}

void zero_gaps(const Sequences& sequences, const View<3>& view, int64_t channels) {
  if (view.data == nullptr) return;
  // One tile for each gap, as its tokens may be the dense axis.
  for (const TokenRange gap : {sequences.leading_gap(), sequences.trailing_gap()}) {
    if (gap.begin >= gap.end) continue;
    fill_with_zeros(tile_at(view, view.offset(0, gap.begin), {gap.end - gap.begin, view.stride[1]},
                            {channels, view.stride[2]}));
  }
}

void zero_unused(const Sequences& sequences, const View<4>& view, int64_t heads, int64_t channels) {
  if (view.data == nullptr) return;
  zero_gaps(sequences, view, heads, channels);
  for (int64_t n = 0; n < sequences.count; ++n) {
    const Sequence s = sequences[n];
    if (s.padding) zero_tokens(view, s.batch, {s.begin, s.begin + s.length}, heads, channels);
  }
}

}  // namespace dk::cpu
