// Numbers that a preparing warp keeps for each token of its chunk, token t in lane t.
#pragma once

#include "ops/delta_rule/cuda/chunked/job.cuh"
#include "platform/cuda/tiles.cuh"

namespace dk::delta_rule::chunked {

__device__ __forceinline__ float of_token(float per_lane, int token) {
  return __shfl_sync(cuda::kAllLanes, per_lane, token);
}

// In base 2. It already clears the state, and differences of sums must not meet infinity.
inline constexpr float kLeastLogDecay = -160.0F;

// The sum from lane 0 to this one, for the first kLanes lanes.
template <int kLanes>
__device__ __forceinline__ float running_sum(float x) {
  const int lane = cuda::fresh_lane();
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const float earlier = __shfl_up_sync(cuda::kAllLanes, x, distance);
    if (lane >= distance) x += earlier;
  }
  return x;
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
  return cuda::lane_index() < chunk.rows ? rsqrtf(squares + static_cast<float>(p.qk_eps)) : 0.0F;
}

// Leaves the factors of the lane's token in the Trail.
__device__ __forceinline__ void leave_norms(const Job& job, Chunk chunk, float q_factor,
                                            float k_factor) {
  const int lane = cuda::fresh_lane();
  if (job.norms == nullptr || lane >= chunk.rows) return;
  reinterpret_cast<float2*>(job.norms)[chunk.token + lane] = {q_factor, k_factor};
}

}  // namespace dk::delta_rule::chunked
