// The body of every chunked kernel: warps that prepare chunks ahead, and warps that scan them.
//
// Each preparing warp owns one stage of shared memory, and takes every `stages`-th chunk. It loads
// the chunk, prepares it, waits until it has been scanned, and stores its outputs. A `Platform`
// says how tiles are loaded and multiplied.
#pragma once

#include <type_traits>

#include "ops/delta_rule/cuda/chunked/prepare_channel.cuh"
#include "ops/delta_rule/cuda/chunked/prepare_head.cuh"
#include "ops/delta_rule/cuda/chunked/prepare_premixed.cuh"
#include "ops/delta_rule/cuda/chunked/scan.cuh"
#include "platform/cuda/device.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_relay.cuh"

namespace dk::delta_rule::chunked {

// Calls `function(in_tile, in_memory, valid)` for the lane's share of a tile's 16-byte pieces.
template <int kUnroll, class Tile, class Function>
__device__ __forceinline__ void for_pieces(Tile& tile, Rows tensor, Chunk chunk, int columns,
                                           Function function) {
  constexpr int kPerRow = Tile::kColumns / 8;
  const int lane = cuda::fresh_lane();
  const int column = lane % kPerRow * 8;
  const int rows = column < columns ? chunk.rows : 0;
  const uintptr_t first = tensor.address(chunk.token + lane / kPerRow) + 2 * column;
#pragma unroll kUnroll
  for (int step = 0; step < Tile::kRows; step += cuda::kWarpSize / kPerRow) {
    const int row = step + lane / kPerRow;
    function(tile.at(row, column),
             reinterpret_cast<char*>(first + int64_t{step} * tensor.token_bytes), row < rows);
  }
}

template <int kUnroll, class S>
__device__ __forceinline__ void store_rows(const Job& job, Chunk chunk, Stage<S>& stage) {
  for_pieces<kUnroll>(stage.v, job.o, chunk, job.columns,
                      [](const void* from, void* to, bool valid) {
                        cuda::store_if(valid, to, *static_cast<const uint4*>(from));
                      });
}

// Where a job's chunk begins, if the scan takes it after `done` tokens' worth of chunks.
template <Task kTask, class S>
__device__ __forceinline__ int chunk_start(int done, int length) {
  return kTask == Task::kGradients ? ((length - 1) & -S::kTokens) - done : done;
}

template <Task kTask, class S, class Platform>
__device__ __forceinline__ void prepare_chunks(const Problem& p,
                                               const typename Platform::Maps& maps, Stage<S>& stage,
                                               Control<S>& control, int slot, const Pass& pass) {
  using Preparer = std::conditional_t<
      S::kPremixed, PremixedPreparer<S, kTask>,
      std::conditional_t<S::kPerChannel, ChannelPreparer<S, typename Platform::GateSource, kTask>,
                         HeadPreparer<S, kTask>>>;
  const Job& job = control.job;
  const int length = cuda::uniform(job.length);
  const bool emits = kTask != Task::kStateOnly && cuda::uniform(int{job.emits}) != 0;
  const auto chunk_at = [&](int done) {
    const int token = chunk_start<kTask, S>(done, length);
    return Chunk{token, lesser(S::kTokens, length - token)};
  };
  const int round = pass.stages * S::kTokens;
  const DecayActivation activate(p, job.head);
  Platform platform(p, maps, stage, control, slot, reads_queries(kTask));
  uint32_t parity = 0;
  for (int done = slot * S::kTokens;; done += round, parity ^= 1U) {
    const Chunk chunk = chunk_at(done);
    if (kTask == Task::kOutputs && done < length)
      platform.await_inputs(pass.schedule.inputs, chunk, round);
    if (done >= round) control.scanned[slot].wait(parity ^ 1U);
    if (done < length) platform.start_keys(chunk);
    if (done >= round && emits) platform.store_outputs(chunk_at(done - round));
    __syncwarp();
    if (done < length) {
      platform.start_values(chunk);
      Preparer preparer(p, job, chunk, stage, activate, control.dt_bias);
      platform.await_keys(chunk, parity);
      __syncwarp();
      preparer.prepare_keys(stage, control.factors[slot]);
      platform.await_values(chunk, parity);
      __syncwarp();
      preparer.prepare_values(stage);
      Platform::Mma::publish_tiles();
      control.prepared[slot].arrive();
    }
    if (kTask == Task::kOutputs && done >= round)
      platform.report_outputs(pass.schedule.outputs, done - round);
    if (done >= length) break;

    // Not earlier: a whole round ahead, many blocks lose to L2's size more than they gain.
    if (done + round < length) {
      if (!S::kPremixed) prefetch_rows<S::kTokens, 4>(job.beta, chunk_at(done + round), 1);
      platform.prefetch(chunk_at(done + round));
    }
  }
  platform.finish_stores();
}

template <class T>
__device__ __forceinline__ T& at_stage(const Pass& pass, int slot) {
  return *reinterpret_cast<T*>(cuda::dynamic_shared() + slot * pass.stage_bytes);
}

// A narrow job leaves some of the block's scanning warps without columns.
template <class S>
__device__ __forceinline__ int scan_warps(const Job& job) {
  return job.columns > kNarrowestSlice ? S::kScanWarps : kNarrowestSlice / 16;
}

// Calls `step(stage, factors, done, meanwhile)` for each chunk once it is prepared.
template <class S, class Step>
__device__ __forceinline__ void scan_chunks(const Pass& pass, Control<S>& control, Step step) {
  int slot = 0;
  uint32_t parity = 0;
  bool prepared = false;
  const bool stands_in = scan_warps<S>(control.job) < S::kScanWarps;  // For an idle warp.
  const int length = cuda::uniform(control.job.length);
#pragma unroll 1
  for (int done = 0; done < length; done += S::kTokens) {
    if (!prepared) control.prepared[slot].wait(parity);
    const int next = slot + 1 == pass.stages ? 0 : slot + 1;
    parity ^= next == 0 ? 1U : 0U;
    step(at_stage<Stage<S>>(pass, slot), control.factors[slot], done,
         [&] { prepared = control.prepared[next].has_ended(parity); });
    control.scanned[slot].arrive();
    if (stands_in) control.scanned[slot].arrive();
    slot = next;
  }
}

// Finds the block's job and sets up its barriers. Returns false if nothing is left to do.
template <int kScans, class S>
__device__ __forceinline__ bool start_block(const Problem& p, const Pass& pass, ScanBlock own,
                                            Control<S>& control) {
  const auto thread = static_cast<int>(threadIdx.x);
  const cuda::Relay& relay = pass.schedule.inputs;
  if (relay) cuda::join_relay(relay);
  if (!relay && cuda::has_indices(p.sequences)) cuda::wait_for_previous_grid();
  if (thread == 0) find_job<kScans>(p, pass, own, S::kValues, control.job);
  if (const int slot = thread - cuda::kWarpSize; slot >= 0 && slot < pass.stages) {
    control.keys_loaded[slot].init(1);
    control.values_loaded[slot].init(1);
    control.prepared[slot].init(cuda::kWarpSize);
    control.scanned[slot].init(S::kScanWarps * cuda::kWarpSize);
  }
  if (!relay) cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  if (const int channel = S::kThreads - 1 - thread; channel < (S::kPerChannel ? S::kKeys : 1)) {
    control.dt_bias[channel] = dt_bias_of(p, find_place(p, pass, own).head, channel);
  }
  if (kScans == 1 && p.o && !pass.summarises)
    cuda::zero_gaps(p.sequences, p.o, p.value_heads, p.value_dim);
  __syncthreads();

  const Job& job = control.job;
  if (job.kind == Job::kZeroOutput && p.o) {
    View<4> slice = p.o;
    slice.data = p.o.pointer<typename S::Element>(0, 0, job.head, job.column);
    cuda::zero_rows(slice, job.batch, {job.begin, job.begin + job.length}, 1, job.columns,
                    cuda::share_of_block());
  }
  return job.kind == Job::kScan;
}

template <class S, class Platform>
__global__ void __launch_bounds__(S::kThreads, 1)
    chunked_kernel(const __grid_constant__ Problem p, const __grid_constant__ Pass pass,
                   const __grid_constant__ typename Platform::Maps maps) {
  static_assert(S::kKeys <= S::kThreads);
  Control<S>& control = at_stage<Control<S>>(pass, pass.stages);
  if (threadIdx.x == 2 * cuda::kWarpSize) maps.prefetch(p);
  // With a relay, this grid must not end before the previous one, which later kernels rely on.
  if (!start_block<1>(p, pass, {0, blockIdx.x}, control)) return cuda::wait_for_previous_grid();

  const int warp = cuda::warp_index();
  if (warp < S::kMaxStages) {
    Platform::become_preparer();
    if (warp >= pass.stages) return;
    if (Platform::kSkipsUnusedQueries && !control.job.emits) {
      prepare_chunks<Platform::kSkipsUnusedQueries ? Task::kStateOnly : Task::kOutputs, S,
                     Platform>(p, maps, at_stage<Stage<S>>(pass, warp), control, warp, pass);
    } else {
      prepare_chunks<Task::kOutputs, S, Platform>(p, maps, at_stage<Stage<S>>(pass, warp), control,
                                                  warp, pass);
    }
  } else if (warp < S::kMaxStages + cuda::uniform(scan_warps<S>(control.job))) {
    Platform::become_scanner();
    Scanner<S, typename Platform::Mma> scanner(p, pass, control.job, warp - S::kMaxStages);
    if (control.job.emits) {
      scan_chunks(pass, control, [&](auto& stage, auto& factors, int /*done*/, auto meanwhile) {
        scanner.template step<true>(stage, factors, meanwhile);
      });
    } else {
      scan_chunks(pass, control, [&](auto& stage, auto& factors, int /*done*/, auto meanwhile) {
        scanner.template step<false>(stage, factors, meanwhile);
      });
    }
    scanner.finish(control.job);
    cuda::wait_for_previous_grid();
  }
}

// Of one scan.
struct Launch {
  cuda::LaunchShape shape;
  Pass pass;
};

template <class S>
Launch plan_launch(const Problem& p, const Context& context, const Schedule& schedule,
                   bool summarises) {
  constexpr int kStageBytes = sizeof(Stage<S>);
  constexpr int kControlBytes = sizeof(Control<S>);
  constexpr int kSmallestCardBytes = 99 * 1024;
  static_assert(2 * kStageBytes + kControlBytes <= kSmallestCardBytes);
  const int room = cuda::device_info(context.device.index).shared_bytes - kControlBytes;

  Pass pass{.schedule = schedule,
            .summarises = summarises,
            .invariant = context.invariant,
            .error_flag = context.error_flag};
  pass.stage_bytes = stage_bytes_of<S>(p);
  pass.stages = lesser(S::kMaxStages, room / pass.stage_bytes);
  const auto slices = [](int64_t columns, int width) {
    return ceil_div(static_cast<int>(columns), width);
  };
  pass.slices = slices(p.value_dim, S::kValues);
  pass.anchor_slices = pass.slices + (summarises ? slices(p.key_dim, S::kValues) : 0);
  if (summarises || schedule.hurry_from != kNever) {
    pass.anchor_slices = greater(pass.anchor_slices, slices(p.value_dim, kNarrowestSlice));
  }
  const int64_t blocks = p.value_heads * (schedule.anchors * pass.anchor_slices +
                                          (summarises ? 0 : p.sequences.count * pass.slices));
  const int shared_bytes = pass.stages * pass.stage_bytes + kControlBytes;
  // Two SMs share an instruction cache, so the blocks that summarise must not lie beside those that
  // write outputs. With overlap, blocks would go wherever the last kernel ends first.
  return {{blocks, S::kThreads, shared_bytes, /*overlap=*/!summarises}, pass};
}

template <class S, class Platform>
void launch_pass(const Problem& p, const Context& context, const Schedule& schedule,
                 bool summarises) {
  const auto [shape, pass] = plan_launch<S>(p, context, schedule, summarises);
  const typename Platform::Maps maps(p);
  if (schedule.inputs)
    return cuda::launch_pairs<chunked_kernel<S, Platform>>(context, shape, p, pass, maps);
  cuda::launch<chunked_kernel<S, Platform>>(context, shape, p, pass, maps);
}

}  // namespace dk::delta_rule::chunked
