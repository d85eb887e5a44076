// The work of cuda_step that goes by channel: preparing a tile of tokens in shared memory, and
// storing its histories and journal entries.
#pragma once

#include <cstdint>

#include "ops/mixer/cuda/step_worker.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::mixer::step {

template <int kColumns, uint32_t kRoles>
class ChannelWorker : protected Worker<kColumns, kRoles> {
 protected:
  using Base = Worker<kColumns, kRoles>;
  using Base::a_, Base::member_, Base::time_, Base::turn_, Base::kChannels;
  using Base::column, Base::column_exists, Base::own_column, Base::value_channel,
      Base::value_inputs;
  using Base::has, Base::shared, Base::thread, Base::tile, Base::logged, Base::head;
  using Base::key_channel, Base::key_exists, Base::key_inputs, Base::own_key;

  __device__ __forceinline__ explicit ChannelWorker(const Args& a) : Base(a) {}

  __device__ __forceinline__ void prefetch_histories(int slot) const {
    if (thread() % 4 != 0 || a_.columns == 0) return;
    if (has(kKey)) cuda::prefetch_to_l2(a_.conv_state.at(slot, key_channel()));
    if (has(kValue)) cuda::prefetch_to_l2(a_.conv_state.at(slot, value_channel()));
  }

  // Asks for the inputs that do not depend on the journal's count.
  __device__ __forceinline__ void fetch_first_tile() {
    // Of a sequence that is handed over, only the inputs that its history keeps matter.
    time_ = turn_.handed_over ? greater(turn_.length - kTaps, 0) : 0;
    keys_ = values_ = {};
    fetch_gates();
    if (has(kKey)) {
      keys_.fetch(a_, key_channel(), tile());
      keys_.fetch_history(a_, key_channel(), turn_.read_slot);
    }
    if (has(kValue)) {
      values_.fetch(a_, value_channel(), tile());
      values_.fetch_history(a_, value_channel(), turn_.read_slot);
    }
  }

  // Also waits for the thread's other copies.
  __device__ __forceinline__ void prepare_first_tile() const {
    const auto place = [&](const Channel& channel, int element, float* inputs) {
      if (turn_.pending == 0) return channel.place_history<kChannels>(a_, inputs);
      channel.place_history<kChannels>(a_, logged(turn_.read_slot, 0, element), turn_.pending,
                                       inputs);
    };
    if (has(kKey)) place(keys_, this->logged_key_input(), key_inputs());
    if (has(kValue)) place(values_, this->logged_value_input(), value_inputs());
    prepare_gates();
    cuda::wait_for_copies();
    prepare_keys();
    prepare_values();
  }

  // One channel after the other, as the state now holds most of the registers.
  __device__ __forceinline__ void prepare_later_tile() {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (has(kKey)) *key_inputs(i) = *key_inputs(kTile + i);
      if (has(kValue)) *value_inputs(i) = *value_inputs(kTile + i);
    }
    keys_ = {};
    if (has(kKey)) keys_.fetch(a_, key_channel(), tile());
    fetch_gates();
    prepare_keys();
    prepare_gates();
    values_ = {};
    if (has(kValue)) values_.fetch(a_, value_channel(), tile());
    prepare_values();
  }

  __device__ __forceinline__ void write_histories(int count) const {
    const auto write = [&](int slot, int channel, const float* inputs) {
      char* row = a_.conv_state.at(slot, channel);
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        const int at = a_.columns - kTaps + i;
        if (at < 0) continue;
        cuda::store_as(a_.history_dtype, row + int64_t{at} * a_.conv_state.stride[2],
                       inputs[i * kChannels]);
      }
    };
#pragma unroll 1
    for (int taken = turn_.logs || turn_.spreads ? 0 : count; taken <= count; ++taken) {
      const int slot = shared().targets[taken];
      if (slot == kNoSlot) continue;
      if (has(kKey) && leads() && key_exists()) write(slot, key_channel(), key_inputs(taken));
      if (has(kValue) && column_exists()) write(slot, value_channel(), value_inputs(taken));
    }
  }

  __device__ __forceinline__ void write_journal(int count) const {
    if (has(kDecay) && leads() && thread() == 0) {
      *logged(turn_.write_slot, 0, a_.entry_count) =
          static_cast<float>(turn_.logs ? turn_.first_entry() + turn_.length : 0);
    }
    if (!turn_.logs) return;
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      float* entry = logged(turn_.write_slot, turn_.first_entry() + time_ + t, 0);
      const auto& token = shared().tokens[t];
      if (has(kKey) && leads() && key_exists()) {
        entry[this->logged_key_input()] = *key_inputs(kTaps + t);
        if (Base::takes_k()) entry[own_key()] = token.qk[thread()];
      }
      if (has(kValue) && column_exists()) {
        entry[this->logged_value_input()] = *value_inputs(kTaps + t);
        entry[a_.keys + member_ * a_.values + column()] = token.update[own_column()];
      }
      if (has(kDecay) && Base::first_column() == 0 && thread() < a_.decay_size) {
        entry[a_.entry_decays + member_ * a_.decay_size + thread()] = token.decay[thread()];
      }
    }
  }

 private:
  // The last member's first slice writes what the group shares.
  __device__ __forceinline__ bool leads() const {
    return member_ == a_.members - 1 && Base::first_column() == 0;
  }

  __device__ __forceinline__ void fetch_gates() {
    gate_ = {};
    if (has(kGain)) gate_.fetch_gain(a_, head(member_), column(), own_column(), tile());
    if (this->has_decay()) gate_.fetch_decay(a_, head(member_), this->key(), tile());
  }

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
    if (!has(kKey)) return;
    keys_.convolve<kChannels>(a_, tile().count, key_inputs(), [&](int t, float x) {
      shared().tokens[t].qk[thread()] = key_exists() ? x : 0;
    });
  }

  __device__ __forceinline__ void prepare_values() const {
    if (!has(kValue)) return;
    values_.convolve<kChannels>(a_, tile().count, value_inputs(), [&](int t, float x) {
      shared().tokens[t].v[own_column()] = column_exists() ? x : 0;
    });
  }

  __device__ __forceinline__ void prepare_gates() const {
    const int count = tile().count;
    if (this->has_decay()) {
      const bool per_key = a_.decay_size > 1;
#pragma unroll 1
      for (int t = per_key ? 0 : thread() / 4; t < count; t += per_key ? 1 : kTile) {
        shared().tokens[t].decay[per_key ? thread() : thread() % 4] = gate_.decay(a_, t);
      }
    }
    if (!has(kGain)) return;
    const int taken = kThreads - 1 - thread();
    if (taken <= count) shared().targets[taken] = static_cast<int>(target(time_ + taken));
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      if (t >= count) break;
      shared().tokens[t].gain[own_column()] = gate_.gain(a_, t);
    }
    if (own_column() < count) shared().beta[own_column()] = gate_.beta(a_);
  }

  Channel keys_, values_;
  Gate gate_;
};

}  // namespace dk::mixer::step
