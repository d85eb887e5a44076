// What one call does with one sequence's slots and journal, for the host and the device.
// Whatever the index tensors and the journal hold, the results are in bounds.
#pragma once

#include <cstdint>

#include "ops/mixer/problem.h"

namespace dk::mixer {

// With `logs`, the write slot's states are stored before the tokens, if at all. With `spreads`,
// the token slots' are stored. Otherwise the write slot's are stored after the last token.
struct Turn : Sequence {
  int64_t pending = 0;  // The read slot's journal entries that count.
  bool logs = false;    // The tokens are appended to the write slot's journal.
  bool folds = false;   // Before that, the pending entries move into the write slot's states.
  bool spreads = false;
  bool handed_over = false;  // See Handover.

  [[nodiscard]] DK_INLINE int64_t first_entry() const { return folds ? 0 : pending; }
  // The write slot's entries after the call.
  [[nodiscard]] DK_INLINE int64_t entries() const { return logs ? first_entry() + length : 0; }
};

DK_INLINE int64_t count_offset(const Problem& p, int64_t slot, int64_t group) {
  return p.journal.offset(slot, group) + p.entry.count;
}

// cuda/step_course.cuh does the same in 32 bits.
DK_INLINE Turn turn_of(const Problem& p, int64_t n, int64_t group) {
  Turn turn = {p.rule.sequences[n]};
  if (turn.padding) return turn;
  const bool has_past = p.journal && turn.read_slot != kNoSlot;
  const float stored = has_past ? p.journal.load<float>(count_offset(p, turn.read_slot, group)) : 0;
  const int64_t rejected =
      has_past && p.rejected ? p.rejected.load_integer(p.rejected.offset(n)) : 0;
  const bool sound = stored >= 0 && stored <= static_cast<float>(p.capacity);
  const int64_t count = sound ? static_cast<int32_t>(stored) : 0;
  if (!sound || rejected < 0 || rejected > count) {
    turn.read_slot = turn.write_slot = kNoSlot;
    turn.padding = true;
    turn.faults = DK_FLAG_BAD_LENGTHS;
    return turn;
  }
  turn.pending = count - rejected;
  turn.logs = p.journal && !p.commits && turn.length <= p.capacity && turn.write_slot != kNoSlot;
  turn.folds =
      turn.logs && (turn.read_slot != turn.write_slot || turn.pending + turn.length > p.capacity);
  turn.spreads = turn.length > 0 && turn.length <= p.slots_per_sequence;
  turn.handed_over = turn.length > p.handover.limit;
  return turn;
}

// The slot for the states after token t of a turn that spreads, or kNoSlot.
DK_INLINE int64_t token_slot(const View<2>& token_slots, const Sequences& sequences, int64_t n,
                             int64_t t, int32_t& faults) {
  const int64_t slot = token_slots.load_integer(token_slots.offset(n, t));
  if (slot < sequences.first_valid_slot) return kNoSlot;
  if (slot < sequences.final_slots) return slot;
  faults |= DK_FLAG_BAD_SLOT;
  return kNoSlot;
}

DK_INLINE int64_t token_slot(const Problem& p, int64_t n, int64_t t, int32_t& faults) {
  return token_slot(p.token_slots, p.rule.sequences, n, t, faults);
}

// A sequence's checkpoints. A faulty one ends the list.
class CheckpointList {
 public:
  DK_INLINE CheckpointList(const Problem& p, int64_t n, const Sequence& sequence)
      : all_(p.checkpoints), n_(n) {
    for (; !sequence.padding && count < all_.per_sequence; ++count) {
      if (slot(count) < p.rule.sequences.first_valid_slot) break;
      if (slot(count) >= all_.pool_slots) faults |= DK_FLAG_BAD_SLOT;
      if (position(count) < position(count - 1) || position(count) > sequence.length) {
        faults |= DK_FLAG_BAD_LENGTHS;
      }
      if (faults != 0) break;
    }
  }

  [[nodiscard]] DK_INLINE int64_t slot(int64_t j) const {
    return all_.slots.load_integer(all_.slots.offset(n_, j));
  }
  // 0 before the first.
  [[nodiscard]] DK_INLINE int64_t position(int64_t j) const {
    return j < 0 ? 0 : all_.positions.load_integer(all_.positions.offset(n_, j));
  }

  int64_t count = 0;
  int32_t faults = 0;

 private:
  const Checkpoints& all_;
  int64_t n_;
};

// The convolution's output has the dtype of qkv in every kernel, as it has between separate ops.
// So a token has the same q, k and v in prefill as in decode.
template <class Real>
DK_INLINE Real rounded(dk_dtype dtype, Real x) {
  if (dtype == DK_BFLOAT16) return to_float(from_float<BFloat16>(static_cast<float>(x)));
  return dtype == DK_FLOAT16 ? to_float(from_float<Float16>(static_cast<float>(x))) : x;
}

// S <- decay S + key update, for one element. Replaying an entry gives the bits of its token.
template <class Real>
DK_INLINE Real advanced(Real state, Real decay, Real key, Real update) {
#ifdef __CUDA_ARCH__
  return fmaf(key, update, __fmul_rn(state, decay));
#else
  const Real decayed = state * decay;
  return decayed + key * update;
#endif
}

// The states that a turn starts from: the read slot's, and then its pending entries.
template <class Real>
struct Past {
  const Problem& p;
  const Turn& turn;
  int64_t group;

  [[nodiscard]] DK_INLINE Real state(int64_t member, int64_t i, int64_t j) const {
    if (turn.read_slot == kNoSlot) return 0;
    const View<4>& pool = p.rule.initial_state;
    Real element = pool.load<Real>(pool.offset(turn.read_slot, p.value_head(group, member), i, j));
    const int64_t decay = p.entry.decays + member * p.entry.decay_size + i % p.entry.decay_size;
    const int64_t update = p.entry.updates + member * p.rule.value_dim + j;
    for (int64_t e = 0; e < turn.pending; ++e) {
      element = advanced(element, logged(e, decay), logged(e, i), logged(e, update));
    }
    return element;
  }

  // The group's channel `c` of qkv, where time 0 is the call's first token and `time` >= -S.
  [[nodiscard]] DK_INLINE Real input(int64_t c, int64_t time) const {
    const int64_t channel = p.channel(group, c);
    if (time >= 0) return p.qkv.load<Real>(p.qkv.offset(turn.batch, turn.begin + time, channel));
    if (turn.read_slot == kNoSlot) return 0;
    const int64_t e = turn.pending + time;
    if (e >= 0) return logged(e, p.entry.inputs + c);
    return p.conv_state.load<Real>(p.conv_state.offset(turn.read_slot, channel, p.columns + e));
  }

 private:
  [[nodiscard]] DK_INLINE Real logged(int64_t e, int64_t element) const {
    return p.journal.load<Real>(p.journal.offset(turn.read_slot, group, e) + element);
  }
};

}  // namespace dk::mixer
