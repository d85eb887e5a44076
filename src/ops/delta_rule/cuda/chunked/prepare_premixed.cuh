// Prepares a chunk with gates per channel whose `mix` an earlier launch has worked out. What is
// left is to decay the tiles, so a lane takes four channels through half of the tokens at a time.
#pragma once

#include "ops/delta_rule/cuda/chunked/channel_gates.cuh"

namespace dk::delta_rule::chunked {

template <class S, Task kTask>
class PremixedPreparer {
 public:
  __device__ __forceinline__ PremixedPreparer(const Problem& p, const Job& job, Chunk chunk,
                                              Stage<S>& stage, const DecayActivation& activate,
                                              const float* dt_bias)
      : p_(p),
        job_(job),
        chunk_(chunk),
        activate_(activate),
        dt_bias_(dt_bias),
        gates_(p, job, chunk, stage, place(0, 0)) {}

  __device__ __forceinline__ void prepare_keys(Stage<S>& stage, Factors<S>& factors) const {
    if (lane_ < S::kTokens) {
      const float* spare = stage.spare_of_mix(lane_);
      factors.erase[lane_] = spare[0];
      factors.output[lane_] = spare[1];
    }
#pragma unroll 1
    for (int first = 0; first < S::kKeys; first += 64) decay_channels(stage, factors, first);
  }

  __device__ __forceinline__ void prepare_values(Stage<S>& stage) {
    if (job_.write) apply_write(p_, gates_, lane_, stage);
  }

 private:
  static constexpr int kPatches = S::kTokens / 4;
  using Decays = Patch[kPatches];

  // The lane's patches among the 64 channels from `first`.
  __device__ __forceinline__ PatchPlace place(int first, int patch) const {
    return {lane_ / 16 * 8 + 2 * patch, lane_ % 4 * 4, first + lane_ % 16 / 4 * 16};
  }

  __device__ __forceinline__ void decay_channels(Stage<S>& stage, Factors<S>& factors,
                                                 int first) const {
    const PatchPlace at = place(first, 0);
    Decays decays;
    if (p_.erase) {
      gates_.template take_g<true>(at, decays);
    } else {
      gates_.template take_g<false>(at, decays);
    }
    to_decays(p_, activate_, dt_bias_, at, chunk_, decays);

    // The other half's decay lies before the lane's tokens, or after them.
    const bool later = lane_ >= 16;
    float whole[4];
    float before[4];
    float after[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float own = 1.0F;
#pragma unroll
      for (const Patch& patch : decays) own *= patch[0][c] * patch[1][c];
      const float other = __shfl_xor_sync(cuda::kAllLanes, own, 16);
      whole[c] = own * other;
      before[c] = later ? other : 1.0F;
      after[c] = later ? 1.0F : other;
    }
    if (!later) cuda::Vector<float, 4>::pack(whole).store(factors.decay + at.step + at.channel);
    if (p_.erase) {
      decay_readers<true>(stage, first, decays, before);
    } else {
      decay_readers<false>(stage, first, decays, before);
    }
    decay_keys(stage, first, decays, after);
  }

  // From the chunk's start to each token.
  template <bool kHasErase>
  __device__ __forceinline__ void decay_readers(Stage<S>& stage, int first, const Decays& decays,
                                                float (&product)[4]) const {
#pragma unroll
    for (int i = 0; i < kPatches; ++i) {
      const PatchPlace at = place(first, i);
      Patch q = {};
      Patch e;
      if constexpr (reads_queries(kTask)) load_patch(stage.q(), at, q);
      load_patch(stage.k(), at, e);
      if constexpr (kHasErase) apply_erase(p_, gates_, at, e);
      for_patch([&](int r, int c) {
        product[c] *= decays[i][r][c];
        q[r][c] *= product[c];
        e[r][c] *= product[c];
      });
      if constexpr (reads_queries(kTask)) store_patch(stage.q(), at, q);
      store_patch(stage.erase(), at, e);
    }
  }

  // From each token to the chunk's end.
  __device__ __forceinline__ void decay_keys(Stage<S>& stage, int first, const Decays& decays,
                                             float (&product)[4]) const {
#pragma unroll
    for (int i = kPatches - 1; i >= 0; --i) {
      Patch k;
      load_patch(stage.k(), place(first, i), k);
      for_patch([&](int r, int c) {
        k[1 - r][c] *= product[c];
        product[c] *= decays[i][1 - r][c];
      });
      store_patch(stage.k(), place(first, i), k);
    }
  }

  int lane_ = cuda::fresh_lane();
  const Problem& p_;
  const Job& job_;
  Chunk chunk_;
  const DecayActivation& activate_;
  const float* dt_bias_;
  StagedGates<S> gates_;
};

}  // namespace dk::delta_rule::chunked
