// What the host tells the chunked tensor-core kernels, forward and backward.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "core/kernel.h"
#include "ops/linear_attention/problem.h"
#include "platform/cuda/box.h"

namespace dk::linear_attention::chunked {

inline constexpr int kPanelColumns = 64;

// A chunk's tokens, and also the most channels that a block takes of keys or of outputs.
inline constexpr int kPortableChunk = 64;
inline constexpr int kHopperChunk = 128;

// The tensors that kernels read. The last two are the checkpoints, in bf16 and indexed
// [chunk, key channel, head, value channel]: the state that enters each chunk, and the gradient of
// the one that leaves it. Those that are zero by definition are neither written nor read.
enum Source { kQ, kK, kV, kGradO, kStates, kGradients, kSourceCount };

// The state's scan, or its gradient's from the last token to the first.
struct Scan {
  View<4> from, to;  // [sequence, head, key channel, value channel]; either may be absent.
};

// Blocks that scan and attend at once may share a sequence. Each scans from the first token, which
// is quick, and attends only in its own piece. So later pieces are shorter.
struct Pieces {
  static constexpr int kMost = 4;

  // `scan_cost` is the time to scan a chunk, over that to attend as well.
  Pieces(int count, float scan_cost);

  [[nodiscard]] DK_INLINE int boundary(int piece, int chunks) const {
    return piece == count ? chunks : static_cast<int>(begins[piece] * static_cast<float>(chunks));
  }

  int count;
  float begins[kMost] = {};  // As fractions of the sequence
};

struct Job {
  // Sets up the forward call. Its checkpoints begin the workspace.
  Job(const Problem& p, const Context& context, int chunk_tokens);

  // Makes it the backward call, with a second set of checkpoints after the first.
  void add_reverse(const View<4>& grad_o, const Scan& scan, const View<4>& grad_v);

  [[nodiscard]] size_t checkpoint_bytes() const;

  // Whether anything reads what a scan would leave.
  [[nodiscard]] bool needs_scan(bool reverse) const;

  Problem p;
  cuda::BoxedTensor sources[kSourceCount] = {};
  Scan scans[2];  // Forward, reverse
  Pieces pieces = {1, 0};
  bool is_backward = false;
  View<4> out;  // o, or v's gradient
  int out_heads;
  int heads, keys, values;
  int chunk;
  int chunks;  // Sequences::tile_count
  float scale;
  int32_t* error_flag;
};

// `others` are further tensors that must have the layout of q.
Verdict supports(const Problem& p, std::initializer_list<View<4>> others);
// Narrows the portable kernel's verdict.
Verdict on_hopper(Verdict portable, const Problem& p, const Context& context,
                  const View<4>& grad_o);

// What one platform has built. `scan` leaves checkpoints, from which `attend` makes the outputs.
struct Build {
  int chunk;
  void (*scan)(const Job&, const Context&);
  void (*attend)(const Job&, const Context&);
  void (*scan_and_attend)(const Job&, const Context&);  // Optional; for K <= chunk.
};

extern const Build kPortableBuild;
extern const Build kHopperBuild;

}  // namespace dk::linear_attention::chunked
