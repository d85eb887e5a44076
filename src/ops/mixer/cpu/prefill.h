// A group's long sequence. Each of the rule's chunks is convolved just before it and normalised
// just after it, so no activation leaves the cache. Only *.simd.cpp files may include this.
#pragma once

#include "ops/delta_rule/cpu/chunk.h"
#include "ops/mixer/cpu/norm.h"
#include "ops/mixer/cpu/rows.h"

namespace dk::mixer::DK_ISA {

namespace rule = delta_rule::DK_ISA;

DK_INLINE bool may_prefill(const Problem& p) { return p.rule.sequences.tokens > longest_step(p); }

class Prefill {
 public:
  // The floats of one state, with its padding.
  static DK_INLINE int64_t state_size(const Problem& p) {
    return round_up(p.rule.key_dim, kLanes) * round_up(p.rule.value_dim, rule::kPanel);
  }

  // The floats of `scratch`.
  static DK_INLINE int64_t scratch_size(const Problem& p) {
    cpu::Arena<float> arena;
    const rule::Chunk unused(p.rule, p.rule.value_dim, arena);
    return arena.used;
  }

  // `states` has room for one for each member. `scratch` is used only within `run`.
  DK_INLINE Prefill(const Problem& p, float* states, cpu::Arena<float> scratch)
      : p_(p), states_(states), chunk_(p.rule, p.rule.value_dim, scratch) {}

  // These two take [K, V] tiles.
  void load_state(int64_t member, const cpu::Tile& from) const {
    rule::load_panels(from, chunk_, panels(member));
  }
  void store_state(int64_t member, const cpu::Tile& to) const {
    rule::store_panels(to, chunk_, panels(member));
  }

  // Takes the states and the history through the turn's tokens from `begin` to `end`.
  void run(const Turn& turn, int64_t group, int64_t begin, int64_t end, const Channels& channels,
           const Norm& norm) {
    // No load sets all padding.
    if (p_.rule.value_dim < chunk_.width)
      memset(chunk_.readers, 0, scratch_size(p_) * sizeof(float));
    delta_rule::Problem staged = p_.rule;  // One chunk, as a sequence of its own
    Upcoming upcoming;
    for (int64_t t = begin; t < end; t += rule::kChunk) {
      const int64_t count = lesser(rule::kChunk, end - t);
      channels.take(turn, t, count);
      float* q = channels.convolve(count);
      const auto rows_at = [&](int64_t at) {
        return View<4>{q + at, DK_FLOAT32, {0, channels.row_size(), 0, 1}};
      };
      staged.q = rows_at(0);
      staged.k = rows_at(channels.keys);
      staged.g.data = HeadRows{turn, 0, t, count}.of(p_.rule.g, 1).data;
      staged.beta.data = HeadRows{turn, 0, t, count}.of(p_.rule.beta, 1).data;
      for (int64_t member = 0; member < p_.members; ++member) {
        const int64_t head = p_.value_head(group, member);
        staged.v = rows_at(2 * channels.keys + member * channels.values);
        chunk_.prepare(staged, {.head = head, .columns = p_.rule.value_dim}, 0, count);
        const HeadRows next = {turn, head, t + count,
                               lesser(rule::kChunk, turn.length - t - count)};
        list_tensors(next, member, channels, upcoming);
        rule::advance_panels(chunk_, panels(member), upcoming);
        norm.emit({turn, head, t, count}, chunk_.sums + chunk_.width, 2 * chunk_.width);
      }
      channels.shift(count);
    }
  }

 private:
  void list_tensors(const HeadRows& next, int64_t member, const Channels& channels,
                    Upcoming& upcoming) const {
    upcoming.clear();
    if (next.count == 0) return;
    upcoming.add(next.of(p_.rule.o, p_.rule.value_dim));
    upcoming.add(next.of(p_.z, p_.rule.value_dim));
    upcoming.add(next.of(p_.rule.g, p_.entry.decay_size));
    upcoming.add(next.of(p_.rule.beta, 1));
    channels.list_inputs(next.turn, next.t, next.count, member, upcoming);
  }

  [[nodiscard]] DK_INLINE float* panels(int64_t member) const {
    return states_ + member * state_size(p_);
  }

  const Problem& p_;
  float* states_;
  rule::Chunk chunk_;
};

}  // namespace dk::mixer::DK_ISA
