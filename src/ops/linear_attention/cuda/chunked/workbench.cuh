// The workers' end of the pipeline: they take steps and panels, and store results.
#pragma once

#include <cstdint>

#include "ops/linear_attention/cuda/chunked/shared.cuh"

namespace dk::linear_attention::chunked {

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

}  // namespace dk::linear_attention::chunked
