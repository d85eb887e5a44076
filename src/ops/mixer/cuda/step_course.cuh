// A sequence's Turn as the step kernels work it out. Every thread does so before it can read
// anything else, so this keeps to 32 bits, which takes a quarter of the instructions.
#pragma once

#include <cstdint>

#include "ops/mixer/turn.h"
#include "platform/cuda/tiles.cuh"

namespace dk::mixer::step {

// One of the numbers that a sequence has, from an optional index tensor.
struct Number {
  enum Kind { kReadSlot, kWriteSlot, kBegin, kEnd, kFresh, kRejected, kKinds };

  // Sequence n has the element n + `ahead`.
  explicit Number(const View<1>& view, int64_t absent = 0, int ahead = 0)
      : data(static_cast<const char*>(view.data)),
        stride(view.stride[0] * size_of(view.dtype)),
        bytes(view ? static_cast<int>(size_of(view.dtype)) : 0),
        absent(static_cast<int>(absent)) {
    if (view) data += ahead * stride;
  }

  const char* data;
  int64_t stride;
  int bytes;
  int absent;
};

// What decides a Course. Each number fits 32 bits.
struct CourseRules {
  explicit CourseRules(const Problem& p)
      : numbers{Number(p.rule.sequences.read_slots),
                Number(p.rule.sequences.write_slots),
                Number(p.rule.sequences.cu_seqlens),
                Number(p.rule.sequences.cu_seqlens, p.rule.sequences.tokens, 1),
                Number(p.rule.sequences.fresh),
                Number(p.rejected)},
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

  Number numbers[Number::kKinds];
  int tokens, first_valid_slot;
  int slots;  // kNoSlot without pools
  int capacity, longest_logged, longest_spread, longest_kept;
};

// Each of a warp's first lanes reads one kind of number, so that all take one load.
class LaneNumber {
 public:
  __device__ __forceinline__ explicit LaneNumber(const CourseRules& rules) {
    const int kind = lesser(cuda::lane_index(), Number::kKinds - 1);
    const Number& number = rules.numbers[kind];
    at_ = number.data + blockIdx.z * number.stride;
    bytes_ = number.bytes;
    absent_ = kind <= Number::kWriteSlot ? static_cast<int>(blockIdx.z) : number.absent;
  }

  // Read now and put together later, so that reads can overlap.
  struct Bits {
    int low, high;
  };

  // Another kernel may be writing them.
  [[nodiscard]] __device__ __forceinline__ Bits fetch() const {
    const auto* words = reinterpret_cast<const volatile int*>(at_);
    Bits bits = {absent_, 0};
    if (bytes_ == 1) bits.low = *reinterpret_cast<const volatile uint8_t*>(at_);
    if (bytes_ >= 4) bits.low = words[0];
    if (bytes_ == 8) bits.high = words[1];
    return bits;
  }

  // Numbers beyond 32 bits stay out of every range.
  [[nodiscard]] __device__ __forceinline__ int value(Bits bits) const {
    return bytes_ == 8 && bits.high != bits.low >> 31 ? (bits.high >> 31) ^ INT32_MAX : bits.low;
  }
  [[nodiscard]] __device__ __forceinline__ int read() const { return value(fetch()); }

 private:
  const char* at_;
  int bytes_, absent_;
};

// See Sequence and Turn for the meaning of each field.
struct Course {
  static constexpr int kNone = kNoSlot;

  // All but what depends on the journal. `own` is what the lane's LaneNumber read.
  __device__ __forceinline__ void start(const CourseRules& rules, int own) {
    int numbers[Number::kKinds];
#pragma unroll
    for (int kind = 0; kind < Number::kKinds; ++kind) {
      numbers[kind] = __shfl_sync(cuda::kAllLanes, own, kind);
    }
    const int read = numbers[Number::kReadSlot];
    const int write = numbers[Number::kWriteSlot];
    const int end = numbers[Number::kEnd];
    batch = rules.numbers[Number::kBegin].bytes != 0 ? 0 : static_cast<int>(blockIdx.z);
    begin = numbers[Number::kBegin];
    const bool in_range = begin >= 0 && end >= begin && end <= rules.tokens;
    length = in_range ? end - begin : 0;
    if (!in_range) begin = 0;  // Addresses are found from it even for no tokens.
    const bool reads = rules.slots != kNone && numbers[Number::kFresh] == 0;
    const bool writes = rules.slots != kNone && write >= rules.first_valid_slot;
    const bool used = read >= rules.first_valid_slot;
    const bool in_pool = !(reads && read >= rules.slots) && !(writes && write >= rules.slots);
    faults = !in_range ? DK_FLAG_BAD_LENGTHS : (used && !in_pool ? DK_FLAG_BAD_SLOT : 0);
    padding = !used || faults != 0;
    read_slot = reads && !padding ? read : kNone;
    write_slot = writes && !padding ? write : kNone;
    pending = reads && !padding ? numbers[Number::kRejected] : 0;  // For now, the rejected tokens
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
  // The write slot's count after the call.
  [[nodiscard]] __device__ __forceinline__ float entries() const {
    return static_cast<float>(logs ? first_entry() + length : 0);
  }
  // A state that is handed over already includes the journal.
  [[nodiscard]] __device__ __forceinline__ int replayed() const {
    return handed_over ? 0 : pending;
  }

  int batch, begin, length, read_slot, write_slot, pending, faults;
  bool padding, logs, folds, spreads, handed_over;
};

}  // namespace dk::mixer::step
