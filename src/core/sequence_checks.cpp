#include "core/sequence_checks.h"

#include <algorithm>
#include <bitset>
#include <limits>

#include "core/error.h"
#include "core/structs.h"

namespace dk {
namespace {

void read_slots(Arguments& arguments, const dk_slots& slots, bool stores_state,
                Sequences& sequences) {
  const int64_t count = sequences.count;
  View<1>& read = sequences.read_slots;
  View<1>& write = sequences.write_slots;
  arguments.input(read, "slots.read", slots.read, {kIndices, "N", {count}});
  arguments.input(write, "slots.write", slots.write, {kIndices, "N", {count}});
  forbid("slots.write", read && write && !stores_state, "beside slots.read without final_state");
  if (!read) read = write;
  if (!write) write = read;
  arguments.input(sequences.fresh, "slots.fresh", slots.fresh, {kFlags, "N", {count}});
  if (slots.first_valid < 0) {
    fail(DK_ERROR_VALUE, "slots.first_valid: expected 0 or more, got ", slots.first_valid);
  }
  if (slots.first_valid != 0 && !sequences.read_slots) {
    fail(DK_ERROR_VALUE, "slots.first_valid: expected 0 without slot indices, got ",
         slots.first_valid);
  }
  sequences.first_valid_slot = slots.first_valid;
}

void check_lengths(const Sequences& sequences) {
  int64_t previous = 0;
  for (int64_t n = 0; n <= sequences.count; ++n) {
    const int64_t boundary = sequences.boundary(n);
    if (boundary < previous || boundary > sequences.tokens) {
      fail(DK_ERROR_VALUE,
           "cu_seqlens: expected values that never decrease, from 0 to T = ", sequences.tokens,
           ", got ", boundary, " at index ", n);
    }
    previous = boundary;
  }
}

// One index tensor may serve for both reading and writing.
const char* slots_name(const Sequences& sequences, const char* name) {
  return sequences.read_slots.data == sequences.write_slots.data ? "slots" : name;
}

void check_slot_bounds(const Sequences& sequences) {
  for (int64_t n = 0; n < sequences.count; ++n) {
    if (sequences[n].faults == 0) continue;
    Sequences reading = sequences;
    reading.final_slots = kNoSlot;
    const bool bad_read = reading[n].faults != 0;
    const View<1>& slots = bad_read ? sequences.read_slots : sequences.write_slots;
    fail(DK_ERROR_VALUE, slots_name(sequences, bad_read ? "slots.read" : "slots.write"),
         ": expected a slot below the ", bad_read ? sequences.initial_slots : sequences.final_slots,
         " of ", bad_read ? "initial_state" : "final_state", ", got ",
         slots.load_integer(slots.offset(n)), " for sequence ", n);
  }
}

[[noreturn]] void fail_conflict(const Sequences& sequences, int64_t n, int64_t slot, bool reads) {
  int64_t writer = 0;
  while (writer == n || sequences[writer].write_slot != slot) ++writer;
  fail(DK_ERROR_VALUE, slots_name(sequences, reads ? "slots.read" : "slots.write"),
       ": expected no slot that another sequence writes, got slot ", slot, " written by sequence ",
       writer, " and ", reads ? "read" : "written", " by sequence ", n);
}

// Marks the written slots one window of the pool at a time, so that nothing is allocated.
void check_slot_conflicts(const Sequences& sequences, bool one_pool) {
  constexpr int64_t kWindow = 4096;
  constexpr int64_t kDone = std::numeric_limits<int64_t>::max();
  for (int64_t first = 0; first != kDone;) {
    std::bitset<kWindow> written;
    int64_t next = kDone;
    for (int64_t n = 0; n < sequences.count; ++n) {
      const int64_t slot = sequences[n].write_slot;
      if (slot >= first + kWindow) {
        next = std::min(next, slot);
      } else if (slot >= first) {
        if (written[slot - first]) fail_conflict(sequences, n, slot, false);
        written[slot - first] = true;
      }
    }
    for (int64_t n = 0; one_pool && n < sequences.count; ++n) {
      const Sequence sequence = sequences[n];
      const int64_t slot = sequence.read_slot;
      if (slot == sequence.write_slot || slot < first || slot >= first + kWindow) continue;
      if (written[slot - first]) fail_conflict(sequences, n, slot, true);
    }
    first = next;
  }
}

}  // namespace

void check_sequence_count(const char* name, int64_t count) {
  if (count <= std::numeric_limits<int32_t>::max()) return;
  fail(DK_ERROR_SHAPE, name, ": expected fewer than 2^31 sequences, got ", count);
}

Sequences read_sequences(Arguments& arguments, int64_t batch, int64_t tokens,
                         const dk_tensor* cu_seqlens, const dk_slots* slots, bool stores_state) {
  Sequences sequences = {.count = batch, .batch = batch, .tokens = tokens};
  if (cu_seqlens != nullptr) {
    arguments.input(sequences.cu_seqlens, "cu_seqlens", cu_seqlens,
                    {kIndices, "N + 1", {kAnySize}});
    sequences.count = size_at_least("cu_seqlens", *cu_seqlens, 0, "N + 1", 1) - 1;
    if (batch != 1) {
      fail(DK_ERROR_SHAPE, "cu_seqlens: expected tokens packed into B = 1, got B = ", batch);
    }
  }
  check_sequence_count(cu_seqlens != nullptr ? "cu_seqlens" : "B", sequences.count);
  if (slots != nullptr) read_slots(arguments, read_struct("slots", slots), stores_state, sequences);
  return sequences;
}

void attach_states(Sequences& sequences, const Arguments& arguments, const dk_tensor* initial_state,
                   const dk_tensor* final_state) {
  if (initial_state != nullptr) sequences.initial_slots = initial_state->shape[0];
  if (final_state != nullptr) sequences.final_slots = final_state->shape[0];
  if (arguments.device().type != DK_DEVICE_CPU) return;
  if (sequences.cu_seqlens) check_lengths(sequences);
  if (!sequences.read_slots) return;
  check_slot_bounds(sequences);
  if (final_state != nullptr && sequences.count > 1) {
    check_slot_conflicts(sequences, arguments.updates_in_place());
  }
}

}  // namespace dk
