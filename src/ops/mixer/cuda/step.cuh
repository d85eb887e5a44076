// The whole mixer in one launch, for one token or a few, where moving the state is the main cost.
//
// A cluster takes one group of one sequence, since its members share the history and the journal
// entries of q and k: those are overwritten only after a barrier shows that all have read them. The
// same barrier gathers each head's output for the norm. A block takes half of a head. Without
// clusters, one block takes the group's heads in turn.
//
// Threads prepare a tile of tokens by channel. The lower half take q and the decay, the upper half
// k, v and the norm's gate.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/mixer/cuda/step_inputs.cuh"
#include "ops/mixer/cuda/step_state.cuh"
#include "platform/cuda/ptx_cluster.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::mixer::step {

// A Turn in fewer registers.
struct Course {
  Course() = default;
  __device__ __forceinline__ explicit Course(const Turn& turn)
      : batch(static_cast<int>(turn.batch)),
        begin(static_cast<int>(turn.begin)),
        length(static_cast<int>(turn.length)),
        read_slot(static_cast<int>(turn.read_slot)),
        write_slot(static_cast<int>(turn.write_slot)),
        pending(static_cast<int>(turn.pending)),
        logs(turn.logs),
        folds(turn.folds),
        spreads(turn.spreads),
        handed_over(turn.handed_over) {}

  [[nodiscard]] __device__ __forceinline__ int first_entry() const { return folds ? 0 : pending; }

  int batch, begin, length, read_slot, write_slot, pending;
  bool logs, folds, spreads, handed_over;
};

template <int kColumns>
struct alignas(16) Shared {
  static constexpr int kChannels = kThreads + kColumns;

  struct Token {
    float qk[2 * kKeys], decay[kKeys];
    float v[kColumns], update[kColumns], gain[kColumns];
  };
  struct Entry {
    float key[kKeys], decay[kKeys], update[kColumns];
  };

  Token tokens[kTile];
  // Other blocks write it, and may be a tile ahead, so tiles use the two in turn.
  float outputs[2][kTile][kValues];
  float inputs[kTaps + kTile]
              [kChannels];  // Of the convolution: those before the tile, then its own
  float beta[kTile];
  int targets[2 * kTile];       // The slot for the states after that many of the tile's tokens
  Entry pending[kMostEntries];  // Only as many as the journal has are allocated.
};

template <class State, bool kClustered>
class Block {
 public:
  using Memory = Shared<State::kBlockColumns>;

  __device__ __forceinline__ explicit Block(const Args& a)
      : a_(a), member_(kClustered ? Cluster::rank() >> (a.slices - 1) : 0) {}

  // The previous kernel may still be writing the slots, so this only guesses from them.
  __device__ __forceinline__ void prefetch() const {
    const View<1>& slots = a_.sequences.read_slots;
    int64_t slot = blockIdx.z;
    if (slots.dtype == DK_INT32) slot = *slots.pointer<volatile int32_t>(slot);
    if (slots.dtype == DK_INT64) slot = *slots.pointer<volatile int64_t>(slot);
    if (slot < 0 || slot >= a_.sequences.initial_slots) return;
    State::prefetch(place(a_.state, slot, member_));
    if (thread() % 4 == 0 && a_.columns > 0) {
      cuda::prefetch_to_l2(a_.conv_state.at(slot, key_channel()));
      if (has_column()) cuda::prefetch_to_l2(a_.conv_state.at(slot, value_channel()));
    }
    const int blocks = kClustered ? a_.slices * a_.members : 1;
    for (int entry = Cluster::rank(); entry < a_.rules.capacity; entry += blocks) {
      for (int at = 8 * thread(); at <= a_.entry_count; at += 8 * kThreads) {
        cuda::prefetch_to_l2(logged(slot, entry, at));
      }
    }
  }

  __device__ __forceinline__ void run() {
    const cuda::IndexBits rejected(a_.rejected, blockIdx.z);
    const Sequence sequence = cuda::fetch_sequence(a_.sequences, blockIdx.z);
    const bool has_past = a_.rules.capacity > 0 && sequence.read_slot != kNoSlot;
    const float stored = has_past ? *logged(sequence.read_slot, 0, a_.entry_count) : 0;
    turn_ = Course(make_turn(a_.rules, sequence, 0, 0));
    if (!sequence.padding) {
      if constexpr (kClustered) start_member();
      // A whole head leaves no registers for the inputs, so it waits in L2 until they are done.
      kClustered ? state_.fetch(source(member_)) : State::prefetch(source(member_));
    }
    const Turn turn = make_turn(a_.rules, sequence, stored, has_past ? rejected.value_or(0) : 0);
    turn_ = Course(turn);
    if (thread() == 0) cuda::report_faults(turn, a_.error_flag);
    do {
      turn.padding ? zero_outputs() : run_member();
    } while (!kClustered && ++member_ < a_.members);
  }

 private:
  using Cluster = cuda::Cluster<kThreads, kClustered>;
  static constexpr int kColumns = State::kBlockColumns;
  static constexpr int kChannels = Memory::kChannels;

  static __device__ __forceinline__ int thread() { return Cluster::thread(); }
  static __device__ __forceinline__ bool upper() { return thread() >= kKeys; }
  static __device__ __forceinline__ int own() { return thread() % kKeys; }  // Key, or column
  static __device__ __forceinline__ Memory& shared() { return Cluster::template shared<Memory>(); }

  // ---- Where things lie. Threads past the last key or column read that one again. ---------------

  static __device__ __forceinline__ int group() { return static_cast<int>(blockIdx.y); }
  __device__ __forceinline__ int first_column() const {
    return kClustered ? (Cluster::rank() & (a_.slices - 1)) * kColumns : 0;
  }
  __device__ __forceinline__ int head(int member) const {
    return group() * a_.group_step + member * a_.member_step;
  }
  __device__ __forceinline__ bool has_column() const { return upper() && own() < kColumns; }
  __device__ __forceinline__ bool key_exists() const { return own() < a_.keys; }
  __device__ __forceinline__ bool column_exists() const {
    return has_column() && first_column() + own() < a_.values;
  }
  __device__ __forceinline__ int key() const { return lesser(own(), a_.keys - 1); }
  __device__ __forceinline__ int column() const {
    return lesser(first_column() + own(), a_.values - 1);
  }
  __device__ __forceinline__ int key_channel() const {
    return (group() + (upper() ? a_.groups : 0)) * a_.keys + key();
  }
  __device__ __forceinline__ int value_channel() const {
    return 2 * a_.groups * a_.keys + head(member_) * a_.values + column();
  }
  // The same two in a journal entry.
  __device__ __forceinline__ int logged_key_input() const {
    return a_.entry_inputs + (upper() ? a_.keys : 0) + key();
  }
  __device__ __forceinline__ int logged_value_input() const {
    return a_.entry_inputs + 2 * a_.keys + member_ * a_.values + column();
  }
  __device__ __forceinline__ float* logged(int64_t slot, int entry, int element) const {
    return reinterpret_cast<float*>(a_.journal.at(slot, group(), entry)) + element;
  }
  __device__ __forceinline__ typename State::Place place(const cuda::Operand<4>& pool, int64_t slot,
                                                         int member) const {
    return State::place(pool, slot, head(member), first_column(), a_);
  }
  __device__ __forceinline__ typename State::Place source(int member) const {
    if (!turn_.handed_over) return place(a_.state, turn_.read_slot, member);
    return place(a_.staged, turn_.write_slot == kNoSlot ? kNoSlot : int64_t{blockIdx.z}, member);
  }
  __device__ __forceinline__ Tile tile() const {
    return {static_cast<uint32_t>(turn_.batch), turn_.begin + time_,
            lesser(turn_.length - time_, int{kTile})};
  }

  // ---- Reading ----------------------------------------------------------------------------------

  __device__ __forceinline__ void fetch_gate() {
    gate_ = {};
    if (has_column()) gate_.fetch_gain(a_, head(member_), column(), own(), tile());
    if (!upper()) gate_.fetch_decay(a_, head(member_), key(), tile());
  }

  // Asks for the inputs that do not depend on the journal's count.
  __device__ __forceinline__ void start_member() {
    // Of a sequence that is handed over, only the inputs that its history keeps matter.
    time_ = turn_.handed_over ? greater(turn_.length - kTaps, 0) : 0;
    keys_ = values_ = {};
    keys_.fetch(a_, key_channel(), tile());
    keys_.fetch_history(a_, key_channel(), turn_.read_slot);
    if (has_column()) {
      values_.fetch(a_, value_channel(), tile());
      values_.fetch_history(a_, value_channel(), turn_.read_slot);
    }
    fetch_gate();
  }

  // A warp copies an entry.
  __device__ __forceinline__ void fetch_pending(int pending) const {
    const int at = thread() % cuda::kWarpSize * 4;
#pragma unroll 1
    for (int e = thread() / cuda::kWarpSize; e < pending; e += kThreads / cuda::kWarpSize) {
      typename Memory::Entry& to = shared().pending[e];
      const float* from = logged(turn_.read_slot, e, 0);
      const float* decays = from + a_.entry_decays + member_ * a_.decay_size;
      cuda::copy_async(to.key + at, from + at, at < a_.keys);
      if (at < kColumns) {
        cuda::copy_async(to.update + at, from + a_.keys + member_ * a_.values + first_column() + at,
                         first_column() + at < a_.values);
      }
      if (a_.decay_size > 1) {
        cuda::copy_async(to.decay + at, decays + at, at < a_.keys);
      } else if (at < 16) {
        to.decay[at / 4] = *decays;
      }
    }
  }

  __device__ __forceinline__ void place_histories(int pending) const {
    const auto from = [&](int element) {
      return a_.journal.at(turn_.read_slot, group()) + element * sizeof(float);
    };
    keys_.place_history<kChannels>(a_, from(logged_key_input()), pending,
                                   &shared().inputs[0][thread()]);
    if (!has_column()) return;
    values_.place_history<kChannels>(a_, from(logged_value_input()), pending,
                                     &shared().inputs[0][kThreads + own()]);
  }

  // ---- A tile -----------------------------------------------------------------------------------

  // The slot for the states after `time` tokens.
  __device__ __forceinline__ int64_t target(int time) const {
    if (turn_.logs) return time == 0 && turn_.folds ? turn_.write_slot : kNoSlot;
    if (!turn_.spreads) return time == turn_.length ? turn_.write_slot : kNoSlot;
    if (time == time_) return kNoSlot;
    int32_t faults = 0;
    const int64_t slot = token_slot(a_.token_slots, a_.sequences, blockIdx.z, time - 1, faults);
    cuda::report_faults({.faults = faults}, a_.error_flag);
    return slot;
  }

  __device__ __forceinline__ void prepare_keys() const {
    keys_.convolve<kChannels>(a_, tile().count, &shared().inputs[0][thread()], [&](int t, float x) {
      shared().tokens[t].qk[thread()] = key_exists() ? x : 0;
    });
  }

  __device__ __forceinline__ void prepare_values() const {
    if (!has_column()) return;
    values_.convolve<kChannels>(
        a_, tile().count, &shared().inputs[0][kThreads + own()],
        [&](int t, float x) { shared().tokens[t].v[own()] = column_exists() ? x : 0; });
  }

  __device__ __forceinline__ void prepare_gates() const {
    const int count = tile().count;
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      if (t >= count) break;
      if (has_column()) shared().tokens[t].gain[own()] = gate_.gain(a_, t);
      if (!upper()) shared().tokens[t].decay[own()] = gate_.decay(a_, t);
    }
    if (upper() && own() < count) shared().beta[own()] = gate_.beta(a_);
    const int taken = kThreads - 1 - thread();
    if (taken <= count) shared().targets[taken] = static_cast<int>(target(time_ + taken));
  }

  // One channel after the other, as the state now holds most of the registers.
  __device__ __forceinline__ void prepare_later_tile() {
    slide_inputs();
    keys_ = {};
    keys_.fetch(a_, key_channel(), tile());
    fetch_gate();
    prepare_keys();
    prepare_gates();
    values_ = {};
    if (has_column()) values_.fetch(a_, value_channel(), tile());
    prepare_values();
  }

  __device__ __forceinline__ void replay(int pending) {
#pragma unroll 1
    for (int e = 0; e < pending; ++e) {
      const typename Memory::Entry& entry = shared().pending[e];
      state_.decay(entry.decay, a_.decay_size > 1);
      state_.add(entry.key, Floats::load(entry.update + State::column()));
    }
  }

  __device__ __forceinline__ void advance(int t) {
    typename Memory::Token& token = shared().tokens[t];
    state_.decay(token.decay);
    const auto [update, output] =
        state_.read(a_.options, token.qk, token.qk + kKeys, Floats::load(token.v + State::column()),
                    shared().beta[t]);
    if (const int j = State::output_column(); j >= 0) {
      float& to = shared().outputs[time_ / kTile % 2][t][first_column() + State::column() + j];
      to = output;
      if (kClustered && a_.slices > 1) Cluster::store(Cluster::rank() ^ 1, to, output);
      if (j == 0) update.store(token.update + State::column());
    }
    state_.add(token.qk + kKeys, update);
  }

  // y = o / sqrt(mean(o^2) + eps) * gain. Each warp sums the whole row for itself.
  __device__ __forceinline__ void write_outputs(const Tile& tile) const {
    const int at = thread() % cuda::kWarpSize * 4;

    constexpr int kTokens = kThreads / kColumns;
    const int own_column = thread() % kColumns;
    const int column = first_column() + own_column;
#pragma unroll 1
    for (int t = thread() / kColumns; t < tile.count; t += kTokens) {
      const float* row = shared().outputs[time_ / kTile % 2][t];
      const Floats o = at < a_.values ? Floats::load(row + at) : Floats{};
      float squares[1] = {o[0] * o[0] + o[1] * o[1] + o[2] * o[2] + o[3] * o[3]};
      cuda::warp_sums<cuda::kWarpSize>(squares);
      if (column >= a_.values) continue;
      cuda::store_as(a_.options.qkv, a_.y.at(tile.batch, tile.first + t, head(member_), column),
                     row[column] * rsqrtf(squares[0] * a_.inverse_values + a_.eps) *
                         shared().tokens[t].gain[own_column]);
    }
  }

  // The last member's first slice writes what the group shares.
  __device__ __forceinline__ bool leads() const {
    return member_ == a_.members - 1 && first_column() == 0;
  }

  __device__ __forceinline__ void write_histories(int count) const {
    const auto write = [&](int64_t slot, int channel, const float* inputs) {
      char* row = a_.conv_state.at(slot, channel);
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        const int column = a_.columns - kTaps + i;
        if (column < 0) continue;
        cuda::store_as(a_.history_dtype, row + int64_t{column} * a_.conv_state.stride[2],
                       inputs[i * kChannels]);
      }
    };
#pragma unroll 1
    for (int taken = 0; taken <= count; ++taken) {
      const int slot = shared().targets[taken];
      if (slot == kNoSlot) continue;
      const float* inputs = shared().inputs[taken];
      if (leads() && key_exists()) write(slot, key_channel(), inputs + thread());
      if (column_exists()) write(slot, value_channel(), inputs + kThreads + own());
    }
  }

  __device__ __forceinline__ void write_journal(int count) const {
    if (leads() && thread() == 0) {
      *logged(turn_.write_slot, 0, a_.entry_count) =
          static_cast<float>(turn_.logs ? turn_.first_entry() + turn_.length : 0);
    }
    if (!turn_.logs) return;
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      float* entry = logged(turn_.write_slot, turn_.first_entry() + time_ + t, 0);
      const typename Memory::Token& token = shared().tokens[t];
      const float* inputs = shared().inputs[kTaps + t];
      if (leads() && key_exists()) {
        entry[logged_key_input()] = inputs[thread()];
        if (upper()) entry[own()] = token.qk[thread()];
      }
      if (column_exists()) {
        entry[logged_value_input()] = inputs[kThreads + own()];
        entry[a_.keys + member_ * a_.values + column()] = token.update[own()];
      }
      if (first_column() == 0 && thread() < a_.decay_size) {
        entry[a_.entry_decays + member_ * a_.decay_size + thread()] = token.decay[thread()];
      }
    }
  }

  __device__ __forceinline__ void slide_inputs() const {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      float* to = shared().inputs[i];
      const float* from = shared().inputs[kTile + i];
      to[thread()] = from[thread()];
      if (has_column()) to[kThreads + own()] = from[kThreads + own()];
    }
  }

  __device__ __forceinline__ void run_member() {
    if constexpr (!kClustered) start_member();
    fetch_pending(turn_.pending);
    place_histories(turn_.pending);
    prepare_keys();
    prepare_values();
    prepare_gates();
    if constexpr (!kClustered) {
      state_.fetch(source(member_));
      if (member_ + 1 < a_.members) State::prefetch(source(member_ + 1));
    }
    cuda::wait_for_copies();
    Cluster::sync_block();
    state_.unpack();
    if (!turn_.handed_over) replay(turn_.pending);
    while (true) {
      run_tile(tile().count);
      time_ += kTile;
      if (time_ >= turn_.length) break;
      Cluster::sync_block();
      prepare_later_tile();
      Cluster::sync_block();
    }
    if constexpr (!kClustered) Cluster::sync_block();
  }

  __device__ __forceinline__ void run_tile(int count) {
#pragma unroll 1
    for (int taken = 0;; ++taken) {
      // Before the last store, which the barrier would otherwise wait for.
      if (taken == count) Cluster::arrive();
      const int slot = shared().targets[taken];
      if (slot != kNoSlot) state_.store(place(a_.state, slot, member_));
      if (taken == count) break;
      if (!turn_.handed_over) advance(taken);
    }
    Cluster::wait();
    if (!turn_.handed_over) write_outputs(tile());
    write_histories(count);
    if (a_.rules.capacity > 0 && turn_.write_slot != kNoSlot) write_journal(count);
  }

  __device__ __forceinline__ void zero_outputs() const {
    if (!column_exists()) return;
#pragma unroll 1
    for (int t = turn_.begin; t < turn_.begin + turn_.length; ++t) {
      cuda::store_as(a_.options.qkv, a_.y.at(turn_.batch, t, head(member_), column()), 0);
    }
  }

  const Args& a_;
  int member_;
  int time_ = 0;  // Of the tile's first token, in the sequence
  Course turn_;
  Channel keys_, values_;
  Gate gate_;
  State state_;
};

template <class State, bool kClustered>
__global__ void __launch_bounds__(kThreads, 2) step_kernel(const __grid_constant__ Args a) {
  using Cluster = cuda::Cluster<kThreads, kClustered>;
  if constexpr (kClustered) Cluster::template arrive<false>();
  Block<State, kClustered> block(a);
  if (a.prefetch) block.prefetch();
  if constexpr (kClustered) Cluster::wait();
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  block.run();
  cuda::zero_gaps(a.sequences, a.y_view, a.groups * a.members, a.values);
}

template <class State>
void launch_as(const Problem& p, const Context& context, bool prefetch) {
  using Memory = Shared<State::kBlockColumns>;
  constexpr bool kClustered = State::kBlockColumns < kValues;
  const Args args(p, context, prefetch);
  const cuda::Extent grid(kClustered ? args.slices * args.members : 1, p.rule.key_heads,
                          p.rule.sequences.count);
  const auto shared_bytes =
      static_cast<int64_t>(offsetof(Memory, pending) + p.capacity * sizeof(typename Memory::Entry));
  cuda::launch_clusters<step_kernel<State, kClustered>>(
      context, {grid, kThreads, shared_bytes, /*overlap=*/true}, args);
}

// A block takes 128 columns with 8 key lanes, and 64 with 16.
template <int kKeyLanes>
void launch(const Problem& p, const Context& context, bool prefetch) {
  const auto with_element = [&]<class T>(T) {
    (moves_in_quads(p, 2) ? launch_as<StateTile<T, true, kKeyLanes>>
                          : launch_as<StateTile<T, false, kKeyLanes>>)(p, context, prefetch);
  };
  p.rule.final_state.dtype == DK_BFLOAT16 ? with_element(BFloat16{}) : with_element(float{});
}

}  // namespace dk::mixer::step
