// A sequence's Turn as cuda_step works it out. Every thread does so before it can read anything
// else, so this keeps to 32 bits, which takes a quarter of the instructions.
#pragma once

#include <cstdint>

#include "ops/mixer/turn.h"

namespace dk::mixer::step {

// An optional index tensor.
class Indices {
 public:
  explicit Indices(const View<1>& view)
      : data_(static_cast<const char*>(view.data)),
        stride_(view.stride[0] * size_of(view.dtype)),
        bytes_(view ? static_cast<int>(size_of(view.dtype)) : 0) {}

  // Read now and put together later, so that reads can overlap.
  struct Bits {
    int low, high;
    bool wide;

    // Numbers beyond 32 bits stay out of every range.
    [[nodiscard]] __device__ __forceinline__ int value() const {
      return wide && high != low >> 31 ? (high >> 31) ^ INT32_MAX : low;
    }
  };

  template <bool kMayBeBool = false, class Word = int>
  [[nodiscard]] __device__ __forceinline__ Bits fetch(uint32_t n, int absent) const {
    const char* at = data_ + n * stride_;
    Bits bits = {absent, 0, bytes_ == 8};
    if (kMayBeBool && bytes_ == 1) bits.low = *reinterpret_cast<const uint8_t*>(at);
    if (bytes_ >= 4) bits.low = reinterpret_cast<const Word*>(at)[0];
    if (bits.wide) bits.high = reinterpret_cast<const Word*>(at)[1];
    return bits;
  }

  __device__ __forceinline__ explicit operator bool() const { return bytes_ != 0; }

 private:
  const char* data_;
  int64_t stride_;
  int bytes_;
};

// What decides a Course. Each number fits 32 bits.
struct CourseRules {
  explicit CourseRules(const Problem& p)
      : boundaries(p.rule.sequences.cu_seqlens),
        read_slots(p.rule.sequences.read_slots),
        write_slots(p.rule.sequences.write_slots),
        fresh(p.rule.sequences.fresh),
        rejected(p.rejected),
        tokens(static_cast<int>(p.rule.sequences.tokens)),
        first_valid_slot(static_cast<int>(p.rule.sequences.first_valid_slot)),
        slots(static_cast<int>(p.rule.sequences.final_slots)),
        capacity(static_cast<int>(p.capacity)),
        longest_logged(p.journal && !p.commits ? capacity : -1),
        longest_spread(static_cast<int>(lesser<int64_t>(p.slots_per_sequence, INT32_MAX))),
        longest_kept(static_cast<int>(lesser<int64_t>(p.handover.limit, INT32_MAX))) {}

  static bool fit(const Sequences& sequences) {
    return greater(sequences.tokens, greater(sequences.final_slots, sequences.first_valid_slot)) <=
           INT32_MAX / 2;
  }

  Indices boundaries, read_slots, write_slots, fresh, rejected;
  int tokens, first_valid_slot;
  int slots;  // kNoSlot without pools
  int capacity, longest_logged, longest_spread, longest_kept;
};

// See Sequence and Turn for the meaning of each field.
struct Course {
  static constexpr int kNone = kNoSlot;

  // All but what depends on the journal.
  __device__ __forceinline__ void start(const CourseRules& rules, uint32_t n) {
    const auto row = static_cast<int>(n);
    const Indices::Bits bits[] = {
        rules.read_slots.fetch(n, row), rules.write_slots.fetch(n, row),
        rules.boundaries.fetch(n, 0),   rules.boundaries.fetch(n + 1, rules.tokens),
        rules.fresh.fetch<true>(n, 0),  rules.rejected.fetch(n, 0)};
    const int read = bits[0].value();
    const int write = bits[1].value();
    const int end = bits[3].value();
    batch = rules.boundaries ? 0 : row;
    begin = bits[2].value();
    const bool in_range = begin >= 0 && end >= begin && end <= rules.tokens;
    length = in_range ? end - begin : 0;
    const bool reads = rules.slots != kNone && bits[4].value() == 0;
    const bool writes = rules.slots != kNone && write >= rules.first_valid_slot;
    const bool used = read >= rules.first_valid_slot;
    const bool in_pool = !(reads && read >= rules.slots) && !(writes && write >= rules.slots);
    faults = !in_range ? DK_FLAG_BAD_LENGTHS : (used && !in_pool ? DK_FLAG_BAD_SLOT : 0);
    padding = !used || faults != 0;
    read_slot = reads && !padding ? read : kNone;
    write_slot = writes && !padding ? write : kNone;
    pending = reads && !padding ? bits[5].value() : 0;  // For now, the rejected tokens
    spreads = length > 0 && length <= rules.longest_spread;
    handed_over = length > rules.longest_kept;
    logs = length <= rules.longest_logged && write_slot != kNone;
  }

  // `stored` is the count in the read slot's journal, or 0 if that is not read.
  __device__ __forceinline__ void finish(const CourseRules& rules, float stored) {
    const int rejected = pending;
    const bool sound = stored >= 0 && stored <= static_cast<float>(rules.capacity);
    const int count = sound ? static_cast<int>(stored) : 0;
    if (!sound || rejected < 0 || rejected > count) {
      padding = true;
      faults = DK_FLAG_BAD_LENGTHS;
    }
    pending = padding ? 0 : count - rejected;
    folds = logs && (read_slot != write_slot || pending + length > rules.capacity);
  }

  [[nodiscard]] __device__ __forceinline__ int first_entry() const { return folds ? 0 : pending; }

  int batch, begin, length, read_slot, write_slot, pending, faults;
  bool padding, logs, folds, spreads, handed_over;
};

}  // namespace dk::mixer::step
