// Numbers that a preparing warp keeps for each token of its chunk, token t in lane t.
#pragma once

#include "ops/delta_rule/cuda/chunked/job.cuh"
#include "platform/cuda/tiles.cuh"

namespace dk::delta_rule::chunked {

__device__ __forceinline__ float of_token(float per_lane, int token) {
  return __shfl_sync(cuda::kAllLanes, per_lane, token);
}

// Gives lanes i and i + 16 the block's element (i, i).
__device__ __forceinline__ float diagonal(const cuda::Accumulator<16>& block) {
  const int lane = cuda::lane_index();
  const bool odd_row = lane / 4 % 2 != 0;
  const int holder = lane % 8 * 4 + lane % 8 / 2;
  const float top = __shfl_sync(cuda::kAllLanes, odd_row ? block.x[0][1] : block.x[0][0], holder);
  const float low = __shfl_sync(cuda::kAllLanes, odd_row ? block.x[1][3] : block.x[1][2], holder);
  return lane % 16 < 8 ? top : low;
}

// The factor that normalises the lane's token. It is 0 past the end, where eps may not keep it
// finite.
__device__ __forceinline__ float inverse_norm(const Problem& p, float squares, Chunk chunk) {
  return cuda::lane_index() < chunk.rows ? rsqrtf(squares + static_cast<float>(p.norm_eps)) : 0.0F;
}

}  // namespace dk::delta_rule::chunked
