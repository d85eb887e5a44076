// The first step of the rows that compose other ops, for the host and the device. It works out
// which sequences each of those ops is to run, and gathers what they cannot read from a journal.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "ops/mixer/turn.h"

namespace dk::mixer {

// The index tensors of one run of the delta rule.
struct PassIndices {
  static DK_INLINE int64_t size(int64_t sequences) { return 4 * sequences + 1; }

  DK_INLINE PassIndices(int64_t* first, int64_t sequences)
      : read(first),
        write(read + sequences),
        fresh(write + sequences),
        boundaries(fresh + sequences) {}

  // A sequence without a `source` slot starts from zeros.
  DK_INLINE void set(int64_t n, bool runs, int64_t source, int64_t target) const {
    read[n] = runs ? greater<int64_t>(source, 0) : kNoSlot;
    write[n] = runs ? target : kNoSlot;
    fresh[n] = source == kNoSlot ? 1 : 0;
  }

  int64_t *read, *write, *fresh, *boundaries;
};

// Parts of the workspace. The recurrent states are in Problem::handover.
struct Staging {
  static DK_INLINE int64_t index_count(const Problem& p) {
    return (1 + p.checkpoints.per_sequence) * PassIndices::size(2 * p.rule.sequences.count);
  }

  // The run that computes the outputs of the sequences that are handed over.
  [[nodiscard]] DK_INLINE PassIndices main_pass(const Problem& p) const {
    return {indices, p.rule.sequences.count};
  }

  // The run that leads from checkpoint j - 1 to checkpoint j, with all rows packed into one.
  // Its sequence 2 n is that stretch of sequence n, and those between are padding.
  [[nodiscard]] DK_INLINE PassIndices checkpoint_pass(const Problem& p, int64_t j) const {
    const int64_t sequences = 2 * p.rule.sequences.count;
    return {indices + (1 + j) * PassIndices::size(sequences), sequences};
  }

  int64_t* indices = nullptr;
  View<3> histories;  // [sequence, channel, column]; only with a journal
};

// Prepares sequence n. Workers share the loops: this one takes `first`, `first + step`, and so on.
template <class Real>
class Stager {
 public:
  DK_INLINE Stager(const Problem& p, const Staging& staging, int64_t n, int64_t first, int64_t step)
      : p_(p),
        staging_(staging),
        n_(n),
        first_(first),
        step_(step),
        turn_(turn_of(p, n, 0)),
        checkpoints_(p, n, turn_) {}

  // Returns the checkpoints' faults.
  [[nodiscard]] DK_INLINE int32_t run() const {
    if (first_ == 0) write_indices();
    if (p_.journal && (turn_.handed_over || checkpoints_.count > 0)) {
      gather_state();
      store_history(staging_.histories, n_, 0);
    }
    for (int64_t j = 0; j < checkpoints_.count; ++j) {
      store_history(p_.checkpoints.conv_state, checkpoints_.slot(j), checkpoints_.position(j));
    }
    return checkpoints_.faults;
  }

 private:
  DK_INLINE void write_indices() const {
    const Sequences& sequences = p_.rule.sequences;
    const int64_t source = p_.journal ? n_ : turn_.read_slot;
    staging_.main_pass(p_).set(n_, turn_.handed_over, source,
                               turn_.write_slot == kNoSlot ? kNoSlot : n_);
    const int64_t begin =
        sequences.cu_seqlens ? lesser(greater<int64_t>(sequences.boundary(n_), 0), sequences.tokens)
                             : n_ * sequences.tokens;
    for (int64_t j = 0; j < p_.checkpoints.per_sequence; ++j) {
      const PassIndices pass = staging_.checkpoint_pass(p_, j);
      const bool runs = j < checkpoints_.count;
      pass.set(2 * n_, runs, j == 0 ? source : checkpoints_.slot(j - 1), checkpoints_.slot(j));
      pass.set(2 * n_ + 1, false, kNoSlot, kNoSlot);
      pass.boundaries[2 * n_] = begin + (runs ? checkpoints_.position(j - 1) : 0);
      pass.boundaries[2 * n_ + 1] = begin + (runs ? checkpoints_.position(j) : 0);
      if (n_ == 0) pass.boundaries[2 * sequences.count] = sequences.batch * sequences.tokens;
    }
  }

  DK_INLINE void gather_state() const {
    const View<4>& to = p_.handover.staged;
    const bool keys_dense = to.stride[2] == 1;
    const int64_t inner = keys_dense ? p_.rule.key_dim : p_.rule.value_dim;
    const int64_t size = p_.rule.key_dim * p_.rule.value_dim;
    for (int64_t at = first_; at < p_.rule.value_heads * size; at += step_) {
      const int64_t group = at / size / p_.members;
      const int64_t member = at / size % p_.members;
      const int64_t i = keys_dense ? at % inner : at % size / inner;
      const int64_t j = keys_dense ? at % size / inner : at % inner;
      to.store(to.offset(n_, p_.value_head(group, member), i, j),
               Past<Real>{p_, turn_, group}.state(member, i, j));
    }
  }

  // The history after `time` tokens.
  DK_INLINE void store_history(const View<3>& pool, int64_t slot, int64_t time) const {
    for (int64_t at = first_; at < p_.channels(); at += step_) {
      const Past<Real> past = {p_, turn_, at / p_.group_channels()};
      const int64_t c = at % p_.group_channels();
      for (int64_t column = 0; column < p_.columns; ++column) {
        pool.store(pool.offset(slot, p_.channel(past.group, c), column),
                   past.input(c, time - p_.columns + column));
      }
    }
  }

  const Problem& p_;
  const Staging& staging_;
  int64_t n_, first_, step_;
  Turn turn_;
  CheckpointList checkpoints_;
};

// Runs a Stager for each sequence on the GPU.
void launch_staging(const Problem& p, const Staging& staging, const Context& context);

}  // namespace dk::mixer
