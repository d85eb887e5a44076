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

template <auto kKernel>
void launch_tiles(const Problem& p, const Context& context, const TileWork& work, int threads) {
  const int64_t shared_bytes = kTileFixedBytes + int64_t{work.stages} * kTileStageBytes +
                               (work.sums == nullptr ? TileWork::sum_bytes(p.forward) : 0);
  cuda::launch<kKernel>(context, {work.blocks, threads, shared_bytes, /*overlap=*/true}, p, work,
                        make_sources(p, work));
}

}  // namespace dk::delta_rule::backward
