// How the warps of a chunked kernel share a block's steps.
//
// One warp streams the steps' operands through a ring of panels. Three take turns to describe a
// step and its decays. The rest, the workers, each own 16 rows of every product. A Program says
// which steps a block has (for_steps), what they read (load), and what workers do (work).
#pragma once

#include <cstdint>
#include <numeric>

#include "ops/linear_attention/cuda/chunked/decays.cuh"
#include "ops/linear_attention/cuda/chunked/job.h"
#include "ops/linear_attention/cuda/gate.cuh"
#include "platform/cuda/device.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_copy_barrier.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::linear_attention::chunked {

inline constexpr int kHelperWarps = 4;
inline constexpr int kPlanners = kHelperWarps - 1;

// One chunk of one head, and the channels that a block takes of it.
struct Step {
  enum Kind : uint8_t { kEnd, kScan, kAttend, kKeyGradients };

  int sequence, batch, token, rows, chunk, head;
  int key, value;  // The first channels
  Kind kind;
  bool reverse;
  bool is_last;            // Of the steps that share their accumulators
  bool has_checkpoint[2];  // Forward, reverse

  // Fills in where chunk `index` of a sequence lies. It has no rows if there is no such chunk.
  __device__ __forceinline__ void place(const Job& job, const Sequence& in, int index, int size) {
    const int remaining = static_cast<int>(in.length) - index * size;
    batch = static_cast<int>(in.batch);
    token = static_cast<int>(in.begin) + index * size;
    rows = index < 0 ? 0 : greater(0, lesser(size, remaining));
    has_checkpoint[0] = index > 0 || job.scans[0].from;
    has_checkpoint[1] = remaining > size || job.scans[1].from;
  }
};

template <int kTokens>
struct Stage {
  Decays<kTokens> decays;
  Step step;
};

template <int kTokens>
using Panel = cuda::SharedTile<BFloat16, kTokens, kPanelColumns>;

// A panel's memory, as 64 rows of a checkpoint.
template <int kTokens>
using Band = cuda::SharedTile<BFloat16, kPanelColumns, kTokens>;

template <class Platform>
struct Shared {
  static constexpr int kTokens = Platform::kTokens;
  static constexpr int kWorkers = kTokens / 16;

  Panel<kTokens> ring[Platform::kRingPanels];
  cuda::SharedTile<BFloat16, kTokens, kTokens> scratch;
  Stage<kTokens> stages[kPlanners];
  float sums[(kWorkers + 4) * kTokens];  // For the decay's gradient
  cuda::Barrier loaded[Platform::kRingPanels], released[Platform::kRingPanels];
  cuda::Barrier planned[kPlanners], done[kPlanners];
  cuda::Barrier workers;
};

// A place in a ring of barriers.
template <int kSize>
struct Cursor {
  int index = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    const bool wraps = ++index == kSize;
    parity ^= wraps ? 1 : 0;
    index = wraps ? 0 : index;
  }
};

__device__ __forceinline__ void arrive_as_warp(cuda::Barrier& barrier) {
  __syncwarp();
  if (cuda::lane_index() == 0) barrier.arrive();
}

template <class Platform>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Job& job, const typename Platform::Maps& maps)
      : job_(job), maps_(maps) {}

  __device__ __forceinline__ void tokens(Source source, const Step& step, int channel) {
    const int head = job_.sources[source].size[2] == 1 ? 0 : step.head;
    load(source, {step.batch, step.token, head, channel}, step.rows, false);
  }

  // A Panel, or a Band. A checkpoint that does not exist is read past its end, as zeros.
  __device__ __forceinline__ void checkpoint(bool reverse, const Step& step, int key, int value,
                                             bool is_band) {
    key = (reverse ? step.has_checkpoint[1] : step.has_checkpoint[0]) ? key : job_.keys;
    load(reverse ? kGradients : kStates, {step.chunk, key, step.head, value}, job_.keys - key,
         is_band);
  }

 private:
  // Only the first `rows` rows exist.
  __device__ __forceinline__ void load(Source source, cuda::BoxOrigin at, int rows, bool is_band) {
    auto& shared = *cuda::dynamic_shared<Shared<Platform>>();
    const cuda::BoxedTensor& tensor = job_.sources[source];
    auto* boxes = reinterpret_cast<Panel<kPanelColumns>*>(&shared.ring[cursor_.index]);
    cuda::Barrier& loaded = shared.loaded[cursor_.index];
    shared.released[cursor_.index].wait(cursor_.parity ^ 1U);
    cursor_.advance();
    const bool is_plain = rows >= Platform::kTokens || at.token + rows >= tensor.size[1];
    if (is_plain && Platform::load_boxes(boxes, maps_, source, at, is_band, loaded)) return;
#pragma unroll 1
    for (int box = 0; box < Platform::kTokens / kPanelColumns; ++box) {
      copy(boxes[box], tensor, at, rows);
      at.channel += is_band ? kPanelColumns : 0;
      at.token += is_band ? 0 : kPanelColumns;
      rows -= is_band ? 0 : kPanelColumns;
    }
    cuda::hold_for_copies(loaded);
    arrive_as_warp(loaded);
  }

  static __device__ __forceinline__ void copy(Panel<kPanelColumns>& box,
                                              const cuda::BoxedTensor& tensor, cuda::BoxOrigin at,
                                              int rows) {
    const int row = cuda::lane_index() / 8;
    const int column = cuda::lane_index() % 8 * 8;
    const View<4>& view = tensor.view;
    if (at.channel + column >= tensor.size[3]) rows = 0;
    int64_t from = view.offset(at.batch, at.token + row, at.head, at.channel + column);
#pragma unroll 2
    for (int r = row; r < kPanelColumns; r += 4, from += 4 * view.stride[1]) {
      cuda::copy_async(box.at(r, column), view.pointer<BFloat16>() + (r < rows ? from : 0),
                       r < rows);
    }
  }

  const Job& job_;
  const typename Platform::Maps& maps_;
  Cursor<Platform::kRingPanels> cursor_;
};

// What every worker has.
template <class Platform>
class Workbench {
 public:
  static constexpr int kTokens = Platform::kTokens;
  static constexpr int kPanels = kTokens / kPanelColumns;
  using Mma = typename Platform::Mma;

  __device__ __forceinline__ Workbench(const Job& job, int warp) : job(job), warp(warp) {}

  static __device__ __forceinline__ Shared<Platform>& shared() {
    return *cuda::dynamic_shared<Shared<Platform>>();
  }
  static __device__ __forceinline__ Panel<kTokens>& panel(int slot) { return shared().ring[slot]; }
  static __device__ __forceinline__ Panel<kTokens>& scratch(int index) {
    return reinterpret_cast<Panel<kTokens>*>(&shared().scratch)[index];
  }

  // The slot of the next panel, once that is there.
  __device__ __forceinline__ int acquire() {
    const int slot = cursor_.index;
    shared().loaded[slot].wait(cursor_.parity);
    cursor_.advance();
    return slot;
  }

  // The keys' panel, which follows the queries' unless they are the same.
  __device__ __forceinline__ int acquire_other(int slot) {
    return job.p.key_is_query ? slot : acquire();
  }

  // Call it between acquiring panels and multiplying them. TMA did not load a short chunk's.
  __device__ __forceinline__ void receive(const Step& step) const {
    if (step.rows < kTokens) Mma::publish_tiles();
  }

  static __device__ __forceinline__ void release(int slot) {
    arrive_as_warp(shared().released[slot]);
  }

  static __device__ __forceinline__ void release_both(int slot, int other) {
    release(slot);
    if (other != slot) release(other);
  }

  // The halves of a barrier over the workers.
  static __device__ __forceinline__ void arrive() { arrive_as_warp(shared().workers); }
  __device__ __forceinline__ void wait_for_workers() {
    shared().workers.wait(parity_);
    parity_ ^= 1U;
  }

  [[nodiscard]] __device__ __forceinline__ int barrier_parity() const {
    return static_cast<int>(parity_);
  }

  // Puts a 16x16 block in this warp's rows of `to`.
  template <class Tile>
  __device__ __forceinline__ void put(Tile& to, int column,
                                      const cuda::RegisterTile<BFloat16, 16>& block) const {
    Mma::store_block(to, 16 * warp, column, block);
  }

  __device__ __forceinline__ void put(Panel<kTokens>& to,
                                      const cuda::Accumulator<kPanelColumns>& rows) const {
    __syncwarp();  // Other lanes have read what this replaces.
#pragma unroll
    for (int block = 0; block < kPanelColumns / 16; ++block) {
      put(to, 16 * block, cuda::round_to<BFloat16>(rows.block(block)));
    }
  }

  // Writes this warp's rows of a panel that begins at `at`, by way of `buffer`. The tensor has
  // `rows` rows from there, and `channels` in all.
  __device__ __forceinline__ void store(const cuda::Accumulator<kPanelColumns>& results,
                                        Panel<kTokens>& buffer, const View<4>& to,
                                        cuda::BoxOrigin at, int rows, int channels) const {
    put(buffer, results);
    __syncwarp();
    const int lane = cuda::fresh_lane();
    const int row = 16 * warp + lane / 8;
    const int column = lane % 8 * 8;
    if (at.channel + column >= channels) rows = 0;
    int64_t offset = to.offset(at.batch, at.token + row, at.head) + at.channel + column;
#pragma unroll
    for (int i = 0; i < 16; i += 4, offset += 4 * to.stride[1]) {
      cuda::store_if(row + i < rows, to.pointer<BFloat16>() + offset,
                     *reinterpret_cast<const uint4*>(buffer.at(row + i, column)));
    }
  }

  const Job& job;
  int warp;

 private:
  Cursor<Platform::kRingPanels> cursor_;
  uint32_t parity_ = 0;
};

// The accumulators of a panel's columns.
template <int kColumns>
__device__ __forceinline__ auto& panel_of(cuda::Accumulator<kColumns>& all, int index) {
  return *reinterpret_cast<cuda::Accumulator<kPanelColumns>*>(all.x[index * kPanelColumns / 8]);
}

template <class Platform, class Program>
__device__ __forceinline__ void plan_steps(const Job& job, const Program& program, int planner) {
  constexpr int kTokens = Platform::kTokens;
  auto& shared = *cuda::dynamic_shared<Shared<Platform>>();
  Stage<kTokens>& stage = shared.stages[planner];
  const int lane = cuda::lane_index();
  Cursor<kPlanners> cursor;
  program.for_steps(job, [&](const Step& step) {
    if (cursor.index == planner) {
      uint32_t gates[kTokens / cuda::kWarpSize];
#pragma unroll
      for (int i = 0; i < kTokens / cuda::kWarpSize; ++i) {
        const int row = i * cuda::kWarpSize + lane;
        gates[i] = row < step.rows ? fetch_gate(job.p, step.batch, step.token + row, step.head) : 0;
      }
      shared.done[planner].wait(cursor.parity ^ 1U);
      if (lane == 0) stage.step = step;
      const int shift = job.p.decay_last ? 1 : 0;
#pragma unroll
      for (int i = 0; i < kTokens / cuda::kWarpSize; ++i) {
        const int row = i * cuda::kWarpSize + lane;
        stage.decays.edge[row + shift] = row < step.rows ? gamma_of(job.p, gates[i]) : 1;
      }
      stage.decays.edge[shift == 0 ? kTokens : 0] = 1;
      __syncwarp();
      stage.decays.multiply_edges(step.reverse);
      arrive_as_warp(shared.planned[planner]);
    }
    cursor.advance();
  });
  if (cursor.index != planner) return;
  shared.done[planner].wait(cursor.parity ^ 1U);
  if (lane == 0) stage.step.kind = Step::kEnd;
  arrive_as_warp(shared.planned[planner]);
}

// A worker's way through the steps.
template <class Platform>
class Steps {
 public:
  // Waits for the current step.
  __device__ __forceinline__ Stage<Platform::kTokens>& stage() const {
    auto& shared = *cuda::dynamic_shared<Shared<Platform>>();
    shared.planned[cursor_.index].wait(cursor_.parity);
    return shared.stages[cursor_.index];
  }

  [[nodiscard]] __device__ __forceinline__ int kind() const {
    return cuda::uniform(stage().step.kind);
  }

  // Calls `function(step, decays)` for the current step, and leaves it. Returns step.is_last.
  template <class Function>
  __device__ __forceinline__ bool take(Function function) {
    Stage<Platform::kTokens>& current = stage();
    function(current.step, current.decays);
    const bool is_last = cuda::uniform(current.step.is_last ? 1 : 0) != 0;
    arrive_as_warp(cuda::dynamic_shared<Shared<Platform>>()->done[cursor_.index]);
    cursor_.advance();
    return is_last;
  }

 private:
  Cursor<kPlanners> cursor_;
};

template <class Platform>
inline constexpr int kThreads = (kHelperWarps + Shared<Platform>::kWorkers) * cuda::kWarpSize;

template <class Platform, class Program>
__global__ void __launch_bounds__(kThreads<Platform>, Platform::kBlocksPerMultiprocessor)
    chunked_kernel(const __grid_constant__ Job job, const __grid_constant__ Program program,
                   const __grid_constant__ typename Platform::Maps maps) {
  constexpr int kWorkers = Shared<Platform>::kWorkers;
  auto& shared = *cuda::dynamic_shared<Shared<Platform>>();
  const auto thread = static_cast<int>(threadIdx.x);
  maps.prefetch(job, thread - cuda::kWarpSize);
  if (thread < Platform::kRingPanels) {
    shared.loaded[thread].init(1);
    shared.released[thread].init(kWorkers);
  }
  if (thread < kPlanners) {
    shared.planned[thread].init(1);
    shared.done[thread].init(kWorkers);
  }
  if (thread == 0) shared.workers.init(kWorkers);
  Platform::Mma::publish_tiles();
  __syncthreads();
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  if (job.p.sequences.cu_seqlens) program.handle_unused(job);

  const int warp = cuda::warp_index();
  if (warp < kHelperWarps) {
    Platform::become_helper();
    if (warp == kPlanners) {
      Loader<Platform> loader(job, maps);
      program.for_steps(job, [&](const Step& step) { program.load(job, step, loader); });
      cuda::wait_for_copies();
    } else {
      plan_steps<Platform>(job, program, warp);
    }
  } else {
    Platform::become_worker();
    Workbench<Platform> bench(job, warp - kHelperWarps);
    Steps<Platform> steps;
    for (int kind = steps.kind(); kind != Step::kEnd; kind = steps.kind()) {
      program.work(bench, steps, kind);
    }
  }
}

// Reports the faulty sequences of a packed call, and zeroes the rows of job.out between sequences.
__device__ __forceinline__ void handle_unused_rows(const Job& job) {
  const Sequences& sequences = job.p.sequences;
  const cuda::Share share = cuda::share_of_grid();
  for (int64_t n = share.index; n < sequences.count; n += share.count) {
    cuda::report_faults(sequences[n], job.error_flag);
  }
  cuda::zero_gaps(sequences, job.out, job.out_heads, job.values);
}

// Blocks stay, and take every so-manieth task. Where the kinds of task repeat with `period`, the
// number of blocks is made coprime to it, so that each gets all kinds.
template <class Platform, class Program>
void launch_program(const Job& job, const Context& context, const Program& program,
                    int period = 1) {
  static_assert(sizeof(Shared<Platform>) <= Platform::kSharedLimit);
  int blocks =
      Platform::kBlocksPerMultiprocessor * cuda::device_info(context.device.index).multiprocessors;
  while (blocks < program.tasks && std::gcd(blocks, period) > 1) --blocks;
  const cuda::LaunchShape shape = {lesser(blocks, program.tasks), kThreads<Platform>,
                                   sizeof(Shared<Platform>), /*overlap=*/true};
  cuda::launch<chunked_kernel<Platform, Program>>(context, shape, job, program,
                                                  typename Platform::Maps(job));
}

}  // namespace dk::linear_attention::chunked
