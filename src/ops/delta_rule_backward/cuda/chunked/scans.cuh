// The two scans of the backward pass. They run on the forward's pipeline and prepared stages.
#pragma once

#include "ops/delta_rule/cuda/chunked/pipeline.cuh"
#include "ops/delta_rule_backward/cuda/chunked/builds.h"

namespace dk::delta_rule::backward {

using chunked::Control;
using chunked::Factors;
using chunked::Job;
using chunked::Pass;
using chunked::Stage;
using chunked::Task;

template <class S, class Mma>
class TrailScanner : public chunked::Scanner<S, Mma> {
 public:
  __device__ __forceinline__ TrailScanner(const delta_rule::Problem& p, const Pass& pass,
                                          const Job& job, int warp)
      : chunked::Scanner<S, Mma>(p, pass, job, warp), tile_bytes_(Trail::state_bytes(p)) {
    if (job.states == nullptr || 16 * warp >= job.columns) return;
    const cuda::FragmentPlace place;
    key_blocks_ = Trail::key_blocks(p);
    trail_ =
        job.states + warp * key_blocks_ * Trail::kBlockBytes + 32 * place.column + 8 * place.row;
  }

  // Advances the state by the chunk that begins at `token`, and leaves r in stage.v.
  template <class Function>
  __device__ __forceinline__ void advance(Stage<S>& stage, const Factors<S>& factors, int token,
                                          Function meanwhile) {
    auto state = cuda::round_to<T>(state_);
    const bool enters_tile = token % kTileTokens == 0;
    if (!kRoomy && enters_tile) leave(state, token);
    this->decay(factors);
    Tokens erased;
    Mma::begin(state);
    Mma::template times_transposed<false>(erased, state, stage.erase());
    Mma::commit();
    const auto v = cuda::load_transposed(stage.v, column_);
    const Scales erase(factors.erase);
    Mma::template wait<0>(erased);

    auto right_side = cuda::round_to<T>(Tokens::generate(
        [&](int j, int i) { return v.get(j, i) - erased.x[j][i] * erase.get(j, i); }));
    Tokens residuals;
    Mma::begin(right_side);
    Mma::template times_transposed<false>(residuals, right_side, stage.mix, Stage<S>::kInverse);
    Mma::template times_transposed<true>(residuals, right_side, stage.mix, Stage<S>::kInverseRest);
    Mma::commit();
    const Scales weights(factors.output);
    Mma::template wait<0>(residuals);
    write(stage, stage.k(), residuals, weights, 1.0F, [&] {
      meanwhile();
      if (kRoomy && enters_tile) leave(state, token);
    });
  }

  // Takes the state's gradient back over that chunk, and turns stage.v from the gradient of o into
  // that of r. Every product is the transpose of one in the forward's step.
  template <class Function>
  __device__ __forceinline__ void retreat(Stage<S>& stage, const Factors<S>& factors, int token,
                                          bool enters_tile, Function meanwhile) {
    auto state = cuda::round_to<T>(state_);
    if (!kRoomy && enters_tile) leave(state, token);
    this->decay(factors);
    Tokens written;
    Mma::begin(state);
    Mma::template times_transposed<false>(written, state, stage.k());
    Mma::commit();

    Tokens residuals;
    const auto take_outputs = [&] {
      auto outputs = cuda::load_transposed(stage.v, column_);
      const Scales output(factors.output);
      auto recalled = cuda::round_to<T>(
          Tokens::generate([&](int j, int i) { return outputs.get(j, i) * output.get(j, i); }));
      Mma::begin(outputs, recalled, state_);
      Mma::template times<false>(residuals, outputs, stage.mix, Stage<S>::kOutputMix);
      Mma::template times<true>(state_, recalled, stage.q());
      Mma::commit();
    };
    if constexpr (kRoomy) take_outputs();
    Mma::template wait<kRoomy>(written);

    auto update = cuda::round_to<T>(written);
    if constexpr (!kRoomy) take_outputs();
    Mma::begin(update);
    Mma::template times<true>(residuals, update, stage.mix, Stage<S>::kInverse);
    Mma::template times<true>(residuals, update, stage.mix, Stage<S>::kInverseRest);
    Mma::commit();
    const Scales erase(factors.erase);
    Mma::template wait<0>(residuals, state_);
    write(stage, stage.erase(), residuals, erase, -1.0F, [&] {
      meanwhile();
      if (kRoomy && enters_tile) leave(state, token);
    });
  }

  __device__ __forceinline__ void store_mirror(const Job& job) {
    if (job.mirror)
      this->template visit<float>(job.mirror, job, [](float x, float* at) { *at = x; });
  }

 private:
  using T = typename S::Element;
  using Tokens = cuda::Accumulator<S::kTokens>;
  using Scales = cuda::ColumnFactors<S::kTokens>;
  using chunked::Scanner<S, Mma>::state_;
  using chunked::Scanner<S, Mma>::column_;
  // Whether there are registers to move work off the serial path. The state is left before the
  // first product or during the last: in between, ptxas would copy all of it twice a step.
  static constexpr bool kRoomy = S::kScanWarps == 4 && S::kKeys <= 128 && Mma::kAsynchronous;
  static_assert(!S::kNarrowRange && kTileTokens % S::kTokens == 0);

  // Adds the scaled residuals times `keys` to the state, and stores them as they are.
  template <class Tile, class Function>
  __device__ __forceinline__ void write(Stage<S>& stage, Tile& keys, const Tokens& residuals,
                                        const Scales& scales, float sign, Function meanwhile) {
    auto update = cuda::round_to<T>(Tokens::generate(
        [&](int j, int i) { return sign * residuals.x[j][i] * scales.get(j, i); }));
    Mma::begin(update, state_);
    Mma::template times<true>(state_, update, keys);
    Mma::commit();
    meanwhile();
    __syncwarp();  // Other lanes have read the values that these replace.
    Mma::store_transposed(stage.v, column_, cuda::round_to<T>(residuals));
    Mma::template wait<0>(state_);
  }

  // In a block of the Trail, lane 4 r + c of a later reader finds its 16 bytes side by side: keys
  // 2 r and 2 r + 1 of the value columns 2 c, 2 c + 8, 2 c + 1 and 2 c + 9.
  __device__ __forceinline__ void leave(const cuda::RegisterTile<T, S::kKeys>& state,
                                        int token) const {
    const uintptr_t first = reinterpret_cast<uintptr_t>(trail_) + token / kTileTokens * tile_bytes_;
#pragma unroll
    for (int i = 0; i < S::kKeys / 8; ++i) {
      const uint32_t* words = state.x[i / 2] + i % 2 * 2;
      cuda::store_if(i / 2 < key_blocks_,
                     reinterpret_cast<void*>(first + i * Trail::kBlockBytes / 2),
                     uint2{words[0], words[1]});
    }
  }

  int key_blocks_ = 0;  // 0 if the warp leaves nothing.
  int64_t tile_bytes_;
  char* trail_ = nullptr;  // The lane's place in the job's first tile.
};

// A padding sequence has no gradient to hand on.
__device__ __forceinline__ void zero_state(const Job& job, int keys) {
  const int elements = job.to ? keys * job.columns : 0;
  for (auto i = static_cast<int>(threadIdx.x); i < elements; i += static_cast<int>(blockDim.x)) {
    job.to.store(job.to.offset(i / job.columns, i % job.columns), 0.0F);
  }
}

template <class Platform>
struct Scan {
  typename Platform::Maps maps;
  delta_rule::Problem p;
};

template <class S, class Platform>
__global__ void __launch_bounds__(S::kThreads, 1)
    scans_kernel(const __grid_constant__ Scan<Platform> states,
                 const __grid_constant__ Scan<Platform> gradients,
                 const __grid_constant__ Pass pass, unsigned blocks) {
  auto& control = chunked::at_stage<Control<S>>(pass, pass.stages);
  const Job& job = control.job;
  // Neighbouring blocks share an instruction cache that has room for one scan's code, and mixing
  // the two halves the speed. So each scan takes one half of the grid.
  const unsigned half = gridDim.x / 2;
  const bool backward = blockIdx.x >= half;
  const chunked::ScanBlock block = {backward ? 1 : 0, blockIdx.x - (backward ? half : 0)};
  if (block.index >= blocks) return;
  const Scan<Platform>& own = backward ? gradients : states;
  if (threadIdx.x == 2 * cuda::kWarpSize) own.maps.prefetch(own.p);
  if (!chunked::start_block<2>(own.p, pass, block, control)) {
    if (job.kind == Job::kZeroOutput) zero_state(job, static_cast<int>(states.p.key_dim));
    return;
  }

  const int warp = cuda::warp_index();
  if (warp < S::kMaxStages) {
    Platform::become_preparer();
    if (warp >= pass.stages) return;
    auto& stage = chunked::at_stage<Stage<S>>(pass, warp);
    if (backward) {
      chunked::prepare_chunks<Task::kGradients, S, Platform>(gradients.p, gradients.maps, stage,
                                                             control, warp, pass);
    } else {
      chunked::prepare_chunks<Task::kResiduals, S, Platform>(states.p, states.maps, stage, control,
                                                             warp, pass);
    }
  } else if (warp < S::kMaxStages + cuda::uniform(chunked::scan_warps<S>(job))) {
    Platform::become_scanner();
    TrailScanner<S, typename Platform::Mma> scanner(states.p, pass, job, warp - S::kMaxStages);
    if (backward) {
      const int length = cuda::uniform(job.length);
      scan_chunks(pass, control, [&](auto& stage, auto& factors, int done, auto meanwhile) {
        const int token = chunked::chunk_start<Task::kGradients, S>(done, length);
        const bool enters_tile = done == 0 || (token + S::kTokens) % kTileTokens == 0;
        scanner.retreat(stage, factors, token, enters_tile, meanwhile);
      });
    } else {
      scan_chunks(pass, control, [&](auto& stage, auto& factors, int done, auto meanwhile) {
        scanner.advance(stage, factors, done, meanwhile);
      });
    }
    scanner.finish(job);
    scanner.store_mirror(job);
  }
}

template <class S, class Platform>
void launch_scans(Scans scans, const Context& context, const Schedule& schedule, bool summarises) {
  auto [shape, pass] = chunked::plan_launch<S>(scans[0], context, schedule, summarises);
  const auto scan = [&](int i) {
    return Scan<Platform>{typename Platform::Maps(scans[i]), scans[i]};
  };
  const auto blocks = static_cast<unsigned>(shape.grid.x);
  shape.overlap = false;  // Blocks would go wherever the last kernel ends first.
  shape.grid.x = 2 * round_up<int64_t>(blocks, 2);
  cuda::launch<scans_kernel<S, Platform>>(context, shape, scan(0), scan(1), pass, blocks);
}

}  // namespace dk::delta_rule::backward
