// The whole mixer in one launch, for one token or a few, where moving the state is the main cost.
//
// A cluster takes one group of one sequence, since its members share the history and the journal
// entries of q and k: those are overwritten only after a barrier shows that all have read them. The
// same barrier gathers each head's output for the norm. A block takes half of a head. Without
// clusters, one block takes the group's heads in turn.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/mixer/cuda/step_channels.cuh"
#include "ops/mixer/cuda/step_state.cuh"

namespace dk::mixer::step {

template <class State, uint32_t kRoles>
class Block : ChannelWorker<State::kBlockColumns, kRoles> {
  static constexpr int kColumns = State::kBlockColumns;
  using Base = ChannelWorker<kColumns, kRoles>;
  using Base::a_, Base::member_, Base::time_, Base::turn_, Base::kClustered;
  using Base::column, Base::first_column;
  using Base::has, Base::shared, Base::thread, Base::tile, Base::logged, Base::head;
  using typename Base::Cluster, typename Base::Memory;

 public:
  __device__ __forceinline__ explicit Block(const Args& a) : Base(a) {}

  __device__ __forceinline__ void run() {
    if constexpr (kClustered) Cluster::template arrive<false>();
    if (a_.prefetch) prefetch();
    if constexpr (kClustered) Cluster::wait();
    cuda::wait_for_previous_grid();
    cuda::allow_next_grid();
    turn_.start(a_.rules, blockIdx.z);
    const bool has_past = a_.rules.capacity > 0 && turn_.read_slot != kNoSlot;
    const float stored = has_past ? *logged(turn_.read_slot, 0, a_.entry_count) : 0;
    // A whole head leaves no registers for the inputs, so it is read after them. Asking L2 for it
    // ahead makes a large batch a tenth slower.
    if (kClustered && !turn_.padding) {
      this->fetch_first_tile();
      if (has(kState)) state_.fetch(source(member_));
    }
    turn_.finish(a_.rules, stored);
    if (turn_.padding) return skip();
    do {
      run_member();
    } while (!kClustered && ++member_ < a_.members);
  }

 private:
  __device__ __forceinline__ typename State::Place place(const cuda::Operand<4>& pool, int slot,
                                                         int member) const {
    return State::place(pool, slot, head(member), first_column(), a_);
  }
  __device__ __forceinline__ typename State::Place source(int member) const {
    if (!turn_.handed_over) return place(a_.state, turn_.read_slot, member);
    return place(a_.staged,
                 turn_.write_slot == kNoSlot ? Course::kNone : static_cast<int>(blockIdx.z),
                 member);
  }

  // The previous kernel may still be writing the slots, so this only guesses from them.
  __device__ __forceinline__ void prefetch() const {
    const Indices& slots = a_.rules.read_slots;
    const int slot =
        slots.fetch<false, volatile int>(blockIdx.z, static_cast<int>(blockIdx.z)).value();
    if (slot < 0 || slot >= a_.rules.slots) return;
    this->prefetch_histories(slot);
    if (has(kState)) State::prefetch(place(a_.state, slot, member_));
    if (!has(kKey)) return;
    const int blocks = kClustered ? 2 * a_.members : 1;
#pragma unroll 1
    for (int entry = Cluster::rank(); entry < a_.rules.capacity; entry += blocks) {
#pragma unroll 1
      for (int at = 8 * thread(); at <= a_.entry_count; at += 8 * kThreads) {
        cuda::prefetch_to_l2(logged(slot, entry, at));
      }
    }
  }

  __device__ __forceinline__ void skip() {
    if (!has(kValue) || !this->column_exists()) return;
    if (column() == 0) cuda::report_faults({.faults = turn_.faults}, a_.error_flag);
    do {
#pragma unroll 1
      for (int t = turn_.begin; t < turn_.begin + turn_.length; ++t) {
        cuda::store_as(a_.options.qkv, a_.y.at(turn_.batch, t, head(member_), column()), 0);
      }
    } while (!kClustered && ++member_ < a_.members);
  }

  __device__ __forceinline__ void run_member() {
    if constexpr (!kClustered) this->fetch_first_tile();
    if (has(kState)) fetch_pending(turn_.pending);
    this->prepare_first_tile();
    if constexpr (!kClustered) state_.fetch(source(member_));
    Cluster::sync_block();
    if (has(kState)) {
      state_.unpack();
      if (!turn_.handed_over) replay(turn_.pending);
    }
    while (true) {
      run_tile(tile().count);
      time_ += kTile;
      if (time_ >= turn_.length) break;
      Cluster::sync_block();
      this->prepare_later_tile();
      Cluster::sync_block();
    }
    if constexpr (!kClustered) Cluster::sync_block();
  }

  __device__ __forceinline__ void run_tile(int count) {
    // Other roles have used all they read, and wrote nothing since the block's barrier.
    if (!has(kState)) Cluster::template arrive<false>();
#pragma unroll 1
    for (int taken = 0; has(kState); ++taken) {
      // Before the last store, which the barrier would otherwise wait for.
      if (taken == count) Cluster::arrive();
      const int slot = shared().targets[taken];
      if (slot != kNoSlot) state_.store(place(a_.state, slot, member_));
      if (taken == count) break;
      if (!turn_.handed_over) advance(taken);
    }
    Cluster::wait();
    if (has(kState) && !turn_.handed_over) write_outputs(tile());
    if (has(kKey) || has(kValue)) this->write_histories(count);
    if (a_.rules.capacity > 0 && turn_.write_slot != kNoSlot) this->write_journal(count);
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
        cuda::copy_word_async(to.decay + at / 4, decays);
      }
    }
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
    state_.decay(token.decay, a_.decay_size > 1);
    const auto [update, output] =
        state_.read(a_.options, token.qk, token.qk + kKeys, Floats::load(token.v + State::column()),
                    shared().beta[t]);
    if (const int j = State::output_column(); j >= 0) {
      float& to = shared().outputs[time_ / kTile % 2][t][first_column() + State::column() + j];
      to = output;
      if (kClustered) Cluster::store(Cluster::rank() ^ 1, to, output);
      if (j == 0) update.store(token.update + State::column());
    }
    state_.add(token.qk + kKeys, update);
  }

  // y = o / sqrt(mean(o^2) + eps) * gain. Each warp sums the whole row for itself.
  __device__ __forceinline__ void write_outputs(const Tile& tile) const {
    const int at = thread() % cuda::kWarpSize * 4;

    constexpr int kTokens = kThreads / kColumns;  // At a time
#pragma unroll 1
    for (int t = thread() / kColumns; t < tile.count; t += kTokens) {
      const float* row = shared().outputs[time_ / kTile % 2][t];
      const Floats o = at < a_.values ? Floats::load(row + at) : Floats{};
      float squares[1] = {o[0] * o[0] + o[1] * o[1] + o[2] * o[2] + o[3] * o[3]};
      cuda::warp_sums<cuda::kWarpSize>(squares);
      if (!this->column_exists()) continue;
      cuda::store_as(a_.options.qkv, a_.y.at(tile.batch, tile.first + t, head(member_), column()),
                     row[column()] * rsqrtf(squares[0] * a_.inverse_values + a_.eps) *
                         shared().tokens[t].gain[Base::own_column()]);
    }
  }

  State state_;
};

// kApart: each role has warps of its own, in the order that keeps their numbers modulo kThreads.
template <class State, bool kUsual, bool kApart>
__global__ void __launch_bounds__(kApart ? 3 * kThreads : kThreads, kApart ? 1 : 2)
    step_kernel(const __grid_constant__ Args given) {
  static_assert(kUsual || State::kBlockColumns == kValues, "both halves of a head must exist");
  const Args a = kUsual ? as_usual<typename State::Element, State::kKeysAreDense>(given) : given;
  if constexpr (!kApart) {
    Block<State, kAllRoles>(a).run();
  } else if (threadIdx.x < kThreads) {
    Block<State, kState>(a).run();
  } else if (threadIdx.x < 2 * kThreads) {
    Block<State, kKey>(a).run();
  } else if (threadIdx.x < 2 * kThreads + kKeys) {
    Block<State, kDecay>(a).run();
  } else if (threadIdx.x < 3 * kThreads - State::kBlockColumns) {
    Block<State, kValue>(a).run();
  } else {
    Block<State, kGain>(a).run();
  }
  cuda::zero_gaps(given.sequences, given.y_view, a.groups * a.members, a.values);
}

template <class State, bool kUsual, bool kApart>
void launch_as(const Problem& p, const Context& context, bool prefetch) {
  using Memory = Shared<State::kBlockColumns>;
  const cuda::Extent grid(State::kBlockColumns < kValues ? 2 * p.members : 1, p.rule.key_heads,
                          p.rule.sequences.count);
  const auto shared_bytes =
      static_cast<int64_t>(offsetof(Memory, pending) + p.capacity * sizeof(typename Memory::Entry));
  cuda::launch_clusters<step_kernel<State, kUsual, kApart>>(
      context, {grid, kApart ? 3 * kThreads : kThreads, shared_bytes, /*overlap=*/true},
      Args(p, context, prefetch));
}

// A block takes 128 columns with 8 key lanes, and 64 with 16.
template <int kKeyLanes, bool kUsual, bool kApart>
void launch(const Problem& p, const Context& context, bool prefetch) {
  const auto with_element = [&]<class T>(T) {
    (moves_in_quads(p, 2)
         ? launch_as<StateTile<T, true, kKeyLanes>, kUsual, kApart>
         : launch_as<StateTile<T, false, kKeyLanes>, kUsual, kApart>)(p, context, prefetch);
  };
  p.rule.final_state.dtype == DK_BFLOAT16 ? with_element(BFloat16{}) : with_element(float{});
}

}  // namespace dk::mixer::step
