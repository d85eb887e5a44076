// The tile kernel for sm_80 and later. Its eight warps take all the registers, so they also do the
// copies and the other chores.
#include "ops/delta_rule_backward/cuda/chunked/tile_kernel.cuh"

namespace dk::delta_rule::backward {
namespace {

// Fills the stages in turn, up to two steps ahead.
class StageRing {
 public:
  __device__ __forceinline__ StageRing(const delta_rule::Problem& p, TileShared& shared, int count)
      : p_(p), shared_(shared), count_(count) {}

  // The oldest stage, once the calling thread's share of it has arrived.
  [[nodiscard]] __device__ __forceinline__ TileStage& await() const {
    if (count_ == 1) cuda::wait_for_copy_groups<0>();
    cuda::wait_for_copy_groups<1>();
    return stages_of(shared_)[slot_];
  }

  // Starts copying the next slice, if there is one, over the oldest.
  __device__ __forceinline__ void refill(int warp) {
    if (const Step& step = shared_.steps[step_]; step.rows > 0) {
      SliceCopier<kTileThreads>(p_, step, column_, warp * cuda::kWarpSize + cuda::fresh_lane())
          .start(stages_of(shared_)[slot_]);
      column_ = column_ + kSliceColumns < p_.value_dim ? column_ + kSliceColumns : 0;
      if (column_ == 0) step_ = (step_ + 1) % kStepRing;
    }
    cuda::close_copy_group();
    slot_ = slot_ + 1 == count_ ? 0 : slot_ + 1;
  }

 private:
  const delta_rule::Problem& p_;
  TileShared& shared_;
  int count_;
  int slot_ = 0;
  unsigned step_ = 0;
  int column_ = 0;
};

template <class Gradients>
__global__ void __launch_bounds__(kTileThreads, 1)
    tile_kernel(const __grid_constant__ Problem p, const __grid_constant__ TileWork work,
                const __grid_constant__ Sources sources) {
  constexpr int kPlanningWarp = kTileWarps / 2;  // It has the fewest pairs to store.
  auto& shared = *cuda::dynamic_shared<TileShared>();
  const int warp = cuda::warp_index();
  start_tiles(p, work, sources, shared);
  StepPlanner planner;
#pragma unroll 1
  for (int i = 0; warp == kPlanningWarp && i < kStepRing - 1; ++i) {
    planner.next(p.forward, shared, shared.steps[i]);
  }
  __syncthreads();

  const int64_t sum_bytes = TileWork::sum_bytes(p.forward);
  const KeySums key_sums = {work.sums != nullptr
                                ? reinterpret_cast<Quad*>(work.sums) + blockIdx.x * sum_bytes / 16
                                : reinterpret_cast<Quad*>(stages_of(shared) + work.stages)};
  StageRing ring(p.forward, shared, work.stages);
#pragma unroll 1
  for (int i = 0; i < work.stages; ++i) ring.refill(warp);

#pragma unroll 1
  for (unsigned index = 0; shared.steps[index].rows > 0; index = (index + 1) % kStepRing) {
    const Step& step = shared.steps[index];
    const StepContext context = {p.forward, shared, key_sums, step, shared.tables[index % 2]};
    TokenBits<Gradients::kGates> tokens;
    if (warp == 0) tokens.fetch(context);

    // Sum over value channels.
    Products products = {};
#pragma unroll 1
    for (auto left = static_cast<int>(p.forward.value_dim);; left -= kSliceColumns) {
      if (left <= kSliceColumns && warp == 0) tokens.fill_table(context);
      TileStage& stage = ring.await();
      __syncthreads();
      add_slice<cuda::WarpMma>(products, stage, warp);
      if (left <= kSliceColumns) break;
      __syncthreads();
      ring.refill(warp);
    }

    // Sum over pairs of tokens.
    Gradients gradients(context, products, warp);
    if (warp == kPlanningWarp) {
      planner.next(p.forward, shared, shared.steps[(index + kStepRing - 1) % kStepRing]);
    }
    __syncthreads();
    ring.refill(warp);
    gradients.run(products);

    // Sum over key channels.
    if (step.ends_item) {
      KeyFinisher keys(context, warp);
      __syncthreads();
      keys.run(p.forward.key_dim > kBlockKeys);
    } else {
      __syncthreads();
    }
    if (warp == kTileWarps - 1 && step.ends_head) finish_tokens<Gradients::kGates>(context);
  }
}

}  // namespace

void launch_portable_tiles(const Problem& p, const Context& context, const TileWork& work) {
  if (!chunked::needs_channel_gates(p.forward)) {
    launch_tiles<tile_kernel<HeadGradients>>(p, context, work, kTileThreads);
  } else if (!p.forward.erase_per_channel) {
    launch_tiles<tile_kernel<ChannelGradients<false>>>(p, context, work, kTileThreads);
  } else {
    launch_tiles<tile_kernel<ChannelGradients<true>>>(p, context, work, kTileThreads);
  }
}

}  // namespace dk::delta_rule::backward
