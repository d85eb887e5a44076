#include "ops/mixer/index_checks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/error.h"
#include "ops/mixer/turn.h"

namespace dk::mixer {
namespace {

void check_journal(const Problem& p, int64_t n) {
  const int64_t slot = p.rule.sequences[n].read_slot;
  if (slot == kNoSlot) return;
  const auto count = p.journal.load<double>(count_offset(p, slot, 0));
  for (int64_t group = 0; group < p.rule.key_heads; ++group) {
    if (count < 0 || count != std::floor(count) || count > static_cast<double>(p.capacity) ||
        p.journal.load<double>(count_offset(p, slot, group)) != count) {
      fail(DK_ERROR_VALUE, "journal: expected zeros or what earlier calls left in slot ", slot,
           ", got something else");
    }
  }
  if (turn_of(p, n, 0).faults == 0) return;
  fail(DK_ERROR_VALUE, "rejected: expected 0 to the ", count, " tokens in the journal of slot ",
       slot, ", got ", p.rejected.load_integer(p.rejected.offset(n)), " for sequence ", n);
}

void check_token_slots(const Problem& p, int64_t n, const Turn& turn) {
  for (int64_t t = 0; turn.spreads && t < turn.length; ++t) {
    int32_t faults = 0;
    token_slot(p, n, t, faults);
    if (faults == 0) continue;
    fail(DK_ERROR_VALUE, "token_slots: expected a slot below the ", p.rule.sequences.final_slots,
         " of state, got ", p.token_slots.load_integer(p.token_slots.offset(n, t)),
         " for sequence ", n);
  }
}

void check_checkpoints(const Problem& p, int64_t n, const Turn& turn) {
  const CheckpointList list(p, n, turn);
  if ((list.faults & DK_FLAG_BAD_SLOT) != 0) {
    fail(DK_ERROR_VALUE, "checkpoints.slots: expected a slot below the ", p.checkpoints.pool_slots,
         " of checkpoints.state, got ", list.slot(list.count), " for sequence ", n);
  }
  if (list.faults != 0) {
    fail(DK_ERROR_VALUE,
         "checkpoints.positions: expected values that never decrease, from 0 to the length ",
         turn.length, ", got ", list.position(list.count), " for sequence ", n);
  }
}

// A slot that is written may have several uses only if they have one owner.
struct Use {
  const char* name = nullptr;
  int64_t sequence = 0;
  int64_t checkpoint = -1;
  bool writes = true;

  [[nodiscard]] bool conflicts(const Use& other) const {
    return (writes || other.writes) &&
           (sequence != other.sequence || checkpoint != other.checkpoint);
  }
};

// Calls `visit(slot, use)` for each use of the chosen pools. Writes come before reads.
template <class Visit>
void for_each_use(const Problem& p, bool own_pool, bool checkpoint_pool, const Visit& visit) {
  const Sequences& sequences = p.rule.sequences;
  for (int64_t n = 0; n < sequences.count; ++n) {
    const Turn turn = turn_of(p, n, 0);
    int32_t faults = 0;
    if (own_pool && !turn.spreads) visit(turn.write_slot, Use{"slots", n});
    for (int64_t t = 0; own_pool && turn.spreads && t < turn.length; ++t) {
      visit(token_slot(p, n, t, faults), Use{"token_slots", n});
    }
    const CheckpointList list(p, n, turn);
    for (int64_t j = 0; checkpoint_pool && j < list.count; ++j) {
      visit(list.slot(j), Use{"checkpoints.slots", n, j});
    }
  }
  for (int64_t n = 0; own_pool && n < sequences.count; ++n) {
    visit(sequences[n].read_slot, Use{.name = "slots", .sequence = n, .writes = false});
  }
}

// Takes one window of the pool at a time, so that nothing is allocated.
void check_conflicts(const Problem& p, bool own_pool, bool checkpoint_pool) {
  constexpr int64_t kWindow = 512;
  constexpr int64_t kDone = std::numeric_limits<int64_t>::max();
  for (int64_t first = 0; first != kDone;) {
    std::array<Use, kWindow> uses = {};
    int64_t next = kDone;
    for_each_use(p, own_pool, checkpoint_pool, [&](int64_t slot, const Use& use) {
      if (slot >= first + kWindow) next = std::min(next, slot);
      if (slot < first || slot >= first + kWindow) return;
      Use& earlier = uses[slot - first];
      if (earlier.name == nullptr) earlier = use;
      if (!earlier.conflicts(use)) return;
      fail(DK_ERROR_VALUE, earlier.name, ": expected a slot with no other use, got slot ", slot,
           " for sequence ", earlier.sequence, ", which ", use.name, " gives to sequence ",
           use.sequence);
    });
    first = next;
  }
}

}  // namespace

void check_indices(const Problem& p) {
  const bool checkpoints = p.checkpoints.per_sequence > 0;
  if (!p.journal && !p.token_slots && !checkpoints) return;
  for (int64_t n = 0; n < p.rule.sequences.count; ++n) {
    if (p.journal) check_journal(p, n);
    const Turn turn = turn_of(p, n, 0);
    check_token_slots(p, n, turn);
    check_checkpoints(p, n, turn);
  }
  // Histories without columns all have the address null, and share nothing.
  const bool shared_history = p.columns > 0 && p.checkpoints.conv_state.data == p.conv_state.data;
  const bool shared_pool =
      checkpoints && (p.checkpoints.state.data == p.rule.final_state.data || shared_history);
  if (p.token_slots || shared_pool) check_conflicts(p, true, shared_pool);
  if (checkpoints && !shared_pool) check_conflicts(p, false, true);
}

}  // namespace dk::mixer
