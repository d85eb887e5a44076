// Where a thread of cuda_step stands: its roles, its channels, and their places in memory.
#pragma once

#include <cstdint>

#include "ops/mixer/cuda/step_inputs.cuh"
#include "platform/cuda/ptx_cluster.cuh"

namespace dk::mixer::step {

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

// Of kThreads threads, each holds part of the state and has a channel of q or k. The lower half
// also take the decay, and the upper half the channels of v and the norm's gain.
//
// At a small batch, the time is the length of one warp's code. Each role then gets warps of its
// own.
enum Role : uint32_t { kState = 1, kKey = 2, kDecay = 4, kValue = 8, kGain = 16, kAllRoles = 31 };

template <int kColumns, uint32_t kRoles>
class Worker {
 protected:
  static constexpr bool kClustered = kColumns < kValues;
  using Cluster = cuda::Cluster<kThreads, kClustered>;
  using Memory = Shared<kColumns>;
  static constexpr int kChannels = Memory::kChannels;

  __device__ __forceinline__ explicit Worker(const Args& a) : a_(a), member_(Cluster::rank() / 2) {}

  static __device__ __forceinline__ Memory& shared() { return Cluster::template shared<Memory>(); }
  static __device__ __forceinline__ int thread() { return Cluster::thread(); }
  static __device__ __forceinline__ int group() { return static_cast<int>(blockIdx.y); }
  static __device__ __forceinline__ int first_column() { return Cluster::rank() % 2 * kColumns; }

  static __device__ __forceinline__ bool has(Role role) {
    if (kRoles != kAllRoles || role == kState || role == kKey) return (kRoles & role) != 0;
    if (role == kDecay) return thread() < kKeys;
    return role == kGain ? thread() >= kThreads - kColumns
                         : static_cast<uint32_t>(thread() - kKeys) < kColumns;
  }
  // A decay per head is kept four times, by four threads for each token.
  __device__ __forceinline__ bool has_decay() const {
    return has(kDecay) && (a_.decay_size > 1 || thread() < 4 * kTile);
  }

  // Threads past the last key or column read that one again.
  static __device__ __forceinline__ bool takes_k() { return thread() >= kKeys; }
  static __device__ __forceinline__ int own_key() { return thread() % kKeys; }
  static __device__ __forceinline__ int own_column() { return thread() % kColumns; }
  __device__ __forceinline__ bool key_exists() const { return own_key() < a_.keys; }
  __device__ __forceinline__ bool column_exists() const {
    return kClustered || own_column() < a_.values;
  }
  __device__ __forceinline__ int key() const { return lesser(own_key(), a_.keys - 1); }
  __device__ __forceinline__ int column() const {
    return first_column() + lesser(own_column(), a_.values - 1);
  }
  __device__ __forceinline__ int head(int member) const {
    return group() * a_.group_step + member * a_.member_step;
  }

  // The thread's channel of q or k, and of v: in qkv, in Shared::inputs, and in a journal entry.
  __device__ __forceinline__ int key_channel() const {
    return (group() + (takes_k() ? a_.groups : 0)) * a_.keys + key();
  }
  __device__ __forceinline__ int value_channel() const {
    return 2 * a_.groups * a_.keys + head(member_) * a_.values + column();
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

  __device__ __forceinline__ float* logged(int slot, int entry, int element) const {
    return reinterpret_cast<float*>(a_.journal.at(slot, group(), entry)) + element;
  }
  __device__ __forceinline__ Tile tile() const {
    return {static_cast<uint32_t>(turn_.batch), turn_.begin + time_,
            lesser(turn_.length - time_, int{kTile})};
  }

  const Args& a_;
  int member_;
  int time_ = 0;  // Of the tile's first token, in the sequence
  Course turn_;
};

}  // namespace dk::mixer::step
