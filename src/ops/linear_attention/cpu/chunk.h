// A chunk of tokens as matrix products: what its forward and backward steps share.
//
// Let a_t multiply the state just before token t reads and writes, and a_C after the last of the C
// tokens. The decays are a_0 .. a_C-1, or with `decay_last` a_1 .. a_C, and the other one is 1.
// Then
//
//   mask[t, s] = a_s+1 .. a_t      in[t] = a_0 .. a_t      out[s] = a_s+1 .. a_C
//
//   O  = scale (Diag(in) Q S + (Q K^T * mask) V)      over s <= t, or s < t if strict
//   S' = a_0 .. a_C S + K^T Diag(out) V
//
// All of these are running products, so a decay may be 0 or negative. Keys are taken a tile at a
// time. A sequence of one chunk without states is the masked T x T form, with no K x V matrix.
#pragma once

#include "ops/linear_attention/cpu/piece.h"
#include "platform/cpu/product.h"
#include "platform/cpu/tasks.h"

namespace dk::linear_attention::DK_ISA {

using namespace cpu::DK_ISA;  // NOLINT(google-build-using-namespace)

inline constexpr int64_t kTileKeys = 256;

DK_INLINE int64_t whole_vectors(int64_t size) { return round_up(size, kLanes); }

// Both sizes are padded, so that either axis can be a product's columns.
DK_INLINE Rows take_rows(cpu::Arena<float>& arena, int64_t rows, int64_t columns) {
  return {arena.take(whole_vectors(rows) * padded(columns)), padded(columns)};
}

// Copies a tile to `to`, with zeros up to whole vectors along both axes, and returns that.
Rows stage(const Tile& tile, Rows to);
// The same, except that a state which has that form is used where it lies.
Rows view_state(const Tile& state, Rows spare);

// to[t] = factors[t] from[t], for each row t.
void scale_rows(Rows from, const float* factors, int64_t rows, int64_t columns, Rows to);

// The scratch that both steps use, and their common parts.
struct Chunk {
  Chunk(const Extent& extent, cpu::Arena<float>& arena);

  // Sets the decays' products. Only the mask costs more than a pass over the tokens.
  void prepare(const Piece& piece, bool with_mask);
  // Stages q and k from channel `key`, and adds their part of Q K^T to the scores.
  void add_scores(const Piece& piece, int64_t key);
  // Multiplies by the mask and by `scale`, leaving a triangular left factor in `to`.
  void apply_mask(Rows from, bool strict, float scale, Rows to) const;
  // For one tile of keys: to = a_0 .. a_C from + keys^T weighted. `from` is zeros if null.
  void update_state(const Rows* from, Rows keys, const Tile& to);
  // Queues the tiles that follow the one from channel `key`, in this piece or the next.
  void look_ahead(const Piece& piece, int64_t key, const View<4>& grad_o);

  Extent size;
  int64_t width;  // V, in whole vectors.
  double total = 1;
  float* gaps;  // a_0 .. a_C
  float* in;
  float* out;
  double* mask_row;
  Rows mask, scores;  // [token, token]
  Rows q, k;          // [token, key of the tile]. Without a k of its own, both are q.
  Rows v, weighted;   // [token, value]
  Rows state;         // [key of the tile, value]
  TileQueue upcoming;
};

}  // namespace dk::linear_attention::DK_ISA
