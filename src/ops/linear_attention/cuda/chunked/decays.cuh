// The decay between any two points of a chunk, as products of the tokens' multipliers. There is no
// logarithm and no division, so a multiplier may be 0, tiny or negative.
//
// Edge i leads to token i: from the token before, or for i = 0 from the incoming state. The last
// edge leads to the outgoing state. A token's multiplier lies on the edge before it, or with
// decay_last on the one after; all other edges are 1.
#pragma once

#include <cstdint>

#include "platform/cuda/tiles.cuh"

namespace dk::linear_attention::chunked {

// A mask has a row for each token that reads and a column for each that writes; in reverse, the
// later tokens write. Tokens form groups of 8.
template <int kTokens>
struct alignas(16) Decays {
  static constexpr int kGroups = kTokens / 8;
  static constexpr int kEach = kTokens / cuda::kWarpSize;
  static constexpr int kGroupLanes = 8 / kEach;

  // From the incoming state to a token, and from a token to the outgoing state. Both begin at -1,
  // the incoming state; remain() ends at kTokens.
  __device__ __forceinline__ float* reach() { return reaches + 4; }
  __device__ __forceinline__ float* remain() { return remains + 4; }
  __device__ __forceinline__ float total() { return remain()[-1]; }

  // By one warp, whose lanes have kEach edges in a row, and each the last one.
  template <bool kForMasks>
  __device__ __forceinline__ void set(const float (&edges)[kEach], float last, bool reverse) {
    using Run = cuda::Vector<float, kEach>;
    const int lane = cuda::fresh_lane();
    float heads[kEach] = {edges[0]};  // Up to each token, and from it
    float tails[kEach];
    tails[kEach - 1] = 1;
#pragma unroll
    for (int i = 1; i < kEach; ++i) {
      heads[i] = heads[i - 1] * edges[i];
      tails[kEach - 1 - i] = tails[kEach - i] * edges[kEach - i];
    }
    float whole = heads[kEach - 1];
    const auto widen = [&](int from, int to) {  // From runs of that many lanes to longer ones
#pragma unroll
      for (int distance = from; distance < to; distance *= 2) {
        const float other = __shfl_xor_sync(cuda::kAllLanes, whole, distance);
        const bool is_second = (lane & distance) != 0;
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          if (is_second) heads[i] *= other;
          if (!is_second) tails[i] *= other;
        }
        whole *= other;
      }
    };
    widen(1, kGroupLanes);
    if constexpr (kForMasks) {
      Run::pack(edges).store(edge + kEach * lane);
      edge[kTokens] = last;
      if (reverse) {
        Run::pack(heads).store(column + kEach * lane);
        set_between<true>(whole, lane / kGroupLanes);
      } else {
        Run::pack(tails).store(column + kEach * lane);
        set_between<false>(whole, lane / kGroupLanes);
      }
    }
    widen(kGroupLanes, cuda::kWarpSize);
#pragma unroll
    for (float& tail : tails) tail *= last;
    Run::pack(heads).store(reach() + kEach * lane);
    Run::pack(tails).store(remain() + kEach * lane);
    reach()[-1] = remain()[kTokens] = 1;
    remain()[-1] = whole * last;
  }

  // `whole` is the product of the lane's group. That group's lanes all do the same.
  template <bool kReverse>
  __device__ __forceinline__ void set_between(float whole, int group) {
    float row[kGroups];
#pragma unroll
    for (int j = 0; j < kGroups; ++j) row[j] = __shfl_sync(cuda::kAllLanes, whole, j * kGroupLanes);
    float product = 1;
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const int j = kReverse ? i : kGroups - 1 - i;
      const bool is_seen = kReverse ? j > group : j < group;
      const float crossed = row[j];
      row[j] = is_seen ? product : 0;
      if (is_seen) product *= crossed;
    }
    cuda::Vector<float, kGroups>::pack(row).store(between[group]);
  }

  float edge[kTokens + 4];
  float column[kTokens];  // A column's edges within its group, on the way to any other group
  float between[kGroups][kGroups + 4];  // The groups in between; 0 where the row sees nothing
  float reaches[4 + kTokens];
  float remains[4 + kTokens + 4];
};

// A lane's part of the mask, for the 16 rows of its warp.
template <int kTokens, bool kReverse>
class Mask {
 public:
  // `skips_last_edge` leaves out the edge that leads to the reader. Where all edges are the same
  // multiplier, that gives the derivative with respect to any one of them.
  __device__ __forceinline__ Mask(const Decays<kTokens>& decays, int warp, float scale, bool strict,
                                  bool skips_last_edge = false)
      : decays_(decays), group_(2 * warp) {
    const cuda::FragmentPlace place;
    const int own = place.row;
    const int first = place.column;
    const auto is_crossed = [&](int i) {
      return kReverse ? i > own : i < own + (skips_last_edge ? 0 : 1);
    };
    const auto is_seen = [&](int i) { return i == own ? !strict : (i > own) == kReverse; };
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // The four lanes of a row scan the edges of its group.
      const auto edges = cuda::Vector<float, 2>::load(decays.edge + 8 * (group_ + h) + first);
      const float left = is_crossed(first) ? edges[0] : 1;
      const float right = is_crossed(first + 1) ? edges[1] : 1;
      const float near = __shfl_xor_sync(cuda::kAllLanes, left * right, 1);
      const float far = __shfl_xor_sync(cuda::kAllLanes, left * right * near, 2);
      const float others = scale * (((first & 2) != 0) == kReverse ? near : 1) *
                           (((first & 4) != 0) == kReverse ? far : 1);
      row_[h] = scale * (left * right * near * far);
      diagonal_[h][0] = is_seen(first) ? others * (kReverse ? left : right) : 0;
      diagonal_[h][1] = is_seen(first + 1) ? (kReverse ? others * left * right : others) : 0;
    }
  }

  // The scores of the 16 columns from 16 * block, masked.
  __device__ __forceinline__ auto apply(const cuda::Accumulator<kTokens>& scores, int block) const {
    const cuda::ColumnFactors<16> columns(decays_.column + 16 * block);
    const cuda::Vector<float, 2> between[2] = {
        cuda::Vector<float, 2>::load(decays_.between[group_] + 2 * block),
        cuda::Vector<float, 2>::load(decays_.between[group_ + 1] + 2 * block)};
    const bool on_diagonal = 2 * block == group_;
    return cuda::round_to<BFloat16>(cuda::Accumulator<16>::generate([&](int j, int i) {
      const int h = i / 2;
      const float apart = row_[h] * between[h][j] * columns.get(j, i);
      return scores.x[2 * block + j][i] * (j == h && on_diagonal ? diagonal_[h][i % 2] : apart);
    }));
  }

  __device__ __forceinline__ auto apply(const cuda::Accumulator<kTokens>& scores) const {
    cuda::RegisterTile<BFloat16, kTokens> masked;
#pragma unroll
    for (int block = 0; block < kTokens / 16; ++block) {
      const auto part = apply(scores, block);
#pragma unroll
      for (int i = 0; i < 4; ++i) masked.x[block][i] = part.x[0][i];
    }
    return masked;
  }

 private:
  const Decays<kTokens>& decays_;
  int group_;  // Of the first 8 rows
  float row_[2];
  float diagonal_[2][2];
};

// One number for each of a lane's two rows.
struct RowFactors {
  __device__ __forceinline__ RowFactors(const float* all, int warp, float scale)
      : x{scale * all[16 * warp + cuda::FragmentPlace().row],
          scale * all[16 * warp + cuda::FragmentPlace().row + 8]} {}

  template <int kColumns>
  __device__ __forceinline__ void apply(cuda::Accumulator<kColumns>& to) const {
    to = cuda::Accumulator<kColumns>::generate([&](int j, int i) { return to.x[j][i] * x[i / 2]; });
  }

  float x[2];
};

}  // namespace dk::linear_attention::chunked
