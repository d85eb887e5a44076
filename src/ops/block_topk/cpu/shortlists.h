// The best keys of several queries, one to a lane. Newcomers wait until all lanes merge their
// queues at once, by bitonic networks without a branch on a key. Only *.simd.cpp files may include
// this.
#pragma once

#include <cstdint>

#include "ops/block_topk/keys.h"
#include "platform/cpu/simd.h"
#include "platform/cpu/tasks.h"

namespace dk::block_topk::DK_ISA {

namespace simd = cpu::DK_ISA;
using simd::Floats;
using simd::kLanes;

// Half the lanes' keys. Most processors have a minimum and maximum for float64, but not for int64.
using Doubles = double __attribute__((vector_size(kLanes * 4), may_alias));

DK_INLINE void put_in_order(Doubles& high, Doubles& low) {
  const Doubles a = high;
  const Doubles b = low;
#if defined(DK_ISA_AVX512)
  high = _mm512_maskz_max_pd(0xff, a, b);
  low = _mm512_maskz_min_pd(0xff, a, b);
#elif defined(DK_ISA_AVX2)
  high = _mm256_max_pd(a, b);
  low = _mm256_min_pd(a, b);
#elif defined(DK_ISA_NEON)
  high = vmaxq_f64(a, b);
  low = vminq_f64(a, b);
#else
  high = a > b ? a : b;
  low = a < b ? a : b;
#endif
}

class Shortlists {
 public:
  Shortlists() = default;

  // With room for `wanted` >= 1 keys of each lane.
  DK_INLINE Shortlists(int64_t wanted, cpu::Arena<float>& arena) {
    while (size_ < wanted) size_ *= 2;
    room_ = lesser(size_, greater<int64_t>(size_ / 2, 16));
    best_ = reinterpret_cast<Key*>(arena.take(2 * kLanes * size_));
    queue_ = reinterpret_cast<Key*>(arena.take(2 * kLanes * room_));
    wanted_ = wanted;
  }

  DK_INLINE void clear() {
    memset(best_, 0, size_ * kLanes * sizeof(Key));
    for (float& threshold : thresholds) threshold = score_of(kNoKey);
    clear_queues();
  }

  [[nodiscard]] DK_INLINE Key at(int64_t rank, int64_t lane) const {
    return best_[rank * kLanes + lane];
  }

  // Offers `key_of(j)` for each bit j of `hopeful`, until the lane's queue is full. Returns the
  // bits that are left.
  template <class KeyOf>
  DK_INLINE uint32_t offer(int64_t lane, uint32_t hopeful, KeyOf key_of) {
    const Key worst = at(wanted_ - 1, lane);
    const int64_t room = room_;
    int64_t waiting = waiting_[lane];
    for (; hopeful != 0 && waiting < room; hopeful &= hopeful - 1) {
      // A key that is no better may stay in the queue: the merge drops it.
      const Key key = key_of(__builtin_ctz(hopeful));
      queue_[waiting * kLanes + lane] = key;
      waiting += key > worst ? 1 : 0;
    }
    waiting_[lane] = static_cast<int32_t>(waiting);
    return hopeful;
  }

  void merge() {
    for (int64_t run = 2; run <= room_; run *= 2) {
      compare_all(queue_, room_, run / 2, run - 1);
      sort_bitonic_runs(queue_, room_, run / 2);
    }
    for (int64_t i = 0; i < room_; ++i) {
      compare(best_ + (size_ - 1 - i) * kLanes, queue_ + i * kLanes);
    }
    sort_bitonic_runs(best_, size_, size_);
    for (int64_t lane = 0; lane < kLanes; ++lane)
      thresholds[lane] = score_of(at(wanted_ - 1, lane));
    clear_queues();
  }

  float thresholds[kLanes] = {};  // No lower score can enter a lane's list.

 private:
  DK_INLINE void clear_queues() {
    memset(queue_, 0, room_ * kLanes * sizeof(Key));
    memset(waiting_, 0, sizeof(waiting_));
  }

  DK_INLINE static void compare(Key* high, Key* low) {
    put_in_order(reinterpret_cast<Doubles*>(high)[0], reinterpret_cast<Doubles*>(low)[0]);
    put_in_order(reinterpret_cast<Doubles*>(high)[1], reinterpret_cast<Doubles*>(low)[1]);
  }

  // Pairs each index that lacks `bit` with the one that differs from it by `flip`.
  DK_INLINE static void compare_all(Key* keys, int64_t count, int64_t bit, int64_t flip) {
    for (int64_t i = 0; i < count; i = (i + bit + 1) & ~bit) {
      compare(keys + i * kLanes, keys + (i ^ flip) * kLanes);
    }
  }

  DK_INLINE static void sort_bitonic_runs(Key* keys, int64_t count, int64_t run) {
    for (int64_t bit = run / 2; bit > 0; bit /= 2) compare_all(keys, count, bit, bit);
  }

  int64_t wanted_ = 1;
  int64_t size_ = 4;  // A power of two, as is `room_`.
  int64_t room_ = 4;
  Key* best_ = nullptr;   // [rank, lane]
  Key* queue_ = nullptr;  // [place, lane]
  int32_t waiting_[kLanes] = {};
};

}  // namespace dk::block_topk::DK_ISA
