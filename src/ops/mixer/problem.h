// A validated call of the mixer or of its commit. deltakern/mixer.h has the formula.
#pragma once

#include <cstdint>

#include "core/view.h"
#include "deltakern/mixer.h"
#include "ops/delta_rule/problem.h"

namespace dk::mixer {

// Work is shared out by groups: a key head and its value heads, the "members". A group's channels
// are numbered q, k, then each member's v.
//
// A journal has an entry for each group and token, with what the token did to each member's state,
// S <- Diag(decay) S + key update^T, and the group's channels of qkv. This is where they lie.
struct EntryLayout {
  EntryLayout() = default;
  EntryLayout(int64_t members, int64_t key_dim, int64_t value_dim, bool decay_per_channel)
      : decay_size(decay_per_channel ? key_dim : 1),
        updates(key_dim),
        inputs(updates + members * value_dim),
        decays(inputs + 2 * key_dim + members * value_dim),
        count(decays + members * decay_size),
        width(round_up<int64_t>(count + 1, 4)) {}

  int64_t decay_size = 0;
  int64_t updates = 0;  // The key comes first.
  int64_t inputs = 0;
  int64_t decays = 0;
  int64_t count = 0;  // In the first entry: how many are in use. Each group keeps its own.
  int64_t width = 0;
};

struct Checkpoints {
  int64_t per_sequence = 0;  // P
  int64_t pool_slots = 0;
  View<2> positions, slots;
  View<4> state;
  View<3> conv_state;
};

// Set by the rows that compose other ops, for their last launch. Sequences of more than `limit`
// tokens already have their outputs. Their recurrent states wait in row n of `staged`, which has
// the pool's layout and, on a GPU, dtype. They are still to be stored, as are their histories.
struct Handover {
  static constexpr int64_t kNone = INT64_MAX;
  int64_t limit = kNone;
  View<4> staged;

  DK_INLINE explicit operator bool() const { return limit != kNone; }
};

// Plain data, so it can be a CUDA kernel argument.
struct Problem {
  dk_device device = {};
  // Sequences, sizes, gates and options. It has no q, k and v, its o is y, and both of its states
  // are the pool.
  delta_rule::Problem rule;
  int64_t members = 0;  // Hv / Hk
  int64_t width = 0;    // W >= 1
  int64_t columns = 0;  // S >= W - 1; W - 1 without states

  View<3> qkv;          // [batch, token, channel]
  View<4> z;            // [batch, token, head, channel]
  View<2> conv_weight;  // [channel, tap]
  View<1> conv_bias, norm_weight;
  View<3> conv_state;  // [slot, channel, column]
  double eps = 0;
  double weight_shift = 0;
  dk_norm_gate norm_gate = DK_NORM_GATE_SILU;

  View<4> journal;       // [slot, group, entry, element]
  int64_t capacity = 0;  // L >= 1; 0 without a journal
  EntryLayout entry;
  View<1> rejected;
  bool commits = false;  // A commit: there are no tokens, and every journal is emptied.

  View<2> token_slots;
  int64_t slots_per_sequence = 0;  // P of token_slots
  Checkpoints checkpoints;
  Handover handover;

  [[nodiscard]] DK_INLINE int64_t channels() const { return rule.key_heads * group_channels(); }
  [[nodiscard]] DK_INLINE int64_t group_channels() const {
    return 2 * rule.key_dim + members * rule.value_dim;
  }

  [[nodiscard]] DK_INLINE int64_t value_head(int64_t group, int64_t member) const {
    return rule.tiled_heads ? member * rule.key_heads + group : group * members + member;
  }

  // Where a group's channel `c` lies in qkv.
  [[nodiscard]] DK_INLINE int64_t channel(int64_t group, int64_t c) const {
    const int64_t keys = rule.key_dim;
    const int64_t values = rule.value_dim;
    if (c < 2 * keys) return (c / keys * rule.key_heads + group) * keys + c % keys;
    c -= 2 * keys;
    return 2 * rule.key_heads * keys + value_head(group, c / values) * values + c % values;
  }
};

// The only validation of the two ops. These throw Error.
Problem validate(const dk_mixer_args& args);
Problem validate_commit(const dk_mixer_commit_args& args);

// The checked body of dk_mixer_journal_width.
int64_t journal_width(int64_t key_heads, int64_t value_heads, int64_t key_dim, int64_t value_dim,
                      bool decay_per_channel);

}  // namespace dk::mixer
