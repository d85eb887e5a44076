// The kernel that turns what the scans left into the gradients of q, k and the gates.
#pragma once

#include "ops/delta_rule_backward/cuda/chunked/tile_channel.cuh"
#include "ops/delta_rule_backward/cuda/chunked/tile_head.cuh"
#include "ops/delta_rule_backward/cuda/chunked/tile_keys.cuh"
#include "ops/delta_rule_backward/cuda/chunked/tile_tokens.cuh"
#include "ops/delta_rule_backward/cuda/chunked/tile_walk.cuh"
#include "platform/cuda/launch.cuh"

namespace dk::delta_rule::backward {

// Zeroes what no step writes: rows of no sequence or of a padding one, and idle tiles' shares.
__attribute__((noinline)) inline __device__ void zero_unused(const Problem& p, const TileWork& work,
                                                             const Item* items) {
  const delta_rule::Problem& f = p.forward;
  const auto for_tensors = [&](auto function) {
    function(p.grad_q, true, f.key_dim);
    function(p.grad_k, true, f.key_dim);
    if (p.grad_g) function(p.grad_g, false, f.g_per_channel ? f.key_dim : 1);
    if (p.grad_beta) function(p.grad_beta, false, 1);
    if (p.grad_erase) function(p.grad_erase, false, f.erase_per_channel ? f.key_dim : 1);
  };
  if (f.sequences.leading_gap().end > 0 || f.sequences.trailing_gap().begin < f.sequences.tokens) {
    cuda::zero_gaps(f.sequences, p.grad_v, f.value_heads, f.value_dim);
    for_tensors([&](const View<4>& view, bool by_key_head, int64_t channels) {
      cuda::zero_gaps(f.sequences, view, by_key_head ? f.key_heads : f.value_heads, channels);
    });
  }
  for (int index = 0; index < kMostTilesPerBlock && items[index].tile >= 0; ++index) {
    const Item& item = items[index];
    for (int member = 0; item.rows == 0 && member < group_size(f); ++member) {
      const int head = value_head(f, item.key_head, member);
      const int64_t shares = work.shares != nullptr ? 2 * TileWork::share_channels(f) : 0;
      for (int64_t i = threadIdx.x; i < shares; i += kTileThreads) {
        work.shares_of(f, head, item.tile)[i] = 0.0F;
      }
      if (item.zero_rows == 0) continue;
      for_tensors([&](View<4> view, bool by_key_head, int64_t channels) {
        view.data = chunked::rows_of(view, 0, 0, by_key_head ? item.key_head : head, 0).first;
        cuda::zero_rows(view, item.batch, {item.begin, item.begin + item.zero_rows}, 1, channels,
                        cuda::share_of_block());
      });
    }
  }
}

template <class Mma>
__device__ __forceinline__ void add_slice(Products& products, TileStage& stage, int warp) {
  const int lane = cuda::fresh_lane();
  cuda::RegisterTile<BFloat16, kSliceColumns> states[2];
  cuda::RegisterTile<BFloat16, kSliceColumns> gradients;
#pragma unroll
  for (int i = 0; i < kSliceColumns / 16; ++i) {
    Operand blocks[2];
#pragma unroll
    for (int scan = 0; scan < 2; ++scan) {
      const uint4 words = stage.states[scan][i][warp * cuda::kWarpSize + lane];
      blocks[scan] = to_operand(words.x, words.z, words.y, words.w);
    }
    const Operand left = cuda::load_left(stage.gradients, 16 * warp, 16 * i, lane);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      states[0].x[i][n] = blocks[0].x[0][n];
      states[1].x[i][n] = blocks[1].x[0][n];
      gradients.x[i][n] = left.x[0][n];
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      cuda::mma<BFloat16>(products.overlaps[h], blocks[0].x[0], blocks[1].x[0][h],
                          blocks[1].x[0][2 + h]);
    }
  }
  Mma::begin(states[0], states[1], gradients, products.reads, products.writes, products.pairs);
  Mma::template times_transposed<true>(products.reads, states[0], stage.gradients);
  Mma::template times_transposed<true>(products.writes, states[1], stage.residuals);
  Mma::template times_transposed<true>(products.pairs, gradients, stage.residuals);
  Mma::commit();
  Mma::template wait<0>(products.reads, products.writes, products.pairs);
}

template <class Gradients, class Mma>
__global__ void __launch_bounds__(kTileThreads, 1)
    tile_kernel(const __grid_constant__ Problem p, const __grid_constant__ TileWork work,
                const __grid_constant__ Sources sources) {
  auto& shared = *cuda::dynamic_shared<TileShared>();
  auto* stages = reinterpret_cast<TileStage*>(&shared + 1);
  const int warp = cuda::warp_index();
  if (threadIdx.x < kTensors) shared.sources.of[threadIdx.x] = sources.of[threadIdx.x];
  if (threadIdx.x == 0) shared.cursor = {};
  // The scans that this grid may overlap do not write index tensors, and have waited for them.
  if (threadIdx.x < kMostTilesPerBlock) {
    shared.items[threadIdx.x] = find_item(p.forward, work, static_cast<int>(threadIdx.x));
  }
  __syncthreads();
  constexpr int kPlanningWarp = kTileWarps / 2;
#pragma unroll 1
  for (int i = 0; warp == kPlanningWarp && i < kStepRing - 1; ++i) {
    plan_step(p.forward, shared, shared.steps[i]);
  }
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  if (cuda::has_indices(p.forward.sequences) || p.forward.sequences.first_valid_slot > 0) {
    zero_unused(p, work, shared.items);
  }
  __syncthreads();

  const int64_t sum_bytes = TileWork::sum_bytes(p.forward);
  const KeySums key_sums = {work.sums != nullptr
                                ? reinterpret_cast<Quad*>(work.sums) + blockIdx.x * sum_bytes / 16
                                : reinterpret_cast<Quad*>(stages + work.stages)};
  StageLoader loader(p.forward, shared.steps);
#pragma unroll 1
  for (int i = 0; i < work.stages; ++i) loader.start(stages[i], warp);

  int slot = 0;
  const auto refill = [&] {  // Once all warps are past a barrier.
    loader.start(stages[slot], warp);
    slot = slot + 1 == work.stages ? 0 : slot + 1;
  };
#pragma unroll 1
  for (unsigned index = 0; shared.steps[index].rows > 0; index = (index + 1) % kStepRing) {
    const Step& step = shared.steps[index];
    const StepContext context = {p.forward, shared, key_sums, step};
    TokenBits<Gradients::kGates> tokens;
    if (warp == 0) tokens.fetch(context);

    // Sum over value channels.
    Products products = {};
#pragma unroll 1
    for (auto left = static_cast<int>(p.forward.value_dim);; left -= kSliceColumns) {
      if (left <= kSliceColumns && warp == 0) tokens.fill_table(context);
      if (work.stages == 1) cuda::wait_for_copy_groups<0>();
      cuda::wait_for_copy_groups<1>();
      Mma::publish_tiles();
      __syncthreads();
      add_slice<Mma>(products, stages[slot], warp);
      if (left <= kSliceColumns) break;
      __syncthreads();
      refill();
    }

    // Sum over pairs of tokens.
    Gradients gradients(context, products, warp);
    if (warp == kPlanningWarp) {  // It has the fewest pairs to store.
      plan_step(p.forward, shared, shared.steps[(index + kStepRing - 1) % kStepRing]);
    }
    __syncthreads();
    refill();
    gradients.run(products);

    // Sum over key channels.
    if (step.ends_item) {
      KeyFinisher keys(context, warp);
      __syncthreads();
      keys.run();
    } else {
      __syncthreads();
    }
    if (warp == 0 && step.ends_head) finish_tokens<Gradients::kGates>(context);
  }
}

template <class Mma>
void launch_tiles(const Problem& p, const Context& context, const TileWork& work) {
  const int64_t shared_bytes = kTileFixedBytes + int64_t{work.stages} * kTileStageBytes +
                               (work.sums == nullptr ? TileWork::sum_bytes(p.forward) : 0);
  const cuda::LaunchShape shape = {work.blocks, kTileThreads, shared_bytes, /*overlap=*/true};
  const Sources sources = make_sources(p, work);
  if (!chunked::needs_channel_gates(p.forward)) {
    cuda::launch<tile_kernel<HeadGradients, Mma>>(context, shape, p, work, sources);
  } else if (p.forward.erase_per_channel) {
    cuda::launch<tile_kernel<ChannelGradients<true>, Mma>>(context, shape, p, work, sources);
  } else {
    cuda::launch<tile_kernel<ChannelGradients<false>, Mma>>(context, shape, p, work, sources);
  }
}

}  // namespace dk::delta_rule::backward
