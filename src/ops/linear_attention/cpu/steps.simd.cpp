// The forward steps of the vector kernels. chunk.h has the formulas.
#include "ops/linear_attention/cpu/chunk.h"
#include "ops/linear_attention/cpu/recurrent.h"
#include "ops/linear_attention/cpu/rows.h"
#include "ops/linear_attention/cpu/vector_math.h"

namespace dk::linear_attention::DK_ISA {
namespace {

constexpr int64_t kDoubleLanes = kLanes / 2;
using Doubles = double __attribute__((vector_size(kDoubleLanes * 8)));
using HalfFloats = float __attribute__((vector_size(kDoubleLanes * 4)));

// Rows of a triangular factor have room for the zeros beside the diagonal.
DK_INLINE Rows take_triangle(cpu::Arena<float>& arena, int64_t tokens) {
  return take_rows(arena, tokens, tokens + kBlockRows);
}

DK_INLINE double gap_before(const Piece& piece, int64_t t) {
  const int64_t token = piece.p.decay_last ? t - 1 : t;
  return token >= 0 && token < piece.tokens ? piece.gamma[token] : 1;
}

struct ForwardChunk : Chunk {
  DK_INLINE ForwardChunk(const Extent& extent, cpu::Arena<float>& arena)
      : Chunk(extent, arena), o(take_rows(arena, extent.tokens, extent.values)) {}

  Rows o;
};

size_t scratch_bytes(const Extent& most) {
  cpu::Arena<float> arena;
  const ForwardChunk chunk(most, arena);
  return arena.bytes();
}

void advance(const Piece& piece, const Tile& from, const Tile& to, const Tile& out, void* scratch) {
  const Problem& p = piece.p;
  const int64_t tokens = piece.tokens;
  const bool reads = is_present(out);
  cpu::Arena<float> arena{static_cast<float*>(scratch)};
  ForwardChunk c(piece, arena);
  c.prepare(piece, reads);
  stage(piece.value_rows(p.v), c.v);
  if (is_present(to)) scale_rows(c.v, c.out, tokens, c.width, c.weighted);

  for (int64_t key = 0; key < piece.keys; key += kTileKeys) {
    const int64_t keys = lesser(kTileKeys, piece.keys - key);
    c.look_ahead(piece, key, {});
    if (reads) {
      c.add_scores(piece, key);
    } else {
      stage(some_columns(piece.key_rows(p.k), key, keys), c.k);
    }
    const Rows state = is_present(from) ? view_state(some_rows(from, key, keys), c.state) : Rows{};
    if (reads && is_present(from)) {
      multiply({tokens, keys, c.width, plain(c.q), state, c.o, key > 0}, c.upcoming);
    }
    if (is_present(to)) {
      c.update_state(is_present(from) ? &state : nullptr, c.k, some_rows(to, key, keys));
    }
  }
  if (!reads) return;

  const auto scale = static_cast<float>(p.scale);
  if (is_present(from)) {
    for (int64_t t = 0; t < tokens; ++t) c.in[t] *= scale;
    scale_rows(c.o, c.in, tokens, c.width, c.o);
  }
  c.apply_mask(c.scores, p.strict, scale, c.scores);
  multiply(
      {tokens, tokens, c.width, plain(c.scores), c.v, c.o, is_present(from), Triangle::kLowerLeft},
      c.upcoming);
  store_tile(out, c.o.data, c.o.stride);
}

}  // namespace

Rows stage(const Tile& tile, Rows to) {
  load_tile(tile, to.data, to.stride);
  for (int64_t row = tile.rows.size; row % kLanes != 0; ++row) {
    for (int64_t j = 0; j < tile.columns.size; j += kLanes) store(to[row] + j, Floats{});
  }
  return to;
}

Rows view_state(const Tile& state, Rows spare) {
  if (!has_whole_vectors(state, DK_FLOAT32, kLanes) || state.rows.size % kLanes != 0) {
    return stage(state, spare);
  }
  return {static_cast<float*>(state.data), state.rows.stride};
}

void scale_rows(Rows from, const float* factors, int64_t rows, int64_t columns, Rows to) {
  for (int64_t t = 0; t < rows; ++t) {
    const Floats factor = broadcast(factors[t]);
    for (int64_t j = 0; j < columns; j += kLanes) store(to[t] + j, factor * load(from[t] + j));
  }
}

Chunk::Chunk(const Extent& extent, cpu::Arena<float>& arena)
    : size(extent),
      width(whole_vectors(size.values)),
      gaps(arena.take(size.tokens + 1)),
      in(arena.take(size.tokens)),
      out(arena.take(size.tokens)),
      mask_row(reinterpret_cast<double*>(arena.take(2 * whole_vectors(size.tokens)))),
      mask(take_rows(arena, size.tokens, size.tokens)),
      scores(take_triangle(arena, size.tokens)),
      q(take_rows(arena, size.tokens, lesser(size.keys, kTileKeys))),
      k(take_rows(arena, size.tokens, lesser(size.keys, kTileKeys))),
      v(take_rows(arena, size.tokens, size.values)),
      weighted(take_rows(arena, size.tokens, size.values)),
      state(take_rows(arena, lesser(size.keys, kTileKeys), size.values)) {}

// In double, as the rounding of a float's decay would add up along the chunk.
void Chunk::prepare(const Piece& piece, bool with_mask) {
  const int64_t tokens = size.tokens;
  if (piece.p.key_is_query) k = q;
  for (int64_t t = 0; t <= tokens; ++t) {
    gaps[t] = static_cast<float>(gap_before(piece, t));
    total *= gap_before(piece, t);
    if (t < tokens) in[t] = static_cast<float>(total);
  }
  double later = 1;
  for (int64_t s = tokens - 1; s >= 0; --s) {
    later *= gap_before(piece, s + 1);
    out[s] = static_cast<float>(later);
  }
  if (!with_mask) return;
  memset(mask_row, 0, whole_vectors(tokens) * sizeof(double));
  for (int64_t t = 0; t < tokens; ++t) {
    const double gap = gap_before(piece, t);
    float* row = mask[t];
    for (int64_t s = 0, end = whole_vectors(t + 1); s < end; s += kDoubleLanes) {
      const Doubles products = load_bits<Doubles>(mask_row + s) * gap;
      const auto rounded = __builtin_convertvector(products, HalfFloats);
      memcpy(mask_row + s, &products, sizeof(products));
      memcpy(row + s, &rounded, sizeof(rounded));
    }
    mask_row[t] = row[t] = 1;
  }
}

void Chunk::add_scores(const Piece& piece, int64_t key) {
  const Problem& p = piece.p;
  const int64_t keys = lesser(kTileKeys, size.keys - key);
  stage(some_columns(piece.key_rows(p.q), key, keys), q);
  if (!p.key_is_query) stage(some_columns(piece.key_rows(p.k), key, keys), k);
  multiply({size.tokens, keys, whole_vectors(size.tokens), plain(q), k, scores, key > 0,
            Triangle::kLowerOut, /*right_transposed=*/true},
           upcoming);
}

void Chunk::apply_mask(Rows from, bool strict, float scale, Rows to) const {
  for (int64_t t = 0; t < size.tokens; ++t) {
    int64_t s = 0;
    for (; s <= t; s += kLanes) store(to[t] + s, load(from[t] + s) * (load(mask[t] + s) * scale));
    for (; s < t + kBlockRows; s += kLanes) store(to[t] + s, Floats{});
    if (strict) to[t][t] = 0;
  }
}

void Chunk::update_state(const Rows* from, Rows keys, const Tile& to) {
  const bool in_place = has_whole_vectors(to, DK_FLOAT32, kLanes);
  const Rows result = in_place ? Rows{static_cast<float*>(to.data), to.rows.stride} : state;
  const Multiplier<float> gamma(total);
  for (int64_t i = 0; from != nullptr && i < to.rows.size; ++i) {
    const float* source = (*from)[i];
    for (int64_t j = 0; j < width; j += kLanes) {
      store(result[i] + j, Recurrent<VectorMath>::decayed(load(source + j), gamma));
    }
  }
  multiply({to.rows.size, size.tokens, width, transposed(keys), weighted, result, from != nullptr},
           upcoming);
  if (!in_place) store_tile(to, result.data, result.stride);
}

void Chunk::look_ahead(const Piece& piece, int64_t key, const View<4>& grad_o) {
  const Problem& p = piece.p;
  const bool is_last = key + kTileKeys >= size.keys;
  const Piece next = is_last ? piece.next() : piece;
  const int64_t first = is_last ? 0 : key + kTileKeys;
  upcoming.clear();
  upcoming.add(some_columns(next.key_rows(p.k), first, kTileKeys));
  if (!p.key_is_query) upcoming.add(some_columns(next.key_rows(p.q), first, kTileKeys));
  if (!is_last) return;
  upcoming.add(next.value_rows(p.v));
  upcoming.add(next.value_rows(grad_o));
  upcoming.add(piece.value_rows(p.o));
}

constinit const Steps kChunkSteps = {DK_FLOAT32, scratch_bytes, advance, VectorMath::load_rows,
                                     VectorMath::store_rows};
constinit const Steps kRecurrentSteps = Recurrent<VectorMath>::steps();

}  // namespace dk::linear_attention::DK_ISA
