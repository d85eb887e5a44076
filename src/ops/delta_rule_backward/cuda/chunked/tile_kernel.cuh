// The parts of the kernel that turns what the scans left into the gradients of q, k and the gates.
#pragma once

#include "ops/delta_rule_backward/cuda/chunked/tile_channel.cuh"
#include "ops/delta_rule_backward/cuda/chunked/tile_head.cuh"
#include "ops/delta_rule_backward/cuda/chunked/tile_keys.cuh"
#include "ops/delta_rule_backward/cuda/chunked/tile_stage.cuh"
#include "ops/delta_rule_backward/cuda/chunked/tile_tokens.cuh"
#include "ops/delta_rule_backward/cuda/chunked/tile_walk.cuh"
#include "platform/cuda/launch.cuh"

namespace dk::delta_rule::backward {

// Calls `launch.operator()<Gradients>(shape)` with the Gradients that the problem's gates need.
template <class Launch>
void launch_tiles(const Problem& p, const TileWork& work, int threads, Launch launch) {
  const int64_t shared_bytes = kTileFixedBytes + int64_t{work.stages} * kTileStageBytes +
                               (work.sums == nullptr ? TileWork::sum_bytes(p.forward) : 0);
  const cuda::LaunchShape shape = {work.blocks, threads, shared_bytes, /*overlap=*/true};
  if (!chunked::needs_channel_gates(p.forward)) {
    launch.template operator()<HeadGradients>(shape);
  } else if (p.forward.erase_per_channel) {
    launch.template operator()<ChannelGradients<true>>(shape);
  } else {
    launch.template operator()<ChannelGradients<false>>(shape);
  }
}

}  // namespace dk::delta_rule::backward
