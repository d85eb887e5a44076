// The unit of CPU work: some value channels of one head of one sequence. The columns of a state
// never mix, so slices are independent and their width does not change a result.
#pragma once

#include "ops/delta_rule/problem.h"
#include "platform/cpu/tile.h"

namespace dk::delta_rule {

struct Slice {
  Sequence sequence;
  int64_t head = 0;
  int64_t first_column = 0;
  int64_t columns = 0;

  // Tokens [token, token + count) of the sequence, in a tensor with value channels.
  DK_INLINE cpu::Tile value_rows(const View<4>& view, int64_t token, int64_t count) const {
    return cpu::tile_at(view,
                        view.offset(sequence.batch, sequence.begin + token, head, first_column),
                        {count, view.stride[1]}, {columns, view.stride[3]});
  }

  DK_INLINE cpu::Tile state(const Problem& p, const View<4>& pool, int64_t slot) const {
    return cpu::tile_at(pool, pool.offset(slot, head, 0, first_column), {p.key_dim, pool.stride[2]},
                        {columns, pool.stride[3]});
  }
};

// `count` tokens of a slice, from the sequence's token `first`, in the call's tensors.
struct Source {
  const Problem& p;
  const Slice& slice;
  int64_t first;
  int64_t count;

  DK_INLINE cpu::Tile key_rows(const View<4>& view, int64_t head) const {
    const Sequence& sequence = slice.sequence;
    return cpu::tile_at(view, view.offset(sequence.batch, sequence.begin + first, head),
                        {count, view.stride[1]}, {p.key_dim, view.stride[3]});
  }

  DK_INLINE cpu::Tile value_rows(const View<4>& view) const {
    return slice.value_rows(view, first, count);
  }

  // A gate given per head, as one row.
  DK_INLINE cpu::Tile token_row(const View<4>& view) const {
    cpu::Tile tile = key_rows(view, slice.head);
    tile.columns = {};
    return tile.transposed();
  }
};

// Numbers the slices of a call, in the order of a state pool.
struct Slices {
  const Problem& p;
  int64_t width;

  DK_INLINE int64_t per_head() const { return ceil_div(p.value_dim, width); }
  DK_INLINE int64_t count() const { return p.sequences.count * p.value_heads * per_head(); }

  DK_INLINE Slice operator[](int64_t index) const {
    const int64_t head = index / per_head();
    const int64_t first_column = index % per_head() * width;
    return {p.sequences[head / p.value_heads], head % p.value_heads, first_column,
            lesser(width, p.value_dim - first_column)};
  }
};

}  // namespace dk::delta_rule
