// The tile kernel for Hopper, with K <= 128. A third warpgroup with few registers does the chores:
// two warps each fill one stage, and another has all that is one number a token.
#include "ops/delta_rule_backward/cuda/chunked/tile_kernel.cuh"
#include "platform/cuda/sm90_tiles.cuh"

namespace dk::delta_rule::backward {
namespace {

using Mma = cuda::WarpgroupMma;
constexpr int kThreads = kTileThreads + 4 * cuda::kWarpSize;
constexpr int kStages = 2;

__device__ __forceinline__ StepContext context_of(const delta_rule::Problem& p, TileShared& shared,
                                                  unsigned step) {
  return {p,
          shared,
          {reinterpret_cast<Quad*>(stages_of(shared) + kStages)},
          shared.steps[step % kStepRing],
          shared.tables[step % 2]};
}

__device__ __forceinline__ void fill_stage(const delta_rule::Problem& p, TileShared& shared,
                                           unsigned slot) {
  StepPlanner planner;
  Step& step = shared.loading[slot];
  for (unsigned slice = 0;;) {
    planner.next(p, shared, step);
    if (step.rows == 0) return;
    for (int column = 0; column < p.value_dim; column += kSliceColumns, ++slice) {
      if (slice % kStages != slot) continue;
      if (slice >= kStages) shared.released[slot].wait((slice / kStages - 1) % 2);
      SliceCopier<cuda::kWarpSize>(p, step, column, cuda::fresh_lane())
          .start(stages_of(shared)[slot]);
      cuda::wait_for_copies();
      Mma::publish_tiles();
      shared.loaded[slot].arrive();
    }
  }
}

// A step is ready once it has its table, the next has been planned, and the last is finished.
template <Gates kGates>
__device__ __forceinline__ void serve_tokens(const delta_rule::Problem& p, TileShared& shared,
                                             StepPlanner& planner) {
  for (unsigned index = 0;; ++index) {
    const StepContext context = context_of(p, shared, index);
    if (context.step.rows > 0) {
      TokenBits<kGates> tokens;
      tokens.fetch(context);
      planner.next(p, shared, shared.steps[(index + 1) % kStepRing]);
      tokens.fill_table(context);
    }
    if (index > 0) {
      shared.summed.wait((index - 1) % 2);
      finish_tokens<kGates>(context_of(p, shared, index - 1));
    }
    if (context.step.rows == 0) return;
    shared.ready.arrive();
  }
}

template <class Gradients>
__device__ __forceinline__ void compute(const delta_rule::Problem& p, TileShared& shared,
                                        int warp) {
  unsigned slice = 0;
#pragma unroll 1
  for (unsigned index = 0; shared.steps[index % kStepRing].rows > 0; ++index) {
    // Sum over value channels.
    Products products = {};
    auto left = static_cast<int>(p.value_dim);
#pragma unroll 1
    do {
      shared.loaded[slice % kStages].wait(slice / kStages % 2);
      add_slice<Mma>(products, stages_of(shared)[slice % kStages], warp);
      shared.released[slice++ % kStages].arrive();
    } while ((left -= kSliceColumns) > 0);

    // Sum over pairs of tokens.
    shared.ready.wait(index % 2);
    const StepContext context = context_of(p, shared, index);
    Gradients gradients(context, products, warp);
    shared.paired.arrive();
    shared.paired.wait(index % 2);
    gradients.run(products);

    // Sum over key channels.
    shared.summed.arrive();
    if (!context.step.ends_item) continue;
    KeyFinisher keys(context, warp);
    shared.summed.wait(index % 2);
    keys.run(/*two_blocks=*/false);
  }
}

template <class Gradients>
__global__ void __launch_bounds__(kThreads, 1)
    tile_kernel(const __grid_constant__ Problem p, const __grid_constant__ TileWork work,
                const __grid_constant__ Sources sources) {
  constexpr int kTokenWarp = kTileWarps + kStages;
  auto& shared = *cuda::dynamic_shared<TileShared>();
  const int warp = cuda::warp_index();
  if (threadIdx.x == kThreads - 1) {
    for (cuda::Barrier& loaded : shared.loaded) loaded.init(cuda::kWarpSize);
    for (cuda::Barrier& released : shared.released) released.init(kTileThreads);
    shared.ready.init(cuda::kWarpSize);
    shared.paired.init(kTileThreads);
    shared.summed.init(kTileThreads);
  }
  start_tiles(p, work, sources, shared);
  StepPlanner planner;
  if (warp == kTokenWarp) planner.next(p.forward, shared, shared.steps[0]);
  __syncthreads();

  if (warp < kTileWarps) {
    cuda::grow_registers<232>();
    compute<Gradients>(p.forward, shared, warp);
  } else {
    cuda::shrink_registers<40>();
    if (warp < kTokenWarp) fill_stage(p.forward, shared, warp - kTileWarps);
    if (warp == kTokenWarp) serve_tokens<Gradients::kGates>(p.forward, shared, planner);
  }
}

}  // namespace

void launch_hopper_tiles(const Problem& p, const Context& context, const TileWork& work) {
  if (!chunked::needs_channel_gates(p.forward)) {
    launch_tiles<tile_kernel<HeadGradients>>(p, context, work, kThreads);
  } else if (!p.forward.erase_per_channel) {
    launch_tiles<tile_kernel<ChannelGradients<false>>>(p, context, work, kThreads);
  } else {  // With fewer registers this one spills, and takes a third longer.
    launch_portable_tiles(p, context, work);
  }
}

}  // namespace dk::delta_rule::backward
