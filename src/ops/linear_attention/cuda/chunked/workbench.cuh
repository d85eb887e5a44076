// The workers' end of the pipeline: they take steps and panels, and store results.
#pragma once

#include <cstdint>

#include "ops/linear_attention/cuda/chunked/shared.cuh"

namespace dk::linear_attention::chunked {

// Consecutive panels of the ring.
template <class Platform>
struct Panels {
  [[nodiscard]] __device__ __forceinline__ int slot(int i) const {
    return first + i - (first + i >= Platform::kRingPanels ? Platform::kRingPanels : 0);
  }

  __device__ __forceinline__ Panel<Platform::kTokens>& operator[](int i) const {
    return cuda::dynamic_shared<Shared<Platform>>()->ring[slot(i)];
  }

  // If they begin with pairs of the queries and the keys, which may be one panel each.
  [[nodiscard]] __device__ __forceinline__ auto& readers(int i) const { return (*this)[pair * i]; }
  [[nodiscard]] __device__ __forceinline__ auto& writers(int i) const {
    return (*this)[pair * i + pair - 1];
  }

  __device__ __forceinline__ void release(int begin, int end) const {
    auto& shared = *cuda::dynamic_shared<Shared<Platform>>();
#pragma unroll 1
    for (int i = begin; i < end; ++i) shared.released[slot(i)].arrive();
  }

  __device__ __forceinline__ void release() const { release(0, count); }

  int first, count;
  int pair;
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
  static __device__ __forceinline__ Panel<kTokens>& scratch(int index) {
    return reinterpret_cast<Panel<kTokens>*>(&shared().scratch)[index];
  }

  // Waits for the next panels: pairs of the queries and the keys, then others.
  __device__ __forceinline__ Panels<Platform> acquire(const Step& step, int pairs, int others) {
    const int pair = job.p.key_is_query ? 1 : 2;
    const Panels<Platform> panels = {cursor_.index, pairs * pair + others, pair};
    const bool is_short = step.rows < kTokens;
#pragma unroll 1
    for (int i = 0; i < panels.count; ++i, cursor_.advance()) {
      shared().loaded[cursor_.index].wait(cursor_.parity);
    }
    __syncwarp();
    if (is_short) Mma::publish_tiles();  // TMA did not load them.
    return panels;
  }

  // The halves of a barrier over the workers.
  static __device__ __forceinline__ void arrive() { shared().workers.arrive(); }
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

  // Puts this warp's rows in the scratch panels from `first`.
  template <int kColumns>
  __device__ __forceinline__ void put(int first, const cuda::Accumulator<kColumns>& rows) const {
    __syncwarp();  // Other lanes have read what this replaces.
#pragma unroll
    for (int block = 0; block < kColumns / 16; ++block) {
      put(scratch(first + block / 4), block % 4 * 16, cuda::round_to<BFloat16>(rows.block(block)));
    }
  }

  // Writes this warp's rows of a tile that begins at `at`, by way of those scratch panels. The
  // tensor has `rows` rows from there, and `channels` in all.
  template <int kColumns>
  __device__ __forceinline__ void store(const cuda::Accumulator<kColumns>& results, int first,
                                        const View<4>& to, cuda::BoxOrigin at, int rows,
                                        int channels) const {
    put(first, results);
    __syncwarp();
    const int lane = cuda::fresh_lane();
    const int row = 16 * warp + lane / 8;
    const int column = lane % 8 * 8;
    uint4 pieces[kColumns / 16];
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) {
      pieces[i] =
          *reinterpret_cast<const uint4*>(scratch(first + i / 4).at(row + i % 4 * 4, column));
    }
    int64_t offset = to.offset(at.batch, at.token + row, at.head) + at.channel + column;
#pragma unroll
    for (int i = 0; i < 4; ++i, offset += 4 * to.stride[1]) {
#pragma unroll
      for (int j = 0; j < kColumns; j += kPanelColumns) {
        cuda::store_if(row + 4 * i < rows && at.channel + column + j < channels,
                       to.pointer<BFloat16>() + offset + j, pieces[j / 16 + i]);
      }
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
    const bool is_last = cuda::uniform(current.step.is_last ? 1 : 0) != 0;
    function(current.step, current.decays);
    cuda::dynamic_shared<Shared<Platform>>()->done[cursor_.index].arrive();
    cursor_.advance();
    return is_last;
  }

 private:
  Cursor<kPlanners> cursor_;
};

}  // namespace dk::linear_attention::chunked
