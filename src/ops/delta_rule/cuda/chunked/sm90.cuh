// The chunked kernels' platform for Hopper: TMA and wgmma, with K = 128.
#pragma once

#include "ops/delta_rule/cuda/chunked/pipeline.cuh"
#include "platform/cuda/sm90_tiles.cuh"

namespace dk::delta_rule::chunked {

template <class S>
class Hopper {
 public:
  using Mma = cuda::WarpgroupMma;
  static_assert(S::kMaxStages % 4 == 0, "each role is made of whole warpgroups");

  explicit Hopper(const Problem& p)
      : q_(cuda::make_tensor_map(boxed_keys(p, p.q, S::kTokens))),
        k_(cuda::make_tensor_map(boxed_keys(p, p.k, S::kTokens))),
        v_(cuda::make_tensor_map(boxed_values(p, S::kTokens))) {}

  // Four warpgroups start with 128 registers each, too few to scan.
  static __device__ __forceinline__ void become_preparer() {
    if constexpr (S::kThreads == 512) cuda::shrink_registers<kPreparerRegisters>();
  }
  static __device__ __forceinline__ void become_scanner() {
    if constexpr (S::kThreads == 512) cuda::grow_registers<256 - kPreparerRegisters>();
  }

  static __device__ __forceinline__ void publish_tiles() { cuda::fence_async_proxy(); }

  __device__ __forceinline__ void start_keys(const Problem& /*p*/, const Job& job, Chunk chunk,
                                             Stage<S>& stage, cuda::Barrier& loaded) const {
    if (cuda::lane_index() != 0) return;
    cuda::arrive_expecting(loaded, 2 * sizeof(stage.q) + (job.transition ? 0 : sizeof(stage.v)));
    const cuda::BoxOrigin origin = {job.batch, job.begin + chunk.token, job.key_head, 0};
    load(stage.k(), k_, origin, loaded);
    load(stage.q, q_, origin, loaded);
  }

  __device__ __forceinline__ void start_values(const Problem& /*p*/, const Job& job, Chunk chunk,
                                               Stage<S>& stage, cuda::Barrier& loaded) const {
    if (cuda::lane_index() != 0 || job.transition) return;
    load(stage.v, v_, {job.batch, job.begin + chunk.token, job.head, job.column}, loaded);
  }

  static __device__ __forceinline__ void finish_loads(const Job& job, Chunk chunk, Stage<S>& stage,
                                                      cuda::Barrier& loaded, uint32_t parity) {
    loaded.wait(parity);
    if (job.transition) zero_from(stage.v, 0);
    if (chunk.rows == S::kTokens) return;
    // The rest of the box is the next sequence's, and may hold anything.
    zero_from(stage.q, chunk.rows);
    zero_from(stage.k(), chunk.rows);
    zero_from(stage.v, chunk.rows);
  }

  __device__ __forceinline__ void prefetch(const Problem& /*p*/, const Job& job,
                                           Chunk chunk) const {
    if (cuda::lane_index() != 0) return;
    cuda::BoxOrigin origin = {job.batch, job.begin + chunk.token, job.key_head, 0};
    for (; origin.channel < S::kKeys; origin.channel += cuda::kBoxChannels) {
      cuda::prefetch_box(k_, origin);
      cuda::prefetch_box(q_, origin);
    }
    if (job.transition) return;
    for (int column = 0; column < S::kValues; column += cuda::kBoxChannels) {
      cuda::prefetch_box(v_, {job.batch, job.begin + chunk.token, job.head, job.column + column});
    }
  }

 private:
  static constexpr int kPreparerRegisters = 96;

  template <class Tile>
  static __device__ __forceinline__ void load(Tile& tile, const cuda::TensorMap& map,
                                              cuda::BoxOrigin origin, cuda::Barrier& loaded) {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel, origin.channel += cuda::kBoxChannels) {
      cuda::load_box(tile.bytes + panel * Tile::kPanelBytes, map, origin, loaded);
    }
  }

  template <class Tile>
  static __device__ __forceinline__ void zero_from(Tile& tile, int first_row) {
#pragma unroll 1
    for (int byte = first_row * 128 + cuda::lane_index() * 16; byte < Tile::kPanelBytes;
         byte += cuda::kWarpSize * 16) {
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        *reinterpret_cast<uint4*>(tile.bytes + panel * Tile::kPanelBytes + byte) = {};
      }
    }
  }

  cuda::TensorMap q_, k_, v_;
};

template <Gates kGates, int kValues>
void launch_hopper(const Problem& p, const Context& context, const Schedule& schedule,
                   bool summarises) {
  using S = Shape<BFloat16, kGates, kGates == Gates::kPerHead ? 32 : 16, 128, kValues,
                  (kGates == Gates::kPerChannel && kValues == 128 ? 4 : 8)>;
  launch_pass<S, Hopper<S>>(p, context, schedule, summarises);
}

}  // namespace dk::delta_rule::chunked
