// The work of cuda_step that goes by channel: preparing a tile of tokens in shared memory, and
// storing its histories and journal entries.
#pragma once

#include <cstdint>

#include "ops/mixer/cuda/step_worker.cuh"

namespace dk::mixer::step {

class ChannelWorker : protected Worker {
 protected:
  using Worker::Worker;

  // Asks for the inputs that do not depend on the journal's count.
  __device__ __forceinline__ void fetch_first_tile() {
    // Of a sequence that is handed over, only the inputs that its history keeps matter.
    time_ = turn_.handed_over ? greater(turn_.length - kTaps, 0) : 0;
    keys_ = values_ = {};
    fetch_gates();
    keys_.fetch(a_, key_channel(), tile());
    keys_.fetch_history(a_, key_channel(), turn_.read_slot);
    if (has_column()) {
      values_.fetch(a_, value_channel(), tile());
      values_.fetch_history(a_, value_channel(), turn_.read_slot);
    }
  }

  // Also waits for the thread's other copies.
  __device__ __forceinline__ void prepare_first_tile() const {
    const auto place = [&](const Channel& channel, int element, float* inputs) {
      if (turn_.pending == 0) return channel.place_history<kChannels>(a_, inputs);
      channel.place_history<kChannels>(a_, a_.logged(turn_.read_slot, 0, element), turn_.pending,
                                       inputs);
    };
    place(keys_, logged_key_input(), key_inputs());
    if (has_column()) place(values_, logged_value_input(), value_inputs());
    prepare_gates();
    cuda::wait_for_copies();
    prepare_keys();
    prepare_values();
  }

  // One channel after the other, as the state now holds most of the registers.
  __device__ __forceinline__ void prepare_later_tile() {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      *key_inputs(i) = *key_inputs(kTile + i);
      if (has_column()) *value_inputs(i) = *value_inputs(kTile + i);
    }
    keys_ = {};
    keys_.fetch(a_, key_channel(), tile());
    fetch_gates();
    prepare_keys();
    prepare_gates();
    values_ = {};
    if (has_column()) values_.fetch(a_, value_channel(), tile());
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
      if (leads() && key_exists()) write(slot, key_channel(), key_inputs(taken));
      if (has_column() && column_exists()) write(slot, value_channel(), value_inputs(taken));
    }
  }

  __device__ __forceinline__ void write_journal(int count) const {
    if (leads() && thread() == 0) {
      *a_.logged(turn_.write_slot, 0, a_.entry_count) = turn_.entries();
    }
    if (!turn_.logs) return;
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      float* entry = a_.logged(turn_.write_slot, turn_.first_entry() + time_ + t, 0);
      const auto& token = shared().tokens[t];
      if (leads() && key_exists()) {
        entry[logged_key_input()] = *key_inputs(kTaps + t);
        if (takes_k()) entry[own_key()] = token.qk[thread()];
      }
      if (has_column() && column_exists()) {
        entry[logged_value_input()] = *value_inputs(kTaps + t);
        entry[a_.keys + member_ * a_.values + column()] = token.update[own_column()];
      }
      if (thread() < a_.decay_size) {
        entry[a_.entry_decays + member_ * a_.decay_size + thread()] = token.decay[thread()];
      }
    }
  }

 private:
  // The last member writes what the group shares.
  __device__ __forceinline__ bool leads() const { return member_ == a_.members - 1; }

  __device__ __forceinline__ void fetch_gates() {
    gate_ = {};
    if (has_column()) gate_.fetch_gain(a_, a_.head(member_), column(), own_column(), tile());
    if (has_decay()) gate_.fetch_decay(a_, a_.head(member_), key(), tile());
  }

  __device__ __forceinline__ void prepare_keys() const {
    keys_.convolve<kChannels>(a_, tile().count, key_inputs(), [&](int t, float x) {
      shared().tokens[t].qk[thread()] = key_exists() ? x : 0;
    });
  }

  __device__ __forceinline__ void prepare_values() const {
    if (!has_column()) return;
    values_.convolve<kChannels>(a_, tile().count, value_inputs(), [&](int t, float x) {
      shared().tokens[t].v[own_column()] = column_exists() ? x : 0;
    });
  }

  __device__ __forceinline__ void prepare_gates() const {
    const int count = tile().count;
    if (has_decay()) {
      const bool per_key = a_.decay_size > 1;
#pragma unroll 1
      for (int t = per_key ? 0 : thread() / 4; t < count; t += per_key ? 1 : kTile) {
        shared().tokens[t].decay[per_key ? thread() : thread() % 4] = gate_.decay(a_, t);
      }
    }
    if (!has_column()) return;
    const int taken = kThreads - 1 - thread();
    if (taken <= count) shared().targets[taken] = a_.target(turn_, time_, taken);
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
