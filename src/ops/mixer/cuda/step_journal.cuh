// How the step kernels bring a state up to date with its journal.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/mixer/cuda/step_args.cuh"
#include "platform/cuda/ptx_copy.cuh"

namespace dk::mixer::step {

// What a token did to a slice of a state. A decay per head is kept four times.
template <int kColumns>
struct Entry {
  float key[kKeys], decay[kKeys], update[kColumns];
};

// For a block's shared memory that ends with `pending`, of which the journal may need only some.
template <class Memory>
int64_t shared_bytes(const Problem& p) {
  return static_cast<int64_t>(offsetof(Memory, pending) +
                              p.capacity * sizeof(Memory::pending) / kMostEntries);
}

// Starts copying the entries to replay, a warp to each.
template <int kCopiers, int kColumns>
__device__ __forceinline__ void fetch_pending(const Args& a, const Course& turn, int member,
                                              int first_column, Entry<kColumns>* entries) {
  const int at = cuda::lane_index() * 4;
#pragma unroll 1
  for (int e = static_cast<int>(threadIdx.x % kCopiers / cuda::kWarpSize); e < turn.replayed();
       e += kCopiers / cuda::kWarpSize) {
    Entry<kColumns>& to = entries[e];
    const float* from = a.logged(turn.read_slot, e, 0);
    const float* decays = from + (a.entry_decays + member * a.decay_size);
    cuda::copy_async(to.key + at, from + at, at < a.keys);
    if (at < kColumns) {
      cuda::copy_async(to.update + at, from + (a.keys + member * a.values + first_column + at),
                       first_column + at < a.values);
    }
    if (a.decay_size > 1) {
      cuda::copy_async(to.decay + at, decays + at, at < a.keys);
    } else if (at < 16) {
      cuda::copy_word_async(to.decay + at / 4, decays);
    }
  }
}

template <class State>
__device__ __forceinline__ void replay(const Args& a, const Course& turn,
                                       const Entry<State::kBlockColumns>* entries, State& state) {
#pragma unroll 1
  for (int e = 0; e < turn.replayed(); ++e) {
    state.decay(entries[e].decay, a.decay_size > 1);
    state.add(entries[e].key, Floats::load(entries[e].update + State::column()));
  }
}

}  // namespace dk::mixer::step
