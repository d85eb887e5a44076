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
          int kPreparingWarps, bool kHasGateTiles = false>
struct Shape {
  using Element = T;
  static constexpr bool kPerChannel = kGates != Gates::kPerHead;
  static constexpr bool kPremixed = kGates == Gates::kPremixed;
  static constexpr bool kStagesGates = kHasGateTiles;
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

template <class S, int kColumns>
using TokenTile = cuda::SharedTile<typename S::Element, S::kTokens, kColumns>;

template <class S>
struct BasicTiles {
  // What reads the state, in one product: E exp G above q exp G.
  cuda::SharedTile<typename S::Element, 2 * S::kTokens, S::kKeys> readers;
  TokenTile<S, S::kValues> v;  // write * v; later o
  union {
    cuda::SharedTile<float, S::kTokens, 2 * S::kTokens> system;  // While it is being solved
    TokenTile<S, 3 * S::kTokens> mix;
  };
};

template <class S>
struct ChannelTiles : BasicTiles<S> {
  TokenTile<S, S::kKeys> keys;
};

// With room for g and write as they came. Erase comes in the tile where E replaces it.
template <class S>
struct GateTiles : ChannelTiles<S> {
  union {
    TokenTile<S, S::kKeys> g;
    cuda::SharedTile<float, S::kTokens, S::kKeys> wide_g;
  };
  TokenTile<S, S::kValues> write;  // Last, so that a call without it can leave it out.
};

// Where there is no erase to come in its tile, a 16-bit g does.
DK_INLINE bool g_comes_as_erase(const Problem& p) { return !p.erase && p.g.dtype != DK_FLOAT32; }

// Optional tiles come by inheritance: nvcc 13.0 gets the size of such a struct wrong on the device
// if they are [[no_unique_address]] members.
template <class S>
struct Stage
    : std::conditional_t<S::kStagesGates, GateTiles<S>,
                         std::conditional_t<S::kPerChannel, ChannelTiles<S>, BasicTiles<S>>> {
  // Where the three square matrices of `mix` begin. The inverse is the sum of two, since a repeated
  // key makes the rounding errors of all its rows add up in the state.
  static constexpr int kInverse = 0;
  static constexpr int kInverseRest = S::kTokens;
  static constexpr int kOutputMix = 2 * S::kTokens;

  __device__ __forceinline__ auto& erase() { return this->readers.template half<0>(); }
  __device__ __forceinline__ auto& q() { return this->readers.template half<1>(); }
  // 16 bytes after a row's three matrices. In Mixes they hold the token's two Factors.
  __device__ __forceinline__ float* spare_of_mix(int row) {
    return reinterpret_cast<float*>(this->mix.at(row, 3 * S::kTokens));
  }
  // k exp(G_last - G)
  __device__ __forceinline__ auto& k() {
    if constexpr (S::kPerChannel) {
      return this->keys;
    } else {
      return erase();
    }
  }
};

// A call leaves out the tiles at the end of GateTiles that it has no use for.
template <class S>
int stage_bytes_of(const Problem& p) {
  constexpr int kWhole = sizeof(Stage<S>);
  if (!S::kStagesGates || p.write) return kWhole;
  constexpr int kG = sizeof(TokenTile<S, S::kKeys>);
  const int unused_g = p.g.dtype == DK_FLOAT32 ? 0 : (g_comes_as_erase(p) ? 2 * kG : kG);
  return kWhole - unused_g - int{sizeof(TokenTile<S, S::kValues>)};
}

template <class S>
struct alignas(16) Factors {
  float erase[S::kTokens];  // For the rows of erase() S.
  float
      output[S::kTokens];  // For the rows of q S. Task::kResiduals has the inverse's weights here.
  float decay[S::kPerChannel ? S::kKeys : 1];
};

// Follows the stages in shared memory.
template <class S>
struct alignas(16) Control {
  Factors<S> factors[S::kMaxStages];
  float dt_bias[S::kPerChannel ? S::kKeys : 4];
  cuda::Barrier keys_loaded[S::kMaxStages];
  cuda::Barrier values_loaded[S::kMaxStages];
  cuda::Barrier prepared[S::kMaxStages];
  cuda::Barrier scanned[S::kMaxStages];
  Job job;
};

}  // namespace dk::delta_rule::chunked
