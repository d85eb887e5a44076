// How the chunked kernels share a call among blocks.
//
// A block scans one piece of one sequence, for one head and one slice of the value columns. A short
// sequence is one piece. A long one may be split, exactly, since a piece acts on the state as
// S -> M S + N. That takes three launches:
//   1. the first piece is scanned in full, and each middle piece is summarised as M and N;
//   2. the summaries are chained, which gives the state at the start of every piece;
//   3. all other pieces are scanned from those states.
//
// Lengths are known only on the device. So an anchor lies on every `span`-th token of the call, and
// a sequence of m spans or more finds m anchors to run its pieces. Anchors come first in the grid,
// so long sequences start first. After them, each sequence has a slot that it uses if it is short.
//
// A backward pass runs two scans side by side. The second goes from the last token to the first,
// and numbers its pieces that way too. Their M is the transpose of the first scan's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/kernel.h"
#include "ops/delta_rule/problem.h"
#include "platform/cuda/relay.h"

namespace dk::delta_rule::chunked {

inline constexpr int64_t kNever = INT64_MAX;
inline constexpr int64_t kMaxCount = int64_t{1}
                                     << 30U;  // Tokens and blocks are counted in 32 bits.
// Pieces start on a chunk boundary of every kernel, and in a backward pass on a tile boundary.
inline constexpr int64_t kPieceAlignment = 32;
inline constexpr int kTileTokens = 64;

inline constexpr int kNarrowestSlice = 64;  // One warpgroup's value columns.
inline constexpr int kChainColumns = 16;    // Value columns a block of launch 2.

// One problem, or the two of a backward pass.
using Scans = std::span<const Problem>;

// What the scans of a backward pass leave for each tile of a sequence. See Sequences::first_tile.
struct Trail {
  static constexpr int kBlockBytes = 16 * 16 * 2;

  int64_t tiles = 0;
  // [scan, head, tile, V / 16, K / 16] blocks: the state with which each scan enters the tile.
  char* states = nullptr;
  // [head, tile, token, 2]: what multiplies q, and k. Only if they are normalised.
  float* norms = nullptr;

  static DK_INLINE int key_blocks(const Problem& p) {
    return ceil_div(static_cast<int>(p.key_dim), 16);
  }
  static DK_INLINE int64_t state_bytes(const Problem& p) {
    return ceil_div<int64_t>(p.value_dim, 16) * key_blocks(p) * kBlockBytes;
  }
  [[nodiscard]] DK_INLINE char* state(const Problem& p, int scan, int head, int64_t tile) const {
    return states + ((scan * p.value_heads + head) * tiles + tile) * state_bytes(p);
  }
  [[nodiscard]] DK_INLINE float* norms_of(int head, int64_t tile) const {
    return norms + (head * tiles + tile) * kTileTokens * 2;
  }
};

// The `mix` tile of each chunk of 16 tokens, where a launch of their own works them out.
struct Mixes {
  static constexpr int kTokens = 16;
  static constexpr int kBytes = 2048;

  int64_t tiles = 0;     // See Sequences::first_tile.
  char* data = nullptr;  // [head, tile]

  [[nodiscard]] DK_INLINE char* at(int head, int64_t tile) const {
    return data + (head * tiles + tile) * kBytes;
  }
};

// Wide scans with gates per channel have no registers to spare for a relay, nor would it pay there.
DK_INLINE constexpr bool can_relay(bool per_channel, int columns) {
  return !per_channel || columns == kNarrowestSlice;
}

struct Piece {
  Sequence sequence;
  int64_t number = 0;  // Of the sequence.
  int64_t index = 0;
  int64_t count = 0;  // 0 if the slot has nothing to do
};

struct Schedule {
  int scans = 1;
  int64_t span = kNever;
  int64_t anchors = 0;
  int64_t split_from = kNever;  // The shortest sequence that is split.
  int64_t hurry_from = kNever;  // The shortest that is scanned in the narrowest slices.
  // [scan, anchor, head, V + K, K]: the transpose of N, then M. Chaining turns N into the state
  // after the piece.
  float* summaries = nullptr;
  Trail trail;
  Mixes mixes;
  // Both or neither, for a Hopper kernel that splits nothing. It then does not wait for the kernel
  // before it, but for each tile of `inputs`. It counts `outputs` down by the elements it writes,
  // with a sequence's last tile taken as whole.
  cuda::Relay inputs, outputs;

  [[nodiscard]] DK_INLINE bool splits() const { return split_from != kNever; }

  [[nodiscard]] DK_INLINE float* summary(const Problem& p, int64_t scan, int64_t anchor,
                                         int64_t head) const {
    const int64_t index = (scan * anchors + anchor) * p.value_heads + head;
    return summaries + index * (p.value_dim + p.key_dim) * p.key_dim;
  }

  [[nodiscard]] DK_INLINE Piece piece(const Sequences& sequences, int64_t slot) const {
    const bool anchored = slot < anchors;
    const int64_t number = anchored ? sequences.sequence_of_token(slot * span) : slot - anchors;
    const Sequence sequence = sequences[number];
    const bool is_long = !sequence.padding && sequence.length >= span;
    if (!anchored) return {sequence, number, 0, is_long ? 0 : 1};
    if (!is_long) return {};
    const int64_t index = slot - ceil_div(sequence.batch * sequences.tokens + sequence.begin, span);
    const int64_t count = sequence.length >= split_from ? sequence.length / span : 1;
    return {sequence, number, index, index >= 0 && index < count ? count : 0};
  }
};

// One build of a kernel, as the planner sees it. Times are nanoseconds a token in one block.
struct Variant {
  void (*launch)(Scans, const Context&, const Schedule&, bool summarises);
  int columns;  // Value columns a block.
  float scan_time;
  float summary_time;
  bool narrows_freely = false;  // It scans the narrowest slices as fast as the narrowest variant.
};

struct Plan {
  Schedule schedule;
  const Variant* summary = nullptr;  // Only if the schedule splits.
  const Variant* scan = nullptr;
  size_t workspace_bytes = 0;
  float time = 0;  // Nanoseconds, if one sequence of a packed call has all the tokens.
};

// The fastest plan that these variants allow. The narrowest comes first.
Plan make_plan(Scans scans, const Context& context, std::span<const Variant> variants);

// The plan that scans each sequence whole, with all blocks at once.
Plan whole_plan(const Problem& p, const Variant& variant);

// The Hopper kernel's builds for the problem's gates.
std::span<const Variant> hopper_variants(const Problem& p);

// The summaries take the start of the workspace. Only the last launch writes a state.
void run_plan(Scans scans, const Context& context, Plan plan);

// What all chunked kernels ask of a problem. It may lack v, which is then zero, and o.
Verdict supports(const Problem& p, const Context& context);

// What the Hopper kernels ask besides.
Verdict hopper_supports(const Problem& p, const Context& context);

// Whether a gate can be read four channels at a time.
bool has_aligned_gate(const View<4>& gate, bool per_channel);

// Whether the problem needs the kernels for per-channel gates, which also take all other gates.
bool needs_channel_gates(const Problem& p);

// Launch 2 of a split.
void chain_summaries(const Problem& p, const Context& context, const Schedule& schedule);

}  // namespace dk::delta_rule::chunked
