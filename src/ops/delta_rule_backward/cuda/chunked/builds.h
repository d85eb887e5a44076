// The backward pass on tensor cores, and its builds. With the forward's names, u = beta r:
//   1. Two scans run side by side: the state's, which leaves r, and its gradient's, which leaves
//      the gradient of r. Both leave what they hold at each tile of 64 tokens.
//   2. Given those, tiles are independent and need no solve. They give the gradients of q, k and
//      the gates.
//   3. Small kernels finish the gradients of v and write, and of a_log and dt_bias.
#pragma once

#include "ops/delta_rule/cuda/chunked/builds.h"
#include "ops/delta_rule_backward/problem.h"

namespace dk::delta_rule::backward {

using chunked::Gates;
using chunked::kTileTokens;
using chunked::Scans;
using chunked::Schedule;
using chunked::Trail;

inline constexpr int kBlockKeys = 128;  // Step 2 takes wider keys in blocks of this size.

// What step 2 works with. The gradient of r waits in grad_v.
struct TileWork {
  Trail trail;
  View<4> residuals;
  // [head, tile, channel of g, 2]: a tile's share of the gradients of dt_bias and a_log, if needed.
  float* shares = nullptr;
  int blocks = 0;
  int stages = 0;
  // Each block sums the gradients of q and k here. Null if shared memory has room for that.
  float* sums = nullptr;

  static DK_INLINE int64_t sum_bytes(const delta_rule::Problem& p) {
    return round_up<int64_t>(p.key_dim, kBlockKeys) * kTileTokens * 2 * 4;
  }
  static DK_INLINE int64_t share_channels(const delta_rule::Problem& p) {
    return p.g_per_channel ? p.key_dim : 1;
  }
  [[nodiscard]] DK_INLINE float* shares_of(const delta_rule::Problem& p, int head,
                                           int64_t tile) const {
    return shares + (head * trail.tiles + tile) * share_channels(p) * 2;
  }
};

// How step 2 spends shared memory.
inline constexpr int kTileFixedBytes = 33 * 1024;
inline constexpr int kTileStageBytes = 56 * 1024;
inline constexpr int kMostTilesPerBlock = 64;

template <Gates kGates>
void launch_portable_scans(Scans scans, const Context& context, const Schedule& schedule,
                           bool summarises);

template <Gates kGates, int kValues>
void launch_hopper_scans(Scans scans, const Context& context, const Schedule& schedule,
                         bool summarises);

void launch_portable_tiles(const Problem& p, const Context& context, const TileWork& work);
void launch_hopper_tiles(const Problem& p, const Context& context, const TileWork& work);

void finish_write(const Problem& p, const Context& context);
void finish_decay_parameters(const Problem& p, const Context& context, const TileWork& work);

}  // namespace dk::delta_rule::backward
