// Inverts a chunk's triangular system, and fills the stage's `mix` with Diag(weight) (I + L)^-1 and
// P (I + L)^-1. One warp does it, and lane t gives the weight of token t.
//
// Blocks of 16 are solved by substitution in fp32. A series would be cheaper, but it diverges when
// keys are nearly parallel.
#pragma once

#include "ops/delta_rule/cuda/chunked/stage.cuh"
#include "ops/delta_rule/cuda/chunked/tokens.cuh"

namespace dk::delta_rule::chunked {

using Block = cuda::Accumulator<16>;
using Quad = cuda::Vector<float, 4>;

// Replaces the row y with y (I + L)^-1, for the 16x16 block of L at (row, column).
template <class Tile>
__device__ __forceinline__ void substitute(float (&y)[16], Tile& tile, int row, int column) {
#pragma unroll
  for (int i = 15; i > 0; --i) {
#pragma unroll
    for (int first = 12; first >= 0; first -= 4) {
      if (first >= i) continue;
      const Quad l = Quad::load(tile.at(i, column + first) + row * Tile::kPanelColumns);
#pragma unroll
      for (int j = 3; j >= 0; --j) {
        if (first + j < i) y[first + j] -= y[i] * l[j];
      }
    }
  }
}

// Stores kCount numbers of a row of `mix`. If `inverse`, what rounding lost is stored too.
template <int kCount, class S>
__device__ __forceinline__ void store_mix(Stage<S>& stage, int row, int column, bool inverse,
                                          const float* values) {
  using Run = cuda::Vector<typename S::Element, kCount>;
  const Run rounded = Run::pack(values);
  rounded.store(stage.mix.at(row, (inverse ? Stage<S>::kInverse : Stage<S>::kOutputMix) + column));
  float rest[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) rest[i] = values[i] - rounded[i];
  if (inverse) Run::pack(rest).store(stage.mix.at(row, Stage<S>::kInverseRest + column));
}

// For 16 tokens, with L and P side by side in the stage's `system`. Half of the lanes each solve a
// row of the inverse, and the others a row of P (I + L)^-1.
template <class S>
__device__ __forceinline__ void solve_block(Stage<S>& stage, float weight) {
  static_assert(S::kTokens == 16);
  const int lane = cuda::fresh_lane();
  const bool inverse = lane < 16;
  __syncwarp();
  float y[16];
#pragma unroll
  for (int j = 0; j < 16; ++j) y[j] = lane == j ? weight : 0.0F;
#pragma unroll
  for (int j = 0; j < 16; j += 4) {
    if (!inverse) Quad::load(stage.system.at(lane % 16, 16 + j)).unpack(y + j);
  }
  substitute(y, stage.system, 0, 0);
  __syncwarp();
  store_mix<8>(stage, lane % 16, 0, inverse, y);
  store_mix<8>(stage, lane % 16, 8, inverse, y + 8);
}

// For 32 tokens, with the blocks of L and P on and below the diagonal in registers. The diagonal
// blocks' inverses A and B give the rest on tensor cores: the block below is -B L[1][0] A.
template <bool kQueries, class S>
__device__ __forceinline__ void solve_blocks(Stage<S>& stage, const Block (&l)[2][2],
                                             const Block (&p)[2][2], float weight) {
  static_assert(S::kTokens == 32);
  constexpr int kSpare = 48;  // The columns of `system` from here are no part of `mix`.
  using Pair = cuda::Vector<float, 2>;
  const cuda::FragmentPlace place{.lane = cuda::fresh_lane()};
  const int lane = place.lane;
  const int first = lane / 16 * 16;
  const auto spare = [&](int block, int j, int h) {
    return stage.system.at(16 * block + 8 * h + place.row, kSpare + 8 * j + place.column);
  };

  // A lane solves one row of A or B.
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int block = i / 4, j = i / 2 % 2, h = i % 2;
    if (j <= h) Pair::pack(l[block][block].x[j] + 2 * h).store(spare(block, j, h));
  }
  __syncwarp();
  float y[16];
#pragma unroll
  for (int j = 0; j < 16; ++j) y[j] = lane % 16 == j ? 1.0F : 0.0F;
  substitute(y, stage.system, first, kSpare);
  __syncwarp();
#pragma unroll
  for (int j = 0; j < 16; j += 4) Quad::pack(y + j).store(stage.system.at(lane, kSpare + j));
  for (float& element : y) element *= weight;
  store_mix<8>(stage, lane, first, true, y);
  store_mix<8>(stage, lane, first + 8, true, y + 8);
#pragma unroll
  for (int matrix = 0; matrix < 3; ++matrix) {
    cuda::Vector<typename S::Element>{}.store(
        stage.mix.at(lane % 16, 32 * matrix + 16 + first / 2));
  }
  __syncwarp();

  const auto transposed = [&](int block) {
    return Block::generate([&](int j, int i) {
      const int row = 16 * block + 8 * j + place.column + i % 2;
      return j < i / 2 ? 0.0F : *stage.system.at(row, kSpare + i / 2 * 8 + place.row);
    });
  };
  const Block a_transposed = transposed(0);
  const Block b =
      Block::generate([&](int j, int i) { return j > i / 2 ? 0.0F : spare(1, j, i / 2)[i % 2]; });

  // With a repeated key, the entries of A and B nearly cancel, so they must not be rounded.
  Block bridge = {};  // (-L[1][0] A)^T
  Block below = {};
  Block output[2][2] = {};
  cuda::add_row_products<true>(bridge, a_transposed,
                               Block::generate([&](int j, int i) { return -l[1][0].x[j][i]; }));
  if constexpr (kQueries) {
    cuda::add_row_products(output[1][1], p[1][1], transposed(1));
    cuda::add_row_products(output[0][0], p[0][0], a_transposed);
    cuda::add_row_products(output[1][0], p[1][0], a_transposed);
  }
  cuda::add_row_products<true>(below, b, bridge);
  if constexpr (kQueries) cuda::add_row_products(output[1][0], output[1][1], bridge);

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = 8 * h + place.row;
    const float row_weight = of_token(weight, 16 + row);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int column = 8 * j + place.column;
      const float weighted[2] = {below.x[j][2 * h] * row_weight,
                                 below.x[j][2 * h + 1] * row_weight};
      store_mix<2>(stage, 16 + row, column, true, weighted);
      if (!kQueries) continue;
      store_mix<2>(stage, row, column, false, output[0][0].x[j] + 2 * h);
      store_mix<2>(stage, 16 + row, column, false, output[1][0].x[j] + 2 * h);
      store_mix<2>(stage, 16 + row, 16 + column, false, output[1][1].x[j] + 2 * h);
    }
  }
}

}  // namespace dk::delta_rule::chunked
