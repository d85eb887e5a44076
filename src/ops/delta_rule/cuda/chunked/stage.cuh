// What a preparing warp hands to the scanning warps for one chunk.
//
// With G the running sum of g in the chunk, q and k normalised, and E = erase * k:
//     L[i][j] = beta[j] sum_d E[i][d] k[j][d] exp(G[i][d] - G[j][d])            for j < i
//     P[i][j] = beta[j] sum_d q[i][d] k[j][d] exp(G[i][d] - G[j][d]) * scale    for j <= i
//     R = write * v - (E exp G) S
//     o = scale (q exp G) S + P (I + L)^-1 R
//     S = exp(G_last) S + (k exp(G_last - G))^T Diag(beta) (I + L)^-1 R
// Whatever is one factor a token stays out of the tiles, in `Factors` and in `mix`. So with gates
// per head, the tiles are q and k as they came.
#pragma once

#include <type_traits>

#include "ops/delta_rule/cuda/chunked/builds.h"
#include "ops/delta_rule/cuda/chunked/job.cuh"
#include "platform/cuda/tiles.cuh"

namespace dk::delta_rule::chunked {

template <class T, Gates kGates, int kChunkTokens, int kKeyChannels, int kValueColumns,
          int kPreparingWarps>
struct Shape {
  using Element = T;
  static constexpr bool kPerChannel = kGates == Gates::kPerChannel;
  static constexpr int kTokens = kChunkTokens;
  static constexpr int kKeys = kKeyChannels;  // Fewer are padded with zeros.
  static constexpr int kValues = kValueColumns;
  static constexpr int kScanWarps = kValues / 16;
  static constexpr int kMaxStages = kPreparingWarps;  // Each preparing warp owns one stage.
  static constexpr int kThreads = (kScanWarps + kMaxStages) * cuda::kWarpSize;
  // fp16 lacks the range for q and k of any length, and for a state of any size.
  static constexpr bool kNarrowRange = std::is_same_v<T, Float16>;

  static_assert(kTokens == 16 || (kTokens == 32 && !kPerChannel));
  static_assert(kPieceAlignment % kTokens == 0);
  static_assert(kKeys % 64 == 0 && kValues % 64 == 0);
  static_assert(kPerChannel || !kNarrowRange, "fp16 tiles must be normalised in place");
};

template <class S>
struct Stage {
  static constexpr int kTokens = S::kTokens;
  using KeyTile = cuda::SharedTile<typename S::Element, kTokens, S::kKeys>;
  // Where the three square matrices of `mix` begin. The inverse is the sum of two, since a repeated
  // key makes the rounding errors of all its rows add up in the state.
  static constexpr int kInverse = 0;
  static constexpr int kInverseRest = kTokens;
  static constexpr int kOutputMix = 2 * kTokens;

  KeyTile q;                                                     // q exp G
  KeyTile keys[S::kPerChannel ? 2 : 1];                          // k exp(G_last - G), then E exp G
  cuda::SharedTile<typename S::Element, kTokens, S::kValues> v;  // write * v; later o
  union {
    cuda::SharedTile<float, kTokens, 2 * kTokens> system;  // L and P, side by side
    cuda::SharedTile<typename S::Element, kTokens, 3 * kTokens> mix;
  };

  __device__ __forceinline__ KeyTile& k() { return keys[0]; }
  __device__ __forceinline__ KeyTile& erase() { return keys[S::kPerChannel ? 1 : 0]; }
};

template <class S>
struct alignas(16) Factors {
  float erase[S::kTokens];   // For the rows of erase() S.
  float output[S::kTokens];  // For the rows of q S.
  float decay[S::kPerChannel ? S::kKeys : 1];
};

// Follows the stages in shared memory.
template <class S>
struct alignas(16) Control {
  Factors<S> factors[S::kMaxStages];
  float dt_bias[S::kPerChannel ? S::kKeys : 4];
  cuda::Barrier loaded[S::kMaxStages];
  cuda::Barrier prepared[S::kMaxStages];
  cuda::Barrier scanned[S::kMaxStages];
  Job job;
};

}  // namespace dk::delta_rule::chunked
