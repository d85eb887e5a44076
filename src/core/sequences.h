// Where each sequence of a call lies among the tokens, and which state slots it uses.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace dk {

inline constexpr int64_t kNoSlot = -1;

struct Sequence {
  int64_t batch = 0;  // Its row of the token tensors.
  int64_t begin = 0;  // Its first token in that row.
  int64_t length = 0;
  int64_t read_slot = kNoSlot;   // kNoSlot: start from zeros.
  int64_t write_slot = kNoSlot;  // kNoSlot: store no final state.
  bool padding = false;          // Zero its outputs; it has no slots.
  int32_t faults = 0;            // DK_FLAG_ bits. A faulty sequence is padding.
};

// The tokens [begin, end) of row 0.
struct TokenRange {
  int64_t begin = 0;
  int64_t end = 0;
};

// Index tensors are read where the kernel runs. Whatever they hold, the result is in bounds.
struct Sequences {
  int64_t count = 0;   // N
  int64_t batch = 0;   // B
  int64_t tokens = 0;  // T
  View<1> cu_seqlens;
  View<1> read_slots;  // Both present or both absent.
  View<1> write_slots;
  View<1> fresh;
  int64_t first_valid_slot = 0;
  int64_t initial_slots = kNoSlot;  // Size of the pool that is read; kNoSlot without one.
  int64_t final_slots = kNoSlot;    // Size of the pool that is written; kNoSlot without one.

  DK_INLINE int64_t boundary(int64_t n) const {
    return cu_seqlens.load_integer(cu_seqlens.offset(n));
  }

  DK_INLINE Sequence operator[](int64_t n) const {
    Sequence sequence{.batch = n, .length = tokens};
    if (cu_seqlens) {
      const int64_t begin = boundary(n);
      const int64_t end = boundary(n + 1);
      if (begin < 0 || end < begin || end > tokens) {
        return {.padding = true, .faults = DK_FLAG_BAD_LENGTHS};
      }
      sequence = {.begin = begin, .length = end - begin};
    }
    const int64_t read = read_slots ? read_slots.load_integer(read_slots.offset(n)) : n;
    const int64_t write = write_slots ? write_slots.load_integer(write_slots.offset(n)) : n;
    const bool is_fresh = fresh && fresh.load_integer(fresh.offset(n)) != 0;
    const bool reads = initial_slots != kNoSlot && !is_fresh;
    const bool writes = final_slots != kNoSlot && write >= first_valid_slot;
    sequence.padding = read < first_valid_slot;
    if (sequence.padding) return sequence;
    if ((reads && read >= initial_slots) || (writes && write >= final_slots)) {
      sequence.padding = true;
      sequence.faults = DK_FLAG_BAD_SLOT;
      return sequence;
    }
    sequence.read_slot = reads ? read : kNoSlot;
    sequence.write_slot = writes ? write : kNoSlot;
    return sequence;
  }

  // Packed tokens before the first sequence and after the last. Kernels zero their outputs.
  DK_INLINE TokenRange leading_gap() const { return {0, cu_seqlens ? clamped_boundary(0) : 0}; }
  DK_INLINE TokenRange trailing_gap() const {
    return {cu_seqlens ? clamped_boundary(count) : tokens, tokens};
  }

  // Sequences cut into tiles of `size` tokens, numbered without a prefix sum: sequence n owns the
  // numbers from first_tile(n), and a few numbers below tile_count() belong to no tile.
  DK_INLINE int64_t tile_count(int64_t size) const {
    return cu_seqlens ? (count == 0 ? 0 : tokens / size + count) : count * ceil_div(tokens, size);
  }
  DK_INLINE int64_t first_tile(int64_t n, int64_t size) const {
    return cu_seqlens ? clamped_boundary(n) / size + n : n * ceil_div(tokens, size);
  }
  // The last sequence whose first tile is not past `tile`, or 0. Its tile `tile - first_tile(n)`
  // may lie outside the sequence, on either side.
  DK_INLINE int64_t sequence_of_tile(int64_t tile, int64_t size) const {
    if (!cu_seqlens) return tile / ceil_div(tokens, size);
    return last_with([&](int64_t n) { return first_tile(n, size) <= tile; });
  }

  // The last sequence that begins at or before a position among all rows' tokens, or 0.
  DK_INLINE int64_t sequence_of_token(int64_t position) const {
    if (!cu_seqlens) return position / tokens;
    return last_with([&](int64_t n) { return boundary(n) <= position; });
  }

 private:
  template <class Predicate>
  DK_INLINE int64_t last_with(Predicate holds) const {
    int64_t low = 0;
    for (int64_t high = count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (holds(middle) ? low : high) = middle;
    }
    return low;
  }

  DK_INLINE int64_t clamped_boundary(int64_t n) const {
    return lesser(greater(boundary(n), int64_t{0}), tokens);
  }
};

}  // namespace dk
