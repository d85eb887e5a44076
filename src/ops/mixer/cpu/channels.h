// A group's channels of qkv, from the convolution's history to its output.
// Only *.simd.cpp files may include this.
#pragma once

#include "ops/mixer/turn.h"
#include "platform/cpu/simd_math.h"
#include "platform/cpu/tasks.h"
#include "platform/cpu/tile.h"
#include "platform/cpu/upcoming.h"

namespace dk::mixer::DK_ISA {

using namespace cpu::DK_ISA;  // NOLINT(google-build-using-namespace)

DK_INLINE cpu::Tile float_row(float* data, int64_t size) {
  return {data, DK_FLOAT32, {}, {size, 1}};
}

// A row holds q, k and each member's v, all padded with zeros to whole vectors.
class Channels {
 public:
  DK_INLINE Channels(const Problem& p, int64_t most_tokens, cpu::Arena<float>& arena)
      : keys(round_up(p.rule.key_dim, kLanes)),
        values(round_up(p.rule.value_dim, kLanes)),
        p_(p),
        size_(round_up(2 * keys + p.members * values, kSpan * kLanes)),
        rows_(p.columns + most_tokens),
        window_(arena.take(rows_ * size_)),
        taps_(arena.take((p.width + 1) * size_)) {}

  // Zeroes the padding at the end of each row, which no load sets.
  void clear() const {
    for (int64_t at = 2 * keys + p_.members * values; at < size_; at += kLanes) {
      for (int64_t i = 0; i < rows_; ++i) store(window_ + i * size_ + at, Floats{});
      for (int64_t i = 0; i <= p_.width; ++i) store(taps_ + i * size_ + at, Floats{});
    }
  }

  // Loads the history that a turn starts from, and the weights if it will need them.
  void start(const Turn& turn, int64_t group) {
    group_ = group;
    if (turn.read_slot == kNoSlot) memset(window_, 0, p_.columns * size_ * sizeof(float));
    each_head([&](int64_t /*c*/, int64_t channel, int64_t at, int64_t size) {
      if (turn.read_slot != kNoSlot) {
        load_tile(history(p_.conv_state, turn.read_slot, channel, size), window_ + at, size_);
      }
      if (turn.length == 0) return;
      const View<2>& weight = p_.conv_weight;
      const View<1>& bias = p_.conv_bias;
      load_tile(cpu::tile_at(weight, weight.offset(channel), {p_.width, weight.stride[1]},
                             {size, weight.stride[0]}),
                taps_ + at, size_);
      if (!bias) return;
      load_tile(cpu::tile_at(bias, bias.offset(channel), {}, {size, bias.stride[0]}),
                taps_ + p_.width * size_ + at, 0);
    });
    for (int64_t e = greater<int64_t>(turn.pending - p_.columns, 0); e < turn.pending; ++e) {
      float* inputs = p_.journal.pointer<float>(turn.read_slot, group, e) + p_.entry.inputs;
      each_head([&](int64_t c, int64_t /*channel*/, int64_t at, int64_t size) {
        load_tile(float_row(inputs + c, size), newest() + at, 0);
      });
      shift(1);
    }
  }

  // Puts `count` tokens from t behind the history, and the first in the journal's `entry` if there
  // is one.
  void take(const Turn& turn, int64_t t, int64_t count, float* entry = nullptr) const {
    each_head([&](int64_t c, int64_t channel, int64_t at, int64_t size) {
      load_tile(inputs(turn, t, count, channel, size), newest() + at, size_);
      if (entry != nullptr)
        memcpy(entry + p_.entry.inputs + c, newest() + at, size * sizeof(float));
    });
  }

  // Lists a member's share of what `take` will read.
  void list_inputs(const Turn& turn, int64_t t, int64_t count, int64_t member,
                   Upcoming& upcoming) const {
    int64_t head = 0;
    each_head([&](int64_t /*c*/, int64_t channel, int64_t /*at*/, int64_t size) {
      if (head++ % p_.members == member) upcoming.add(inputs(turn, t, count, channel, size));
    });
  }

  // The q, k and v of the tokens that were taken, before they are normalised, in rows that last
  // until `shift`. Each replaces the oldest input, which no later token needs.
  [[nodiscard]] float* convolve(int64_t count) const {
    for (int64_t at = 0; at < size_; at += kSpan * kLanes) {
      for (int64_t t = 0; t < count; ++t) convolve_span(taps_ + at, window_ + t * size_ + at);
    }
    return window_;
  }

  // The tokens that were taken become history.
  DK_INLINE void shift(int64_t count) const {
    memmove(window_, window_ + count * size_, p_.columns * size_ * sizeof(float));
  }

  [[nodiscard]] DK_INLINE int64_t row_size() const { return size_; }

  void store_history(const View<3>& pool, int64_t slot) const {
    each_head([&](int64_t /*c*/, int64_t channel, int64_t at, int64_t size) {
      store_tile(history(pool, slot, channel, size), window_ + at, size_);
    });
  }

  int64_t keys, values;  // K and V, padded

 private:
  static constexpr int kSpan = 8;  // Vectors that are activated side by side

  template <class T>
  static DK_INLINE Floats rounded_to(Floats x) {
    T narrow[kLanes];
    store(narrow, x);
    return load(narrow);
  }

  DK_INLINE void convolve_span(const float* taps, float* oldest) const {
    const int64_t size = size_;
    const int64_t width = p_.width;
    const float* inputs = oldest + (p_.columns + 1 - width) * size;
    Floats x[kSpan] = {};
    if (p_.conv_bias) {
      DK_UNROLL for (int i = 0; i < kSpan; ++i) x[i] = load(taps + width * size + i * kLanes);
    }
    for (int64_t tap = 0; tap < width * size; tap += size) {
      DK_UNROLL for (int i = 0; i < kSpan; ++i) {
        x[i] = multiply_add(load(taps + tap + i * kLanes), load(inputs + tap + i * kLanes), x[i]);
      }
    }
    silu_each(x);
    if (p_.qkv.dtype == DK_BFLOAT16) {
      DK_UNROLL for (Floats& vector : x) vector = rounded_to<BFloat16>(vector);
    } else if (p_.qkv.dtype == DK_FLOAT16) {
      DK_UNROLL for (Floats& vector : x) vector = rounded_to<Float16>(vector);
    }
    DK_UNROLL for (int i = 0; i < kSpan; ++i) store(oldest + i * kLanes, x[i]);
  }

  [[nodiscard]] DK_INLINE cpu::Tile inputs(const Turn& turn, int64_t t, int64_t count,
                                           int64_t channel, int64_t size) const {
    const View<3>& qkv = p_.qkv;
    return cpu::tile_at(qkv, qkv.offset(turn.batch, turn.begin + t, channel),
                        {count, qkv.stride[1]}, {size, qkv.stride[2]});
  }

  // Gives each head's place in the group, in qkv and in a row, and its size.
  template <class Visit>
  DK_INLINE void each_head(const Visit& visit) const {
    for (int64_t head = 0, c = 0, at = 0; head < 2 + p_.members; ++head) {
      const int64_t size = head < 2 ? p_.rule.key_dim : p_.rule.value_dim;
      visit(c, p_.channel(group_, c), at, size);
      c += size;
      at += head < 2 ? keys : values;
    }
  }

  [[nodiscard]] DK_INLINE cpu::Tile history(const View<3>& pool, int64_t slot, int64_t channel,
                                            int64_t size) const {
    return cpu::tile_at(pool, pool.offset(slot, channel), {p_.columns, pool.stride[2]},
                        {size, pool.stride[1]});
  }

  [[nodiscard]] DK_INLINE float* newest() const { return window_ + p_.columns * size_; }

  const Problem& p_;
  int64_t size_, rows_;
  float* window_;  // The S inputs of the history, then the tokens that were taken
  float* taps_;    // The W weights, then the bias
  int64_t group_ = 0;
};

}  // namespace dk::mixer::DK_ISA
