// Where a warp of cuda_hopper_step stands: its part in the block, and the tile that it is at.
#pragma once

#include "ops/mixer/cuda/sm90_step_inputs.cuh"
#include "ops/mixer/cuda/sm90_step_memory.cuh"
#include "platform/cuda/ptx_cluster.cuh"

namespace dk::mixer::step {

enum class Side { kFront, kBack, kEither };
enum FrontWarp { kQ, kK, kV, kGates };

template <class State, Side kSideOfWarp>
struct HopperWarp {
  static constexpr int kSlices = kValues / State::kBlockColumns;
  static constexpr bool kSliced = kSlices > 1;
  static constexpr bool kHolds = kSideOfWarp != Side::kFront;
  using Cluster = cuda::Cluster<kSliced>;
  using Memory = HopperShared<State>;
  using Staged = StagedState<State>;

  static __device__ __forceinline__ Memory& shared() { return Cluster::template shared<Memory>(); }
  static __device__ __forceinline__ int slice() { return Cluster::rank() % kSlices; }
  static __device__ __forceinline__ int first_column() { return slice() * State::kBlockColumns; }

  [[nodiscard]] __device__ __forceinline__ bool in_front() const {
    return kSideOfWarp == Side::kEither ? index <= kGates : kSideOfWarp == Side::kFront;
  }

  // Whether this is the one that writes what the group shares.
  [[nodiscard]] __device__ __forceinline__ bool leads() const {
    return member == a.members - 1 && slice() == 0;
  }

  // In the norm, a front warp takes a token.
  [[nodiscard]] __device__ __forceinline__ bool normalises(const Stint& s) const {
    return in_front() && slice() == 0 && index < s.count;
  }

  [[nodiscard]] __device__ __forceinline__ Stint stint(int of_member) const {
    // Of a sequence that is handed over, only the end matters.
    const int time = (turn.handed_over ? turn.length : 0) + tile * kTile;
    return {a, turn, of_member, time, turn.padding ? 0 : lesser(turn.length - time, int{kTile})};
  }

  // The block's slice of a state in the pool, or nullptr if the state starts from zero.
  [[nodiscard]] __device__ __forceinline__ const char* source(int of_member) const {
    const char* head = a.source(turn, of_member);
    return head != nullptr ? head + first_column() * Staged::kColumnBytes : nullptr;
  }

  [[nodiscard]] __device__ __forceinline__ Gains gains(const Stint& s, bool wanted = true) const {
    return {s, index, wanted && normalises(s)};
  }
  [[nodiscard]] __device__ __forceinline__ float* gain_row() const {
    return shared().tokens[index % kTile].gain;
  }

  const Args& a;
  const int index = cuda::warp_index();
  Course turn = {};
  int member = Cluster::rank() / kSlices;
  int tile = 0;
};

}  // namespace dk::mixer::step
