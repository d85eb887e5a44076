// The backward step of the recurrent kernels. It takes one row of the state through a piece's
// tokens, noting what each finds, and then takes the row's gradient back.
#pragma once

#include "ops/linear_attention/cpu/recurrent.h"
#include "ops/linear_attention_backward/cpu/schedule.h"

namespace dk::linear_attention::backward {

template <class Math>
class Recurrent {
 public:
  static constexpr Steps steps(const linear_attention::Steps& forward) {
    return {forward, scratch_bytes, undo};
  }

 private:
  using Real = typename Math::Real;
  using Vector = typename Math::Vector;
  using Forward = linear_attention::Recurrent<Math>;
  static constexpr int64_t kKeys = Forward::kKeys;

  struct Scratch : Forward::Inputs {
    DK_INLINE Scratch(const Extent& size, void* memory)
        : Forward::Inputs(size, memory),
          grad_q(this->take(size.tokens * kKeys)),
          grad_k(this->take(size.tokens * kKeys)),
          grad_o(this->take_rows(size.tokens)),
          grad_v(this->take_rows(size.tokens)),
          found(this->take_rows(size.tokens)),
          grad_state(this->take_rows(kKeys)),
          grad_history(this->take_rows(1)) {}

    Real *grad_q, *grad_k, *grad_o, *grad_v, *found, *grad_state, *grad_history;
  };

  static size_t scratch_bytes(const Extent& most) { return Scratch(most, nullptr).arena.bytes(); }

  static void undo(const Undo& u, void* memory) {
    const Piece& piece = u.piece;
    const Scratch s(piece, memory);
    Math::load_rows(piece.value_rows(piece.p.v), s.v, s.stride);
    Math::load_rows(piece.value_rows(u.p.grad_o), s.grad_o, s.stride);
    Forward::stage({}, piece.tokens, s.grad_v, s.stride);
    for (int64_t t = 0; u.grad_gamma != nullptr && t < piece.tokens; ++t) u.grad_gamma[t] = 0;
    for (int64_t key = 0; key < piece.keys; key += kKeys) {
      const auto columns = [&](const View<4>& view) {
        return some_columns(piece.key_rows(view), key, kKeys);
      };
      const int64_t rows = lesser(kKeys, piece.keys - key);
      Math::load_rows(columns(piece.p.q), s.q, kKeys);
      Math::load_rows(columns(piece.p.k), s.k, kKeys);
      Forward::stage(some_rows(u.grad_leaving, key, kKeys), rows, s.grad_state, s.stride);
      for (int64_t i = 0; i < rows; ++i) undo_row(u, key, i, s);
      Math::store_rows(columns(u.p.grad_q), s.grad_q, kKeys);
      if (u.p.grad_k) Math::store_rows(columns(u.p.grad_k), s.grad_k, kKeys);
      if (is_present(u.grad_entering)) {
        Math::store_rows(some_rows(u.grad_entering, key, kKeys), s.grad_state, s.stride);
      }
    }
    Math::store_rows(u.grad_v, s.grad_v, s.stride);
  }

  static void undo_row(const Undo& u, int64_t key, int64_t i, const Scratch& s) {
    const Piece& piece = u.piece;
    Forward::stage(some_rows(u.state, key + i, 1), 1, s.found, s.stride);
    for (int64_t t = 0; t + 1 < piece.tokens; ++t) {
      Real* found = s.found + t * s.stride;
      Forward::template step_row<false>(piece, Multiplier<Real>(piece.gamma[t]), 0,
                                        s.k[t * kKeys + i], s.v + t * s.stride, found,
                                        found + s.stride, nullptr);
    }
    Real* row = s.grad_state + i * s.stride;
    for (int64_t t = piece.tokens - 1; t >= 0; --t) {
      undo_token(u, t, i, row, s);
      if (!u.p.grad_history) continue;
      Math::load_rows(some_rows(piece.history(u.p.grad_history, t), key + i, 1), s.grad_history, 0);
      for (int64_t j = 0; j < piece.values; j += Math::kWidth) {
        Math::store(row + j, Math::load(row + j) + Math::load(s.grad_history + j));
      }
    }
  }

  DK_INLINE static void undo_token(const Undo& u, int64_t t, int64_t i, Real* row,
                                   const Scratch& s) {
    const linear_attention::Problem& f = u.piece.p;
    const bool strict = f.strict;
    const bool decay_last = f.decay_last;
    const auto scale = static_cast<Real>(f.scale);
    const Multiplier<Real> gamma(u.piece.gamma[t]);
    const Vector q = Math::broadcast(scale * s.q[t * kKeys + i]);
    const Vector k = Math::broadcast(s.k[t * kKeys + i]);
    Vector grad_q{};
    Vector grad_k{};
    Vector grad_gamma{};
    for (int64_t j = 0, values = u.piece.values; j < values; j += Math::kWidth) {
      const int64_t at = t * s.stride + j;
      const Vector found = Math::load(s.found + at);
      const Vector v = Math::load(s.v + at);
      const Vector grad_o = Math::load(s.grad_o + at);
      const Vector unwritten = decay_last ? found : Forward::decayed(found, gamma);
      const Vector written = Math::multiply_add(k, v, unwritten);
      const Vector leaving = Math::load(row + j);
      const Vector after = decay_last ? Forward::decayed(leaving, gamma) : leaving;
      const Vector before = Math::multiply_add(q, grad_o, after);
      const Vector at_write = strict ? after : before;
      grad_q = Math::multiply_add(strict ? unwritten : written, grad_o, grad_q);
      grad_k = Math::multiply_add(at_write, v, grad_k);
      grad_gamma = decay_last ? Math::multiply_add(leaving, written, grad_gamma)
                              : Math::multiply_add(before, found, grad_gamma);
      Math::store(s.grad_v + at, Math::multiply_add(at_write, k, Math::load(s.grad_v + at)));
      Math::store(row + j, decay_last ? before : Forward::decayed(before, gamma));
    }
    const Real of_key = Math::sum(grad_k);
    s.grad_q[t * kKeys + i] = scale * Math::sum(grad_q) + (f.key_is_query ? of_key : 0);
    s.grad_k[t * kKeys + i] = of_key;
    if (u.grad_gamma != nullptr) u.grad_gamma[t] += Math::sum(grad_gamma);
  }
};

}  // namespace dk::linear_attention::backward
