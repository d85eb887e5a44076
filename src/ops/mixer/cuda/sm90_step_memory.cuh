// The shared memory of cuda_hopper_step.
#pragma once

#include <cstdint>

#include "ops/mixer/cuda/step_journal.cuh"
#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/ptx_global.cuh"
#include "platform/cuda/ptx_tma.cuh"

namespace dk::mixer::step {

inline constexpr int kSide = kThreads / 2;  // The threads of the front, and of the back
static_assert(kSide == kKeys && kSide == kTile * cuda::kWarpSize);

// A slice of a state in shared memory, as the pool has it. The padding spreads rows over the banks.
template <class State>
struct StagedState {
  static constexpr int kSize = sizeof(typename State::Element);
  static constexpr int kRows = State::kKeysAreDense ? State::kBlockColumns : kKeys;
  static constexpr int kRowPieces = kKeys * State::kBlockColumns / kRows * kSize / 16;
  static constexpr int kPoolRowBytes = kKeys * kSize;
  static constexpr int kColumnBytes = State::kKeysAreDense ? kPoolRowBytes : kSize;

  // The back threads share these. Each takes the slice's place in the pool.
  __device__ __forceinline__ void prefetch(const char* first) {
    for_each(first, [](void* /*to*/, const char* from) { cuda::prefetch_to_l2(from); });
  }

  __device__ __forceinline__ void start_copies(const char* first) {
    for_each(first, [](void* to, const char* from) { cuda::copy_once_async(to, from); });
  }

  // The same by TMA. So many bytes in copies of 16 would hold up the block's other accesses.
  __device__ __forceinline__ void start_rows(const char* first, cuda::Barrier& arrived) {
    static_assert(kRows <= kSide);
    const uint32_t row = threadIdx.x % kSide;
    if (row == 0) cuda::arrive_expecting(arrived, kRows * kRowPieces * 16);
    if (row < kRows)
      cuda::load_bytes_once(pieces[row], first + row * kPoolRowBytes, kRowPieces * 16, arrived);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(const char* first, const Visit& visit) {
    const uint32_t row = threadIdx.x % kSide / kRowPieces;
    const uint32_t piece = threadIdx.x % kRowPieces;
    const char* from = first + (row * kPoolRowBytes + piece * 16);
#pragma unroll
    for (int i = 0; i < kRows; i += kSide / kRowPieces) {
      visit(&pieces[row + i][piece], from + i * kPoolRowBytes);
    }
  }

  uint4 pieces[kRows][kRowPieces + 1];
};

template <class State>
struct HopperShared {
  // Its size puts the same key of neighbouring tokens in different banks.
  struct alignas(32) Token {
    float vectors[3][kKeys];  // q, k and v
    float decay[kKeys], gain[kValues];
    float squares[3];  // The sum of each vector's
    float beta;
  };

  StagedState<State> staged;
  Token tokens[kTile];
  float outputs[kTile][kValues];  // Those of a head's slices meet in the block of its first.
  int targets[kTile + 2];         // The slot for the states after that many of the tile's tokens
  cuda::Barrier arrived;          // The outputs of slices, or the state of a whole head
  Entry<State::kBlockColumns> pending[kMostEntries];
};

}  // namespace dk::mixer::step
