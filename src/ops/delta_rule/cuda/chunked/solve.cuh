// The parts of a chunk's preparation that all gates share. One warp runs them.
#pragma once

#include "ops/delta_rule/cuda/chunked/stage.cuh"

namespace dk::delta_rule::chunked {

__device__ __forceinline__ float of_token(float per_lane, int token) {
  return __shfl_sync(cuda::kAllLanes, per_lane, token);
}

// Gives lanes i and i + 16 the block's element (i, i).
__device__ __forceinline__ float diagonal(const cuda::Accumulator<16>& block) {
  const int lane = cuda::fresh_lane();
  const bool odd_row = lane / 4 % 2 != 0;
  const int holder = lane % 8 * 4 + lane % 8 / 2;
  const float top = __shfl_sync(cuda::kAllLanes, odd_row ? block.x[0][1] : block.x[0][0], holder);
  const float low = __shfl_sync(cuda::kAllLanes, odd_row ? block.x[1][3] : block.x[1][2], holder);
  return lane % 16 < 8 ? top : low;
}

// Gives lane t the dot product of row t of the two tiles.
template <class T, int kRows, int kColumns>
__device__ __forceinline__ float row_dots(cuda::SharedTile<T, kRows, kColumns>& a,
                                          cuda::SharedTile<T, kRows, kColumns>& b) {
  cuda::Accumulator<16> blocks[kRows / 16] = {};
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      const auto left = cuda::load_block(a, 16 * i, column);
      cuda::add_row_products(blocks[i], left,
                             &a == &b ? left : cuda::load_block(b, 16 * i, column));
    }
  }
  const float first = diagonal(blocks[0]);
  if constexpr (kRows == 16) return first;
  const float second = diagonal(blocks[kRows / 16 - 1]);
  return cuda::fresh_lane() < 16 ? first : second;
}

// The factor that normalises the lane's token. It is 0 past the end, where eps may not keep it
// finite.
__device__ __forceinline__ float inverse_norm(const Problem& p, float squares, Chunk chunk) {
  return cuda::fresh_lane() < chunk.rows ? rsqrtf(squares + static_cast<float>(p.norm_eps)) : 0.0F;
}

// Replaces the stage's `system` with its `mix`: Diag(weight) (I + L)^-1 and P (I + L)^-1. Lane t
// gives the weight of token t.
//
// Each row y of either is one lane's, and solves y (I + L) = b by substitution in fp32. A series
// or a rounded block inverse would be cheaper, but neither survives nearly parallel keys.
template <class S>
__device__ __forceinline__ void solve(Stage<S>& stage, float weight) {
  using T = typename S::Element;
  using Quad = cuda::Vector<float, 4>;
  constexpr int kTokens = S::kTokens;
  constexpr int kBlocks = kTokens / 16;
  const int lane = cuda::fresh_lane();
  const int row = lane % 16;
  const bool inverts = lane < 16;
  __syncwarp();

  // The right-hand sides. y[b] is row 16 b + row, which is zero past column 16 b + 15.
  float y[kBlocks][kTokens] = {};
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    if (!inverts) {
#pragma unroll
      for (int j = 0; j < 16 * b + 16; j += 4) {
        Quad::load(stage.system.at(16 * b + row, kTokens + j)).unpack(y[b] + j);
      }
    }
    const float own_weight = of_token(weight, 16 * b + row);
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      if (lane == j) y[b][16 * b + j] = own_weight;
    }
  }

  // Substitute from the last column to the first. All lanes read the same row of L.
#pragma unroll
  for (int i = kTokens - 1; i > 0; --i) {
#pragma unroll
    for (int first = kTokens - 4; first >= 0; first -= 4) {
      if (first >= i) continue;
      const Quad l = Quad::load(stage.system.at(i, first));
#pragma unroll
      for (int j = 3; j >= 0; --j) {
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          if (first + j < i && b >= i / 16) y[b][first + j] -= y[b][i] * l[j];
        }
      }
    }
  }
  __syncwarp();

  // Round, and keep what the inverse lost.
  const int column = inverts ? Stage<S>::kInverse : Stage<S>::kOutputMix;
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
#pragma unroll
    for (int j = 0; j < kTokens; j += 8) {
      cuda::Vector<T> rounded = {};
      cuda::Vector<T> rest = {};
      if (j < 16 * b + 16) {
        rounded = cuda::Vector<T>::pack(y[b] + j);
#pragma unroll
        for (int i = 0; i < 8; ++i) y[b][j + i] -= rounded[i];
        rest = cuda::Vector<T>::pack(y[b] + j);
      }
      rounded.store(stage.mix.at(16 * b + row, column + j));
      if (inverts) rest.store(stage.mix.at(16 * b + row, Stage<S>::kInverseRest + j));
    }
  }
}

}  // namespace dk::delta_rule::chunked
