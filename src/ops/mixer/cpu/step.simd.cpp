// Decode, drafts and commits: walk.h in vectors. A head's state is kept as a stored one and the
// entries that it lacks, so a token that goes to the journal only reads the pool. Long sequences
// are passed on to prefill.h.
#include "ops/delta_rule/cpu/gate_rows.h"
#include "ops/delta_rule/cpu/passes.h"
#include "ops/delta_rule/gates.h"
#include "ops/mixer/cpu/prefill.h"
#include "ops/mixer/cpu/rows.h"
#include "ops/mixer/kernels.h"
#include "platform/cpu/threads.h"

namespace dk::mixer::DK_ISA {
namespace {

using rule::Pace;
using rule::Pair;

// State entries below which waking a thread costs more than it saves.
constexpr int64_t kLeastTaskWork = 32768;
// In groups. Nothing prefetches the first state of a run.
constexpr int64_t kLongestRun = 8;

DK_INLINE Sums dots(const float* a, const float* b, const float* c, const float* d, int64_t size) {
  Floats ab = {};
  Floats cd = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    ab = multiply_add(load(a + i), load(b + i), ab);
    cd = multiply_add(load(c + i), load(d + i), cd);
  }
  return sum_lanes(ab, cd);
}

class Step {
 public:
  Step(const Problem& p, cpu::Arena<float>& arena)
      : p_(p),
        channels_(p, may_prefill(p) ? rule::kChunk : 1, arena),
        norm_(p, may_prefill(p) ? rule::kChunk : 1, arena),
        keys_(channels_.keys),
        values_(channels_.values),
        stride_(keys_ + p.members * (keys_ + values_)),
        key_major_(p.rule.initial_state.stride[2] != 1),
        entries_(arena.take((p.capacity + 1) * stride_)),
        probes_{arena.take(keys_), arena.take(keys_)},
        sums_{arena.take(values_), arena.take(values_)},
        copies_(arena.take(p.members * Prefill::state_size(p))),
        spare_(arena.take(may_prefill(p)
                              ? greater(Prefill::scratch_size(p), p.journal ? keys_ * values_ : 0)
                              : 0)) {}

  void prepare() const {
    channels_.clear();
    norm_.load_weight();
  }

  // An item is one group of one sequence. The state of `next` is prefetched.
  void run(int64_t item, int64_t next) {
    const int64_t groups = p_.rule.key_heads;
    const int64_t n = item / groups;
    group_ = item % groups;
    turn_ = turn_of(p_, n, group_);
    if (turn_.padding || (turn_.handed_over && turn_.write_slot == kNoSlot)) return;
    next_slot_ = next == item ? kNoSlot : p_.rule.sequences[next / groups].read_slot;
    next_head_ = p_.value_head(next % groups, 0);
    const CheckpointList checkpoints(p_, n, turn_);
    channels_.start(turn_, group_);
    if (turn_.length > longest_step(p_) && !turn_.handed_over) return prefill(checkpoints);
    start(n, checkpoints.count > 0);
    if (turn_.folds) store_slot(turn_.write_slot);
    if (!turn_.handed_over) run_tokens(n, checkpoints);
    if (turn_.write_slot == kNoSlot || turn_.spreads) return;
    if (!turn_.logs) store_slot(turn_.write_slot);
    store_count();
  }

 private:
  void store_count() const {
    if (!p_.journal) return;
    p_.journal.store(count_offset(p_, turn_.write_slot, group_),
                     static_cast<float>(turn_.entries()));
  }

  void prefill(const CheckpointList& checkpoints) const {
    Prefill prefill(p_, copies_, {spare_});
    for (int64_t e = 0; e < turn_.pending; ++e) load_entry(e);
    for (int64_t member = 0; member < p_.members; ++member) {
      prefill.load_state(member, current_state(member));
    }
    const auto store_states = [&](const View<4>& pool, const View<3>& conv_pool, int64_t slot) {
      for (int64_t member = 0; member < p_.members; ++member) {
        prefill.store_state(member, by_key(pool, slot, head(member)));
      }
      channels_.store_history(conv_pool, slot);
    };
    for (int64_t j = 0, t = 0;; ++j) {
      const int64_t end = j < checkpoints.count ? checkpoints.position(j) : turn_.length;
      prefill.run(turn_, group_, t, end, channels_, norm_);
      if (j == checkpoints.count) break;
      store_states(p_.checkpoints.state, p_.checkpoints.conv_state, checkpoints.slot(j));
      t = end;
    }
    if (turn_.write_slot == kNoSlot) return;
    store_states(p_.rule.final_state, p_.conv_state, turn_.write_slot);
    store_count();
  }

  // The read slot's state with its journal applied, as [K, V].
  [[nodiscard]] cpu::Tile current_state(int64_t member) const {
    if (turn_.read_slot == kNoSlot) return rule::kZeroState;
    const View<4>& pool = p_.rule.initial_state;
    if (turn_.pending == 0) return by_key(pool, turn_.read_slot, head(member));
    const cpu::Tile stored = tile(pool, turn_.read_slot, head(member));
    const cpu::Tile copy = copy_at(spare_);
    load_tile(stored, spare_, copy.rows.stride);
    apply_entries(copy, copy, member, turn_.pending, idle_pace());
    const cpu::Tile unpadded = copy.part(0, stored.rows.size, 0, stored.columns.size);
    return key_major_ ? unpadded : unpadded.transposed();
  }

  void start(int64_t n, bool has_checkpoints) {
    const View<4>& pool = p_.rule.initial_state;
    const cpu::Axis along = tile(pool, 0, 0).columns;
    // A 16-bit state must not be rounded between the tokens of a call.
    const bool one_store = turn_.logs || turn_.length <= 1;
    in_pool_ = turn_.read_slot != kNoSlot && turn_.write_slot != kNoSlot && !turn_.spreads &&
               !turn_.handed_over && !has_checkpoints && along.stride == 1 &&
               along.size % kLanes == 0 &&
               (pool.dtype == DK_FLOAT32 || (pool.dtype != DK_FLOAT64 && one_store));
    slot_ = turn_.read_slot;
    count_ = turn_.handed_over ? 0 : turn_.pending;
    for (int64_t member = 0; member < p_.members && !in_pool_; ++member) {
      const cpu::Tile copy = state(member, slot_);
      auto* to = static_cast<float*>(copy.data);
      if (turn_.handed_over) {
        load_tile(tile(p_.handover.staged, n, head(member)), to, copy.rows.stride);
      } else if (slot_ != kNoSlot) {
        load_tile(tile(pool, slot_, head(member)), to, copy.rows.stride);
      } else {
        memset(to, 0, keys_ * values_ * sizeof(float));
      }
    }
    for (int64_t e = 0; e < count_; ++e) load_entry(e);
    if (!turn_.handed_over) return;
    for (int64_t t = greater<int64_t>(turn_.length - p_.columns, 0); t < turn_.length; ++t) {
      channels_.take(turn_, t, 1);
      channels_.shift(1);
    }
  }

  void load_entry(int64_t e) const {
    const EntryLayout& layout = p_.entry;
    const int64_t values = p_.rule.value_dim;
    auto* logged = p_.journal.pointer<float>(turn_.read_slot, group_, e);
    load_tile(float_row(logged, p_.rule.key_dim), key(e), 0);
    for (int64_t member = 0; member < p_.members; ++member) {
      load_tile(float_row(logged + layout.updates + member * values, values), update(e, member), 0);
      float* decays = logged + layout.decays + member * layout.decay_size;
      if (layout.decay_size == 1) {
        rule::fill(decay(e, member), keys_, *decays);
      } else {
        load_tile(float_row(decays, layout.decay_size), decay(e, member), 0);
      }
    }
  }

  void run_tokens(int64_t n, const CheckpointList& checkpoints) {
    int32_t faults = 0;  // Validation has left none.
    for (int64_t t = 0, next = 0;; ++t) {
      for (; next < checkpoints.count && checkpoints.position(next) == t; ++next) {
        store_states(p_.checkpoints.state, p_.checkpoints.conv_state, checkpoints.slot(next));
      }
      if (t == turn_.length) break;
      run_token(t);
      const int64_t slot = turn_.spreads ? token_slot(p_, n, t, faults) : kNoSlot;
      if (slot != kNoSlot) store_slot(slot);
    }
  }

  void run_token(int64_t t) {
    const EntryLayout& layout = p_.entry;
    float* logged =
        turn_.logs ? p_.journal.pointer<float>(turn_.write_slot, group_, turn_.first_entry() + t)
                   : nullptr;
    const auto log = [&](int64_t at, const float* from, int64_t size) {
      if (logged != nullptr) memcpy(logged + at, from, size * sizeof(float));
    };
    channels_.take(turn_, t, 1, logged);
    float* q = channels_.convolve(1);
    normalize(q, q + keys_);
    log(0, key(count_), p_.rule.key_dim);
    const int64_t values = p_.rule.value_dim;
    for (int64_t member = 0; member < p_.members; ++member) {
      Pace pace = pace_after(member, t > 0 ? 0 : 1 + static_cast<int>(turn_.logs));
      advance(t, member, q, pace);
      log(layout.updates + member * values, update(count_, member), values);
      log(layout.decays + member * layout.decay_size, decay(count_, member), layout.decay_size);
      norm_.emit({turn_, head(member), t, 1}, sums_.query, 0);
      if (!turn_.logs) apply(member, count_ + 1, pace);
    }
    channels_.shift(1);
    count_ = turn_.logs ? count_ + 1 : 0;
    if (!turn_.logs) slot_ = turn_.write_slot;
  }

  // Scales q in place, and k into the new entry.
  void normalize(float* q, const float* k) const {
    const Sums squares = dots(q, q, k, k, keys_);
    const auto eps = static_cast<float>(p_.rule.qk_eps);
    const float q_factor = 1 / __builtin_sqrtf(squares.first + eps);
    const float k_factor = 1 / __builtin_sqrtf(squares.second + eps);
    for (int64_t i = 0; i < keys_; i += kLanes) {
      store(q + i, load(q + i) * q_factor);
      store(key(count_) + i, load(k + i) * k_factor);
    }
  }

  // Completes the new entry, and leaves o in `sums_.query`. The probes start as k and q, and decay
  // on their way back through the entries to the stored state.
  void advance(int64_t t, int64_t member, const float* q, Pace& pace) const {
    const delta_rule::TokenGates<float> gates = {p_.rule, turn_.batch, turn_.begin + t,
                                                 head(member)};
    load_decay(gates, decay(count_, member));
    const int64_t keys = keys_;
    const int64_t values = values_;
    const Pair probes = probes_;
    const Pair sums = sums_;
    const float* k = key(count_);
    rule::fill(sums.key, values, 0);
    rule::fill(sums.query, values, 0);
    for (int64_t e = count_; e >= 0; --e) {
      const bool own = e == count_;
      const float* decays = decay(e, member);
      if (!own) {
        const Sums overlap = dots(key(e), probes.key, key(e), probes.query, keys);
        const float* u = update(e, member);
        for (int64_t j = 0; j < values; j += kLanes) {
          store(sums.key + j, load(sums.key + j) + overlap.first * load(u + j));
          store(sums.query + j, load(sums.query + j) + overlap.second * load(u + j));
        }
      }
      for (int64_t i = 0; i < keys; i += kLanes) {
        store(probes.key + i, load((own ? k : probes.key) + i) * load(decays + i));
        store(probes.query + i, load((own ? q : probes.query) + i) * load(decays + i));
      }
    }
    const cpu::Tile stored = state(member, slot_);
    rule::with_passes(stored.dtype, key_major_,
                      [&](auto passes) { decltype(passes)::read(stored, probes, sums, pace); });
    const float beta = gates.beta();
    const float overlap = dots(k, q, k, q, keys).first;
    const auto scale = static_cast<float>(p_.rule.scale);
    const float* v = q + 2 * keys + member * values;
    for (int64_t j = 0; j < values; j += kLanes) {
      const Floats u = beta * (load(v + j) - load(sums.key + j));
      store(update(count_, member) + j, u);
      store(sums.query + j, scale * (load(sums.query + j) + overlap * u));
    }
  }

  void load_decay(const delta_rule::TokenGates<float>& at, float* to) const {
    if (p_.entry.decay_size == 1) return rule::fill(to, keys_, __builtin_expf(at.log_decay()));
    const delta_rule::Problem& p = p_.rule;
    load_tile(
        cpu::tile_at(p.g, p.g.offset(at.batch, at.token, at.head), {}, {p.key_dim, p.g.stride[3]}),
        to, 0);
    rule::load_dt_bias(p, at.head, probes_.key);
    const float a_log = p.a_log ? p.a_log.load<float>(p.a_log.offset(at.head)) : 0;
    rule::activate_decays(p, a_log, probes_.key, to, keys_);
  }

  // Moves the first `count` entries into the state. One in the pool goes to the write slot.
  void apply(int64_t member, int64_t count, const Pace& pace) const {
    const cpu::Tile from = state(member, slot_);
    const cpu::Tile to = state(member, turn_.write_slot);
    if (count > 0 || to.data != from.data) apply_entries(from, to, member, count, pace);
  }

  void apply_entries(const cpu::Tile& from, const cpu::Tile& to, int64_t member, int64_t count,
                     Pace pace) const {
    const rule::Entries entries = {key(0), decay(0, member), update(0, member), stride_, count};
    rule::with_passes(from.dtype, key_major_,
                      [&](auto passes) { decltype(passes)::apply(from, to, entries, pace); });
  }

  void store_slot(int64_t slot) { store_states(p_.rule.final_state, p_.conv_state, slot); }

  void store_states(const View<4>& pool, const View<3>& conv_pool, int64_t slot) {
    for (int64_t member = 0; member < p_.members; ++member) {
      apply(member, count_, pace_after(member, 2));
      if (in_pool_) continue;
      const cpu::Tile copy = state(member, slot_);
      store_tile(tile(pool, slot, head(member)), static_cast<float*>(copy.data), copy.rows.stride);
    }
    count_ = 0;
    slot_ = turn_.write_slot;
    channels_.store_history(conv_pool, slot);
  }

  [[nodiscard]] Pace pace_after(int64_t member, int rate) const {
    const bool last = member + 1 == p_.members;
    const int64_t slot = last ? next_slot_ : turn_.read_slot;
    if (slot == kNoSlot) return idle_pace();
    return {Lookahead(tile(p_.rule.initial_state, slot, last ? next_head_ : head(member + 1))),
            rate};
  }

  [[nodiscard]] Pace idle_pace() const { return {Lookahead(float_row(copies_, 0)), 0}; }

  [[nodiscard]] cpu::Tile by_key(const View<4>& pool, int64_t slot, int64_t value_head) const {
    return cpu::tile_at(pool, pool.offset(slot, value_head), {p_.rule.key_dim, pool.stride[2]},
                        {p_.rule.value_dim, pool.stride[3]});
  }

  // In the orientation of the call's pool.
  [[nodiscard]] cpu::Tile tile(const View<4>& pool, int64_t slot, int64_t value_head) const {
    const cpu::Tile state = by_key(pool, slot, value_head);
    return key_major_ ? state : state.transposed();
  }

  // What the passes work on: `slot` of the pool, or else the copy.
  [[nodiscard]] cpu::Tile state(int64_t member, int64_t slot) const {
    if (in_pool_) return tile(p_.rule.initial_state, slot, head(member));
    return copy_at(copies_ + member * keys_ * values_);
  }

  [[nodiscard]] cpu::Tile copy_at(float* data) const {
    const int64_t width = key_major_ ? values_ : keys_;
    const int64_t rows = key_major_ ? p_.rule.key_dim : p_.rule.value_dim;
    return {data, DK_FLOAT32, {rows, width}, {width, 1}};
  }

  [[nodiscard]] int64_t head(int64_t member) const { return p_.value_head(group_, member); }
  [[nodiscard]] float* key(int64_t e) const { return entries_ + e * stride_; }
  [[nodiscard]] float* decay(int64_t e, int64_t member) const {
    return key(e) + keys_ + member * (keys_ + values_);
  }
  [[nodiscard]] float* update(int64_t e, int64_t member) const { return decay(e, member) + keys_; }

  const Problem& p_;
  Channels channels_;
  Norm norm_;
  int64_t keys_, values_, stride_;
  bool key_major_;
  float* entries_;  // Each has the key, then every member's decay and update.
  Pair probes_, sums_;
  float* copies_;  // Of the states, for a turn that cannot work in the pool
  float* spare_;   // Prefill's scratch, and before that a state on its way there

  Turn turn_;
  int64_t group_ = 0;
  bool in_pool_ = false;
  int64_t slot_ = kNoSlot;  // Where the states in the pool are now
  int64_t count_ = 0;       // The entries that they lack
  int64_t next_slot_ = kNoSlot;
  int64_t next_head_ = 0;
};

size_t scratch_bytes(const Problem& p) {
  cpu::Arena<float> arena;
  const Step unused(p, arena);
  return arena.bytes();
}

}  // namespace

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return cpu::workspace_for(scratch_bytes(p), p.rule.sequences.count * p.rule.key_heads);
}

void run(const Problem& p, const Context& context) {
  const int64_t threads = cpu::thread_count(context);  // It can throw, so it comes first.
  if (!p.commits) zero_unused_outputs(p);
  const int64_t items = p.rule.sequences.count * p.rule.key_heads;
  if (items == 0) return;
  const int64_t runs = round_up(ceil_div(items, kLongestRun), threads);
  const int64_t work = p.members * p.rule.key_dim * p.rule.value_dim;
  const int64_t per_task =
      greater(is_decode(p) ? ceil_div(items, runs) : 1, ceil_div(kLeastTaskWork, work));
  const auto task = [&](int64_t index, void* scratch) {
    cpu::Arena<float> arena{static_cast<float*>(scratch)};
    Step step(p, arena);
    step.prepare();
    const int64_t last = lesser((index + 1) * per_task, items) - 1;
    for (int64_t item = index * per_task; item <= last; ++item) {
      step.run(item, lesser(item + 1, last));
    }
  };
  cpu::run_tasks(context, ceil_div(items, per_task), scratch_bytes(p), task);
}

}  // namespace dk::mixer::DK_ISA
