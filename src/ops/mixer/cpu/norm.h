// The gated norm, from rows of the rule's output to y. Only *.simd.cpp files may include this.
#pragma once

#include "ops/mixer/cpu/channels.h"

namespace dk::mixer::DK_ISA {

// `count` tokens of a value head, from the turn's token t.
struct HeadRows {
  const Turn& turn;
  int64_t head, t, count;

  [[nodiscard]] DK_INLINE cpu::Tile of(const View<4>& view, int64_t channels) const {
    return cpu::tile_at(view, view.offset(turn.batch, turn.begin + t, head),
                        {count, view.stride[1]}, {channels, view.stride[3]});
  }
};

class Norm {
 public:
  DK_INLINE Norm(const Problem& p, int64_t most_tokens, cpu::Arena<float>& arena)
      : p_(p),
        values_(round_up(p.rule.value_dim, kLanes)),
        weight_(arena.take(values_)),
        gates_(arena.take(round_up(most_tokens * values_, kSpan * kLanes))) {}

  void load_weight() const {
    const View<1>& weight = p_.norm_weight;
    if (weight) {
      load_tile(cpu::tile_at(weight, 0, {}, {p_.rule.value_dim, weight.stride[0]}), weight_, 0);
    }
    const auto shift = static_cast<float>(p_.weight_shift);
    for (int64_t j = 0; j < values_; j += kLanes) {
      store(weight_ + j, weight ? load(weight_ + j) + shift : broadcast(1));
    }
  }

  // The rows of `o` are `stride` apart, and padded with zeros to whole vectors.
  void emit(const HeadRows& rows, const float* o, int64_t stride) const {
    const int64_t values = values_;
    load_tile(rows.of(p_.z, p_.rule.value_dim), gates_, values);
    activate(rows.count * values);
    float* y = gates_;
    for (int64_t t = 0; t < rows.count; ++t, o += stride, y += values) {
      Floats squares = {};
      for (int64_t j = 0; j < values; j += kLanes) {
        squares = multiply_add(load(o + j), load(o + j), squares);
      }
      const float mean = sum_lanes(squares, squares).first / static_cast<float>(p_.rule.value_dim);
      const float factor = 1 / __builtin_sqrtf(mean + static_cast<float>(p_.eps));
      for (int64_t j = 0; j < values; j += kLanes) {
        store(y + j, load(o + j) * factor * load(weight_ + j) * load(y + j));
      }
    }
    store_tile(rows.of(p_.rule.o, p_.rule.value_dim), gates_, values);
  }

 private:
  static constexpr int kSpan = 4;  // Vectors that are activated side by side

  DK_INLINE void activate(int64_t size) const {
    for (int64_t j = size; j % (kSpan * kLanes) != 0; j += kLanes) store(gates_ + j, Floats{});
    const bool silu = p_.norm_gate == DK_NORM_GATE_SILU;
    for (float* z = gates_; z < gates_ + size; z += kSpan * kLanes) {
      Floats powers[kSpan];
      DK_UNROLL for (int i = 0; i < kSpan; ++i) powers[i] = -load(z + i * kLanes);
      exp_each(powers);
      DK_UNROLL for (int i = 0; i < kSpan; ++i) {
        store(z + i * kLanes, (silu ? load(z + i * kLanes) : broadcast(1)) / (1.0F + powers[i]));
      }
    }
  }

  const Problem& p_;
  int64_t values_;
  float* weight_;
  float* gates_;  // Rows of z, which become those of y
};

}  // namespace dk::mixer::DK_ISA
