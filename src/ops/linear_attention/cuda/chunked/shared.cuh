// What the warps of a chunked kernel hand to each other in shared memory.
#pragma once

#include <cstdint>

#include "ops/linear_attention/cuda/chunked/decays.cuh"
#include "ops/linear_attention/cuda/chunked/job.h"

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
  bool is_last;   // Of the steps that share their accumulators
  bool is_final;  // Of a scan through its sequence
  bool has_state, has_gradient;

  [[nodiscard]] __device__ __forceinline__ bool has_checkpoint(bool of_reverse) const {
    return of_reverse ? has_gradient : has_state;
  }

  // Fills in where chunk `index` of a sequence lies. It has no rows if there is no such chunk.
  __device__ __forceinline__ void place(const Job& job, const Sequence& in, int index, int size) {
    const int remaining = static_cast<int>(in.length) - index * size;
    batch = static_cast<int>(in.batch);
    token = static_cast<int>(in.begin) + index * size;
    rows = index < 0 ? 0 : greater(0, lesser(size, remaining));
    has_state = index > 0 || job.scans[0].from;
    has_gradient = remaining > size || job.scans[1].from;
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
  // Every lane arrives and waits for itself. racecheck can follow no other order.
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

}  // namespace dk::linear_attention::chunked
