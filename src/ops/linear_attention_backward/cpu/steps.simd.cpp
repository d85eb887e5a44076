// The backward steps of the vector kernels. In the terms of linear_attention/cpu/chunk.h, with A
// the gradient of S', the scale folded into dO, and M = dO V^T * mask:
//
//   dQ = Diag(in) dO S^T + M K          dV = Diag(out) K A + (Q K^T * mask)^T dO
//   dK = Diag(out) V A^T + M^T Q        dS = a_0 .. a_C A + Q^T Diag(in) dO
//
// If the key is the query, M + M^T gives both of its parts in one product.
#include "ops/linear_attention/cpu/chunk.h"
#include "ops/linear_attention/cpu/vector_math.h"
#include "ops/linear_attention_backward/cpu/recurrent.h"
#include "ops/linear_attention_backward/cpu/rows.h"

namespace dk::linear_attention::backward::DK_ISA {
namespace {

using namespace linear_attention::DK_ISA;  // NOLINT(google-build-using-namespace)

// Both have zeros from `size` to the end of its vector.
float dot(const float* a, const float* b, int64_t size) {
  Floats even{};
  Floats odd{};
  int64_t i = 0;
  for (; i + kLanes < size; i += 2 * kLanes) {
    even = multiply_add(load(a + i), load(b + i), even);
    odd = multiply_add(load(a + i + kLanes), load(b + i + kLanes), odd);
  }
  if (i < size) even = multiply_add(load(a + i), load(b + i), even);
  return VectorMath::sum(even + odd);
}

// Turns the lower triangle M into M + M^T.
void add_transpose(Rows m, int64_t size) {
  for (int64_t row = 0; row < size; row += kLanes) {
    for (int64_t column = 0; column <= row; column += kLanes) {
      Floats block[kLanes];
      DK_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = load(m[row + i] + column);
      transpose(block);
      DK_UNROLL for (int i = 0; i < kLanes; ++i) {
        float* to = m[column + i] + row;
        store(to, column == row ? load(to) + block[i] : block[i]);
      }
    }
  }
}

class BackwardChunk : Chunk {
 public:
  BackwardChunk(const Extent& extent, cpu::Arena<float>& arena)
      : Chunk(extent, arena),
        pairs_(take_rows(arena, size.tokens, size.tokens)),
        masked_(take_rows(arena, size.tokens, size.tokens + kBlockRows)),
        grad_q_(take_rows(arena, size.tokens, lesser(size.keys, kTileKeys))),
        grad_k_(take_rows(arena, size.tokens, lesser(size.keys, kTileKeys))),
        grad_o_(take_rows(arena, size.tokens, size.values)),
        grad_v_(take_rows(arena, size.tokens, size.values)),
        grad_state_(take_rows(arena, lesser(size.keys, kTileKeys), size.values)),
        grad_in_(arena.take(size.tokens)),
        grad_out_(arena.take(size.tokens)) {}

  void undo(const Undo& u) {
    const Piece& piece = u.piece;
    const int64_t tokens = size.tokens;
    prepare(piece, /*with_mask=*/true);
    stage(piece.value_rows(piece.p.v), v);
    stage(piece.value_rows(u.p.grad_o), grad_o_);
    for (int64_t t = 0; t < tokens; ++t) grad_in_[t] = static_cast<float>(piece.p.scale);
    if (piece.p.scale != 1) scale_rows(grad_o_, grad_in_, tokens, width, grad_o_);
    for (int64_t t = 0; t < tokens; t += kLanes) {
      store(grad_in_ + t, Floats{});
      store(grad_out_ + t, Floats{});
    }
    if (is_present(u.grad_entering)) scale_rows(grad_o_, in, tokens, width, weighted);

    multiply({tokens, size.values, whole_vectors(tokens), plain(grad_o_), v, pairs_, false,
              Triangle::kLowerOut, /*right_transposed=*/true},
             upcoming);
    apply_mask(pairs_, piece.p.strict, 1, masked_);
    if (piece.p.key_is_query) add_transpose(masked_, tokens);
    for (int64_t key = 0; key < size.keys; key += kTileKeys) undo_tile(u, key);
    if (u.grad_gamma != nullptr) undo_decays(u);

    const bool has_part = is_present(u.grad_leaving);
    if (has_part) scale_rows(grad_v_, out, tokens, width, grad_v_);
    apply_mask(scores, piece.p.strict, 1, scores);
    multiply({tokens, tokens, width, transposed(scores), grad_o_, grad_v_, has_part,
              Triangle::kUpperLeft},
             upcoming);
    store_tile(u.grad_v, grad_v_.data, grad_v_.stride);
  }

 private:
  void undo_tile(const Undo& u, int64_t key) {
    const Piece& piece = u.piece;
    const int64_t tokens = size.tokens;
    const int64_t keys = lesser(kTileKeys, size.keys - key);
    const Tile q_result = some_columns(piece.key_rows(u.p.grad_q), key, keys);
    const Tile k_result = some_columns(piece.key_rows(u.p.grad_k), key, keys);
    look_ahead(piece, key, u.p.grad_o);
    upcoming.add(q_result);
    upcoming.add(k_result);
    add_scores(piece, key);

    // The parts that pass through the states.
    const bool enters = is_present(u.state);
    const bool leaves = is_present(u.grad_leaving);
    const Rows s = enters ? view_state(some_rows(u.state, key, keys), state) : Rows{};
    const Rows a = leaves ? view_state(some_rows(u.grad_leaving, key, keys), grad_state_) : Rows{};
    if (enters) read_back(grad_o_, s, keys, {q, in, grad_in_}, grad_q_);
    if (leaves) {
      read_back(v, a, keys, {k, out, grad_out_}, grad_k_);
      multiply({tokens, keys, width, plain(k), a, grad_v_, key > 0}, upcoming);
    }
    if (enters && leaves && u.grad_gamma != nullptr) {
      for (int64_t i = 0; i < keys; ++i) grad_total_ += dot(s[i], a[i], width);
    }
    if (is_present(u.grad_entering)) {
      update_state(leaves ? &a : nullptr, q, some_rows(u.grad_entering, key, keys));
    }

    // The parts within the chunk.
    const auto finish = [&](Left left, Triangle triangle, Rows right, Rows sum, bool adds,
                            const Tile& result) {
      multiply({tokens, tokens, whole_vectors(keys), left, right, sum, adds, triangle}, upcoming);
      store_tile(result, sum.data, sum.stride);
    };
    if (!piece.p.key_is_query) {
      finish(plain(masked_), Triangle::kLowerLeft, k, grad_q_, enters, q_result);
      finish(transposed(masked_), Triangle::kUpperLeft, q, grad_k_, leaves, k_result);
      return;
    }
    for (int64_t t = 0; enters && leaves && t < tokens; ++t) {
      for (int64_t i = 0; i < keys; i += kLanes) {
        store(grad_q_[t] + i, load(grad_q_[t] + i) + load(grad_k_[t] + i));
      }
    }
    finish(plain(masked_), Triangle::kNone, q, enters ? grad_q_ : grad_k_, enters || leaves,
           q_result);
  }

  // The queries with `in`, or the keys with `out`.
  struct Side {
    Rows rows;
    const float* factors;
    float* grad_factors;
  };

  // result = Diag(factors) values matrix^T. Adds to the gradients of the factors.
  void read_back(Rows values, Rows matrix, int64_t keys, const Side& side, Rows result) {
    multiply({size.tokens, size.values, whole_vectors(keys), plain(values), matrix, result, false,
              Triangle::kNone, /*right_transposed=*/true},
             upcoming);
    for (int64_t t = 0; t < size.tokens; ++t) {
      side.grad_factors[t] += dot(side.rows[t], result[t], keys);
    }
    scale_rows(result, side.factors, size.tokens, whole_vectors(keys), result);
  }

  // Reverses the running products, from a_C to a_0. Each term that is summed holds every decay on
  // its path but the one in question, so nothing is divided and nothing cancels.
  void undo_decays(const Undo& u) {
    const int64_t shift = u.piece.p.decay_last ? 1 : 0;
    float* grad_row = grad_out_;        // That of row t of the mask, where `out` is row C.
    double grad_product = grad_total_;  // That of a_0 .. a_t.
    for (int64_t t = size.tokens;; --t) {
      const double grad_gap =
          t == 0 ? grad_product : grad_product * in[t - 1] + dot(grad_row, mask[t - 1], t);
      if (t >= shift && t - shift < size.tokens) u.grad_gamma[t - shift] = grad_gap;
      if (t == 0) return;
      grad_product = grad_product * gaps[t] + grad_in_[t - 1];
      const Floats gap = broadcast(gaps[t]);
      for (int64_t s = 0; s < t; s += kLanes) {
        store(grad_row + s, multiply_add(load(scores[t - 1] + s), load(pairs_[t - 1] + s),
                                         gap * load(grad_row + s)));
      }
    }
  }

  Rows pairs_;   // dO V^T
  Rows masked_;  // M
  Rows grad_q_, grad_k_, grad_o_, grad_v_, grad_state_;
  float* grad_in_;
  float* grad_out_;
  double grad_total_ = 0;
};

size_t scratch_bytes(const Extent& most) {
  cpu::Arena<float> arena;
  const BackwardChunk chunk(most, arena);
  return arena.bytes();
}

void undo(const Undo& u, void* scratch) {
  cpu::Arena<float> arena{static_cast<float*>(scratch)};
  BackwardChunk(u.piece, arena).undo(u);
}

}  // namespace

constinit const Steps kChunkSteps = {linear_attention::DK_ISA::kChunkSteps, scratch_bytes, undo};
constinit const Steps kRecurrentSteps =
    Recurrent<VectorMath>::steps(linear_attention::DK_ISA::kRecurrentSteps);

}  // namespace dk::linear_attention::backward::DK_ISA
