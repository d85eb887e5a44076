// The mixer on one group of one sequence, one token at a time. It is the reference, and the general
// kernel of each device.
#pragma once

#include <cmath>
#include <cstdint>

#include "ops/delta_rule/gates.h"
#include "ops/mixer/turn.h"

namespace dk::mixer {

// The numbers that a Walk needs for itself.
DK_INLINE int64_t walk_scratch(const Problem& p) {
  const int64_t keys = p.rule.key_dim;
  const int64_t values = p.rule.value_dim;
  return p.members * keys * values + p.group_channels() * (p.columns + 1) + keys + 2 * values;
}

// A Team is the threads that share a walk: `each(count, visit)` spreads a loop over them and then
// waits for them all, and `report(faults)` sets the error flag.
// i indexes key channels, j value channels, and c the group's channels of qkv.
template <class Real, class Team>
class Walk {
 public:
  DK_INLINE Walk(const Problem& p, int64_t n, int64_t group, Real* scratch, Team team)
      : p_(p),
        n_(n),
        group_(group),
        keys_(p.rule.key_dim),
        values_(p.rule.value_dim),
        turn_(turn_of(p, n, group)),
        team_(team),
        states_(scratch),
        history_(states_ + p.members * keys_ * values_),
        mixed_(history_ + p.group_channels() * p.columns),
        decay_(mixed_ + p.group_channels()),
        u_(decay_ + keys_),
        o_(u_ + values_) {}

  DK_INLINE void run() {
    team_.report(turn_.faults);
    if (turn_.padding) return zero_outputs();
    if (turn_.handed_over && turn_.write_slot == kNoSlot) return;
    load();
    if (turn_.folds) store(turn_.write_slot, 0);
    if (!turn_.handed_over) run_tokens();
    if (turn_.write_slot == kNoSlot || turn_.spreads) return;
    if (!turn_.logs) store(turn_.write_slot, turn_.length);
    if (!p_.journal) return;
    team_.each(1, [&](int64_t) {
      p_.journal.store(count_offset(p_, turn_.write_slot, group_),
                       static_cast<Real>(turn_.entries()));
    });
  }

 private:
  DK_INLINE void run_tokens() {
    const CheckpointList checkpoints(p_, n_, turn_);
    int32_t faults = checkpoints.faults;
    for (int64_t t = 0, next = 0;; ++t) {
      for (; next < checkpoints.count && checkpoints.position(next) == t; ++next) {
        store(p_.checkpoints.state, p_.checkpoints.conv_state, checkpoints.slot(next), t);
      }
      if (t == turn_.length) break;
      convolve(t);
      for (int64_t member = 0; member < p_.members; ++member) {
        advance(t, member);
        emit(t, p_.value_head(group_, member));
      }
      const int64_t slot = turn_.spreads ? token_slot(p_, n_, t, faults) : kNoSlot;
      if (slot != kNoSlot) store(slot, t + 1);
    }
    team_.report(faults);
  }

  // q | k | v = silu(bias + sum_w weight[w] * qkv[t - W + 1 + w]), then q and k are normalised.
  DK_INLINE void convolve(int64_t t) {
    team_.each(p_.group_channels(), [&](int64_t c) {
      const int64_t channel = p_.channel(group_, c);
      Real sum = p_.conv_bias ? at(p_.conv_bias, channel) : 0;
      for (int64_t w = 0; w < p_.width; ++w) {
        sum += at(p_.conv_weight, channel, w) * input(c, t - p_.width + 1 + w);
      }
      mixed_[c] = rounded(p_.qkv.dtype, sum * delta_rule::sigmoid(sum));
      log(t, p_.entry.inputs + c, input(c, t));
    });
    team_.each(2, [&](int64_t which) {
      Real* x = mixed_ + which * keys_;
      const Real length = std::sqrt(squares(x, keys_) + static_cast<Real>(p_.rule.qk_eps));
      for (int64_t i = 0; i < keys_; ++i) x[i] /= length;
    });
  }

  // u = beta (v - S^T (decay k))      S <- Diag(decay) S + k u^T      o = scale S^T q
  DK_INLINE void advance(int64_t t, int64_t member) {
    const delta_rule::TokenGates<Real> gates = {p_.rule, turn_.batch, turn_.begin + t,
                                                p_.value_head(group_, member)};
    const Real* q = mixed_;
    const Real* k = q + keys_;
    const Real* v = k + keys_ + member * values_;
    Real* state = states_ + member * keys_ * values_;
    const EntryLayout& entry = p_.entry;
    team_.each(keys_, [&](int64_t i) {
      decay_[i] = std::exp(gates.log_decay(i));
      log(t, i, k[i]);
      if (i < entry.decay_size) log(t, entry.decays + member * entry.decay_size + i, decay_[i]);
    });
    const Real beta = gates.beta();
    team_.each(values_, [&](int64_t j) {
      Real* column = state + j * keys_;
      Real recalled = 0;
      for (int64_t i = 0; i < keys_; ++i) recalled += column[i] * decay_[i] * k[i];
      u_[j] = beta * (v[j] - recalled);
      log(t, entry.updates + member * values_ + j, u_[j]);
      Real read = 0;
      for (int64_t i = 0; i < keys_; ++i) {
        column[i] = advanced(column[i], decay_[i], k[i], u_[j]);
        read += column[i] * q[i];
      }
      o_[j] = static_cast<Real>(p_.rule.scale) * read;
    });
  }

  // y = o / sqrt(mean(o^2) + eps) * (weight + weight_shift) * gate(z)
  DK_INLINE void emit(int64_t t, int64_t head) {
    const Real size =
        std::sqrt(squares(o_, values_) / static_cast<Real>(values_) + static_cast<Real>(p_.eps));
    team_.each(values_, [&](int64_t j) {
      const Real z = at(p_.z, turn_.batch, turn_.begin + t, head, j);
      const Real gate = (p_.norm_gate == DK_NORM_GATE_SILU ? z : 1) * delta_rule::sigmoid(z);
      const Real weight =
          p_.norm_weight ? at(p_.norm_weight, j) + static_cast<Real>(p_.weight_shift) : 1;
      set_output(t, head, j, o_[j] / size * weight * gate);
    });
  }

  DK_INLINE void zero_outputs() {
    for (int64_t t = 0; t < turn_.length; ++t) {
      team_.each(p_.members * values_, [&](int64_t at) {
        set_output(t, p_.value_head(group_, at / values_), at % values_, 0);
      });
    }
  }

  // Everything is read before anything is written, as a turn may overwrite what it starts from.
  DK_INLINE void load() {
    const Past<Real> past = {p_, turn_, group_};
    each_element([&](Real& element, int64_t member, int64_t i, int64_t j) {
      element = turn_.handed_over ? at(p_.handover.staged, n_, p_.value_head(group_, member), i, j)
                                  : past.state(member, i, j);
    });
    team_.each(p_.group_channels() * p_.columns, [&](int64_t at) {
      history_[at] = past.input(at / p_.columns, at % p_.columns - p_.columns);
    });
  }

  DK_INLINE void store(int64_t slot, int64_t time) {
    store(p_.rule.final_state, p_.conv_state, slot, time);
  }

  // `time` is the number of tokens that the state has taken.
  DK_INLINE void store(const View<4>& pool, const View<3>& conv_pool, int64_t slot, int64_t time) {
    each_element([&](const Real& element, int64_t member, int64_t i, int64_t j) {
      pool.store(pool.offset(slot, p_.value_head(group_, member), i, j), element);
    });
    team_.each(p_.group_channels() * p_.columns, [&](int64_t at) {
      const int64_t c = at / p_.columns;
      const int64_t column = at % p_.columns;
      conv_pool.store(conv_pool.offset(slot, p_.channel(group_, c), column),
                      input(c, time - p_.columns + column));
    });
  }

  template <class Visit>
  DK_INLINE void each_element(const Visit& visit) {
    for (int64_t member = 0; member < p_.members; ++member) {
      Real* state = states_ + member * keys_ * values_;
      team_.each(keys_ * values_,
                 [&](int64_t at) { visit(state[at], member, at % keys_, at / keys_); });
    }
  }

  [[nodiscard]] DK_INLINE Real input(int64_t c, int64_t time) const {
    if (time < 0) return history_[(c + 1) * p_.columns + time];
    return Past<Real>{p_, turn_, group_}.input(c, time);
  }

  DK_INLINE void log(int64_t t, int64_t element, Real value) const {
    if (!turn_.logs) return;
    p_.journal.store(p_.journal.offset(turn_.write_slot, group_, turn_.first_entry() + t) + element,
                     value);
  }

  DK_INLINE void set_output(int64_t t, int64_t head, int64_t j, Real value) const {
    p_.rule.o.store(p_.rule.o.offset(turn_.batch, turn_.begin + t, head, j), value);
  }

  template <int kRank, class... Index>
  static DK_INLINE Real at(const View<kRank>& view, Index... index) {
    return view.template load<Real>(view.offset(index...));
  }

  static DK_INLINE Real squares(const Real* x, int64_t size) {
    Real sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += x[i] * x[i];
    return sum;
  }

  const Problem& p_;
  int64_t n_, group_, keys_, values_;
  Turn turn_;
  Team team_;
  Real* states_;   // [member, j, i]
  Real* history_;  // [c, column]: the S inputs before the call's first token
  Real* mixed_;    // [c]
  Real *decay_, *u_, *o_;
};

}  // namespace dk::mixer
