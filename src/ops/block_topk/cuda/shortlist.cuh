// One thread's best keys, sorted in registers. Newcomers wait in shared memory until a whole warp
// merges its queues at once, by networks of comparisons in which no lane diverges.
#pragma once

#include <cstdint>

#include "ops/block_topk/keys.h"
#include "platform/cuda/math.cuh"

namespace dk::block_topk {

__device__ __forceinline__ void put_in_order(Key& high, Key& low) {
  const Key larger = greater(high, low);
  low ^= high ^ larger;  // Written as a minimum, it would compare them again.
  high = larger;
}

// Batcher's odd-even merge of the two sorted halves of every kStep-th key among kCount from kFirst.
template <int kFirst, int kCount, int kStep = 1, int kSize>
__device__ __forceinline__ void merge_halves(Key (&keys)[kSize]) {
  if constexpr (2 * kStep >= kCount) {
    put_in_order(keys[kFirst], keys[kFirst + kStep]);
  } else {
    merge_halves<kFirst, kCount, 2 * kStep>(keys);
    merge_halves<kFirst + kStep, kCount, 2 * kStep>(keys);
#pragma unroll
    for (int i = kStep; i + kStep < kCount; i += 2 * kStep) {
      put_in_order(keys[kFirst + i], keys[kFirst + i + kStep]);
    }
  }
}

template <int kFirst, int kCount, int kSize>
__device__ __forceinline__ void sort_descending(Key (&keys)[kSize]) {
  if constexpr (kCount > 1) {
    sort_descending<kFirst, kCount / 2>(keys);
    sort_descending<kFirst + kCount / 2, kCount / 2>(keys);
    merge_halves<kFirst, kCount>(keys);
  }
}

class Shortlist {
 public:
  static constexpr int kSize = 32;
  static constexpr int kQueue = 16;

  // Keeps `wanted` keys, at the end of the list. `queue` has every 32nd key for this thread.
  __device__ __forceinline__ Shortlist(int wanted, Key* queue) : queue_(queue) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) best[i] = i < kSize - wanted ? kAboveAll : kNoKey;
  }

  // What a key must beat.
  [[nodiscard]] __device__ __forceinline__ Key worst() const { return best[kSize - 1]; }
  [[nodiscard]] __device__ __forceinline__ int waiting() const { return waiting_; }

  __device__ __forceinline__ void push(Key key) { queue_[waiting_++ * cuda::kWarpSize] = key; }

  __device__ __forceinline__ void merge() {
    Key fresh[kQueue];
#pragma unroll
    for (int i = 0; i < kQueue; ++i) fresh[i] = i < waiting_ ? queue_[i * cuda::kWarpSize] : kNoKey;
    waiting_ = 0;
    sort_descending<0, kQueue>(fresh);
    // These are the best of both lists, falling and then rising: a bitonic merge sorts them.
#pragma unroll
    for (int i = 0; i < kQueue; ++i) best[kSize - 1 - i] = greater(best[kSize - 1 - i], fresh[i]);
#pragma unroll
    for (int stage = 1; stage <= 5; ++stage) {
      const int distance = kSize >> stage;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if ((i & distance) == 0) put_in_order(best[i], best[i | distance]);
      }
    }
  }

  Key best[kSize];

 private:
  Key* queue_;
  int waiting_ = 0;
};

}  // namespace dk::block_topk
