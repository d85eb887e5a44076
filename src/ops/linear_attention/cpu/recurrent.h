// The forward steps of the recurrent kernels, which take a few rows of the state through a piece's
// tokens at a time. `Math` is VectorMath or ScalarMath.
#pragma once

#include "ops/linear_attention/cpu/piece.h"
#include "platform/cpu/tasks.h"

namespace dk::linear_attention {

template <class Math>
class Recurrent {
 public:
  using Real = typename Math::Real;
  using Vector = typename Math::Vector;

  static constexpr int64_t kKeys = 16;  // The rows, which stay in the first-level cache.

  static constexpr Steps steps() {
    return {Math::kReal, scratch_bytes, advance, Math::load_rows, Math::store_rows};
  }

  // Stages a tile, or zeros for an absent one.
  static void stage(const Tile& tile, int64_t rows, Real* to, int64_t stride) {
    if (is_present(tile)) return Math::load_rows(tile, to, stride);
    for (int64_t at = 0; at < rows * stride; at += Math::kWidth) Math::store(to + at, Vector{});
  }

  DK_INLINE static Vector decayed(Vector x, Multiplier<Real> gamma) {
    return Math::multiply_add(Math::broadcast(gamma.part), x, Math::broadcast(gamma.whole) * x);
  }

  // One token's steps on one row of the state. `out` is added to, if `kReads`.
  template <bool kReads>
  DK_INLINE static void step_row(const Piece& piece, Multiplier<Real> gamma, Real q, Real k,
                                 const Real* v, const Real* from, Real* to, Real* out) {
    const bool strict = piece.p.strict;
    const bool decay_last = piece.p.decay_last;
    const bool rounds = piece.invariant && piece.p.q.dtype != DK_FLOAT64;
    for (int64_t j = 0, values = piece.values; j < values; j += Math::kWidth) {
      const Vector found = Math::load(from + j);
      const Vector unwritten = decay_last ? found : decayed(found, gamma);
      const Vector written = Math::multiply_add(Math::broadcast(k), Math::load(v + j), unwritten);
      const Vector left = decay_last ? decayed(written, gamma) : written;
      Math::store(to + j, rounds ? Math::to_float32(left) : left);  // As a split there would.
      if constexpr (kReads) {
        Math::store(out + j, Math::multiply_add(Math::broadcast(q), strict ? unwritten : written,
                                                Math::load(out + j)));
      }
    }
  }

  // The start of both passes' scratch: a piece's values, and kKeys of its queries' and keys'
  // columns.
  struct Inputs {
    DK_INLINE Inputs(const Extent& size, void* memory)
        : stride(padded(size.values)),
          arena{static_cast<Real*>(memory)},
          q(take(size.tokens * kKeys)),
          k(take(size.tokens * kKeys)),
          v(take_rows(size.tokens)) {}

    DK_INLINE Real* take(int64_t count) { return arena.take(count); }
    DK_INLINE Real* take_rows(int64_t rows) { return take(rows * stride); }

    int64_t stride;
    cpu::Arena<Real> arena;
    Real *q, *k, *v;
  };

 private:
  struct Scratch : Inputs {
    DK_INLINE Scratch(const Extent& size, void* memory)
        : Inputs(size, memory), out(this->take_rows(size.tokens)), state(this->take_rows(kKeys)) {}

    Real *out, *state;
  };

  static size_t scratch_bytes(const Extent& most) { return Scratch(most, nullptr).arena.bytes(); }

  static void advance(const Piece& piece, const Tile& from, const Tile& to, const Tile& out,
                      void* memory) {
    const Scratch s(piece, memory);
    Math::load_rows(piece.value_rows(piece.p.v), s.v, s.stride);
    stage({}, piece.tokens, s.out, s.stride);
    for (int64_t key = 0; key < piece.keys; key += kKeys) {
      advance_rows(piece, key, some_rows(from, key, kKeys), some_rows(to, key, kKeys), s);
    }
    if (!is_present(out)) return;
    const Vector scale = Math::broadcast(static_cast<Real>(piece.p.scale));
    for (int64_t at = 0; at < piece.tokens * s.stride; at += Math::kWidth) {
      Math::store(s.out + at, scale * Math::load(s.out + at));
    }
    Math::store_rows(out, s.out, s.stride);
  }

  static void advance_rows(const Piece& piece, int64_t key, const Tile& from, const Tile& to,
                           const Scratch& s) {
    const Problem& p = piece.p;
    const int64_t rows = lesser(kKeys, piece.keys - key);
    Math::load_rows(some_columns(piece.key_rows(p.q), key, kKeys), s.q, kKeys);
    Math::load_rows(some_columns(piece.key_rows(p.k), key, kKeys), s.k, kKeys);
    // States are used where they lie if they can be, which saves decode two copies.
    const Tile staged = {s.state, Math::kReal, {rows, s.stride}, {piece.values, 1}};
    Tile source = from;
    if (!has_whole_vectors(from, Math::kReal, Math::kWidth)) {
      stage(from, rows, s.state, s.stride);
      source = staged;
    }
    const bool in_place = has_whole_vectors(to, Math::kReal, Math::kWidth);
    const Tile& target = in_place ? to : staged;
    for (int64_t t = 0; t < piece.tokens; ++t) {
      if (p.history) {
        Math::store_rows(some_rows(piece.history(p.history, t), key, kKeys), source.data,
                         source.rows.stride);
      }
      const Multiplier<Real> gamma(piece.gamma[t]);
      for (int64_t i = 0; i < rows; ++i) {
        step_row<true>(piece, gamma, s.q[t * kKeys + i], s.k[t * kKeys + i], s.v + t * s.stride,
                       source.pointer<Real>(i, 0), target.pointer<Real>(i, 0),
                       s.out + t * s.stride);
      }
      source = target;
    }
    if (!in_place && is_present(to)) Math::store_rows(to, s.state, s.stride);
  }
};

}  // namespace dk::linear_attention
