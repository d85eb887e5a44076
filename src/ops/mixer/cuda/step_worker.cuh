// Where a thread of cuda_step stands: its channels, and their places in memory.
#pragma once

#include <cstdint>

#include "ops/mixer/cuda/step_inputs.cuh"
#include "ops/mixer/cuda/step_journal.cuh"

namespace dk::mixer::step {

struct alignas(16) Shared {
  static constexpr int kChannels = kThreads + kValues;

  struct Token {
    float qk[2 * kKeys], decay[kKeys];
    float v[kValues], update[kValues], gain[kValues];
  };

  Token tokens[kTile];
  float outputs[kTile][kValues];
  // Of the convolution: those before the tile, then its own.
  float inputs[kTaps + kTile][kChannels];
  float beta[kTile];
  int targets[2 * kTile];  // The slot for the states after that many of the tile's tokens
  Entry<kValues> pending[kMostEntries];  // Only as many as the journal has are allocated.
};

// Each thread holds part of the state and has a channel of q or k. Those of q also take the decay,
// and those of k a channel of v and the norm's gain.
class Worker {
 protected:
  static constexpr int kChannels = Shared::kChannels;

  __device__ __forceinline__ explicit Worker(const Args& a) : a_(a) {}

  static __device__ __forceinline__ Shared& shared() { return *cuda::dynamic_shared<Shared>(); }
  static __device__ __forceinline__ int thread() { return static_cast<int>(threadIdx.x); }
  static __device__ __forceinline__ int group() { return static_cast<int>(blockIdx.y); }

  // A decay per head is kept four times, by four threads for each token.
  __device__ __forceinline__ bool has_decay() const {
    return thread() < (a_.decay_size > 1 ? kKeys : 4 * kTile);
  }
  static __device__ __forceinline__ bool has_column() { return takes_k(); }

  // Threads past the last key or column read that one again.
  static __device__ __forceinline__ bool takes_k() { return thread() >= kKeys; }
  static __device__ __forceinline__ int own_key() { return thread() % kKeys; }
  static __device__ __forceinline__ int own_column() { return thread() % kValues; }
  __device__ __forceinline__ bool key_exists() const { return own_key() < a_.keys; }
  __device__ __forceinline__ bool column_exists() const { return own_column() < a_.values; }
  __device__ __forceinline__ int key() const { return lesser(own_key(), a_.keys - 1); }
  __device__ __forceinline__ int column() const { return lesser(own_column(), a_.values - 1); }

  // The thread's channel of q or k, and of v: in qkv, in Shared::inputs, and in a journal entry.
  __device__ __forceinline__ int key_channel() const {
    return (group() + (takes_k() ? a_.groups : 0)) * a_.keys + key();
  }
  __device__ __forceinline__ int value_channel() const {
    return 2 * a_.groups * a_.keys + a_.head(member_) * a_.values + column();
  }
  static __device__ __forceinline__ float* key_inputs(int first = 0) {
    return &shared().inputs[first][thread()];
  }
  static __device__ __forceinline__ float* value_inputs(int first = 0) {
    return &shared().inputs[first][kThreads + own_column()];
  }
  __device__ __forceinline__ int logged_key_input() const {
    return a_.entry_inputs + (takes_k() ? a_.keys : 0) + key();
  }
  __device__ __forceinline__ int logged_value_input() const {
    return a_.entry_inputs + 2 * a_.keys + member_ * a_.values + column();
  }

  __device__ __forceinline__ Tile tile() const {
    return {static_cast<uint32_t>(turn_.batch), turn_.begin + time_,
            lesser(turn_.length - time_, int{kTile})};
  }

  const Args& a_;
  int member_ = 0;
  int time_ = 0;  // Of the tile's first token, in the sequence
  Course turn_;
};

}  // namespace dk::mixer::step
