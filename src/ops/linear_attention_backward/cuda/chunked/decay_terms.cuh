// The decay's gradient within a chunk. An edge's is the sum over all paths that cross it:
//
//     from the incoming state to token u       reach_u q_u . (S do_u)
//     from token s to token u                  mask_us (q_u . k_s) (do_u . v_s)
//     from token s to the outgoing state       remain_s k_s . (dS' v_s)
//     through the whole chunk                  total <S, dS'>
//
// That is the gradient of the edge's logarithm. For a plain multiplier, each path leaves out one of
// its edges instead. Every term holds the edge's own decay, so a strong one loses no digits.
#pragma once

#include "ops/linear_attention/cuda/chunked/pipeline.cuh"

namespace dk::linear_attention::chunked {

template <int kTokens>
struct DecayTerms {
  static constexpr int kWarps = kTokens / 16;
  static constexpr int kEach = kTokens / cuda::kWarpSize;

  float starting[kWarps][kTokens];  // Paths between tokens, by the warp of their end
  float ending[kTokens];            // The same paths, and those from the incoming state
  float leaving[kTokens];           // Paths to the outgoing state
  float through[kWarps];

  // Stores the sums of the 16 rows from `first`, given each lane's shares of its two.
  static __device__ __forceinline__ void set_rows(float* to, int first, float upper, float lower) {
    to[first + cuda::FragmentPlace().row] = cuda::warp_sum<4>(upper);
    to[first + cuda::FragmentPlace().row + 8] = cuda::warp_sum<4>(lower);
  }

  // Takes a warp's paths from the 64 tokens that begin at `first`. Adds to its rows' sums.
  __device__ __forceinline__ void add_pairs(const cuda::Accumulator<kPanelColumns>& paths, int warp,
                                            int first, float (&row_sums)[2]) {
    float columns[2][8];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        columns[i][j] = paths.x[j][i] + paths.x[j][2 + i];
        row_sums[i] += paths.x[j][2 * i] + paths.x[j][2 * i + 1];
      }
    }
    float sums[2];
    cuda::scattered_sums<8, 4>(columns, sums);
    cuda::Vector<float, 2>::pack(sums).store(starting[warp] + first + 2 * cuda::lane_index());
  }

  // By one warp, once all terms are there. Writes the gradients of `rows` tokens.
  __device__ __forceinline__ void finish(const Problem& p, Decays<kTokens>& decays, int rows,
                                         float* out) const {
    using Run = cuda::Vector<float, kEach>;
    const int lane = cuda::lane_index();
    const int first = kEach * lane;
    float whole = 0;
    float ends[kEach];
    Run::load(ending + first).unpack(ends);
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      whole += through[warp];
      const Run starts = Run::load(starting[warp] + first);
#pragma unroll
      for (int i = 0; i < kEach; ++i) ends[i] -= starts[i];
    }
    whole *= !p.decay ? decays.total() : decays.remain()[p.decay_last ? 1 : 0];
    const Run leaves = Run::load(leaving + first);

    // Index i is this lane's edge first + i. A running sum must not be undone by a subtraction: the
    // paths that cross no token's multiplier may be far larger than all others.
    float later[kEach + 1];
    float earlier[kEach + 1];
    later[kEach] = earlier[0] = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      later[kEach - 1 - i] = later[kEach - i] + ends[kEach - 1 - i];
      earlier[i + 1] = earlier[i] + leaves[i];
    }
    float above = __shfl_down_sync(cuda::kAllLanes, later[0], 1);
    float below = __shfl_up_sync(cuda::kAllLanes, earlier[kEach], 1);
    above = lane == cuda::kWarpSize - 1 ? 0 : above;
    below = lane == 0 ? 0 : below;
#pragma unroll
    for (int distance = 1; distance < cuda::kWarpSize; distance *= 2) {
      const float from_above = __shfl_down_sync(cuda::kAllLanes, above, distance);
      const float from_below = __shfl_up_sync(cuda::kAllLanes, below, distance);
      above += lane + distance < cuda::kWarpSize ? from_above : 0;
      below += lane >= distance ? from_below : 0;
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float near = p.decay_last ? later[i + 1] + earlier[i + 1] : later[i] + earlier[i];
      const bool clears = !p.decay && decays.edge[first + i + (p.decay_last ? 1 : 0)] == 0;
      if (first + i < rows) out[first + i] = clears ? 0 : near + above + below + whole;
    }
  }
};

}  // namespace dk::linear_attention::chunked
