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
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/kernel.h"
#include "ops/delta_rule/problem.h"

namespace dk::delta_rule::chunked {

inline constexpr int64_t kNever = INT64_MAX;
// Pieces start on a chunk boundary of every kernel.
inline constexpr int64_t kPieceAlignment = 32;

inline constexpr int kNarrowestSlice = 64;  // One warpgroup's value columns.
inline constexpr int kChainColumns = 16;    // Value columns a block of launch 2.

struct Piece {
  Sequence sequence;
  int64_t index = 0;
  int64_t count = 0;  // 0 if the slot has nothing to do
};

struct Schedule {
  int64_t span = kNever;
  int64_t anchors = 0;
  int64_t split_from = kNever;  // The shortest sequence that is split.
  int64_t hurry_from = kNever;  // The shortest that is scanned in the narrowest slices.
  // [anchor, head, V + K, K]: the transpose of N, then M. Chaining turns N into the state after the
  // piece.
  float* summaries = nullptr;

  [[nodiscard]] DK_INLINE bool splits() const { return split_from != kNever; }

  [[nodiscard]] DK_INLINE float* summary(const Problem& p, int64_t anchor, int64_t head) const {
    return summaries + (anchor * p.value_heads + head) * (p.value_dim + p.key_dim) * p.key_dim;
  }

  [[nodiscard]] DK_INLINE Piece piece(const Sequences& sequences, int64_t slot) const {
    const bool anchored = slot < anchors;
    const Sequence sequence = sequences[anchored ? owner(sequences, slot * span) : slot - anchors];
    const bool is_long = !sequence.padding && sequence.length >= span;
    if (!anchored) return {sequence, 0, is_long ? 0 : 1};
    if (!is_long) return {};
    const int64_t index = slot - ceil_div(sequence.batch * sequences.tokens + sequence.begin, span);
    const int64_t count = sequence.length >= split_from ? sequence.length / span : 1;
    return {sequence, index, index >= 0 && index < count ? count : 0};
  }

 private:
  // The last sequence that begins at or before `position`.
  static DK_INLINE int64_t owner(const Sequences& sequences, int64_t position) {
    if (!sequences.cu_seqlens) return position / sequences.tokens;
    int64_t low = 0;
    for (int64_t high = sequences.count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (sequences.boundary(middle) <= position ? low : high) = middle;
    }
    return low;
  }
};

// One build of a kernel, as the planner sees it. Times are nanoseconds a token in one block.
struct Variant {
  void (*launch)(const Problem&, const Context&, const Schedule&, bool summarises);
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
};

// The fastest plan that these variants allow. The narrowest comes first.
Plan make_plan(const Problem& p, const Context& context, std::span<const Variant> variants);

// What all chunked kernels ask of a problem. It may lack v, which is then zero, and o.
Verdict supports(const Problem& p, const Context& context);

// Whether the problem needs the kernels for per-channel gates, which also take all other gates.
bool needs_channel_gates(const Problem& p);

// Launch 2 of a split.
void chain_summaries(const Problem& p, const Context& context, const Schedule& schedule);

}  // namespace dk::delta_rule::chunked
