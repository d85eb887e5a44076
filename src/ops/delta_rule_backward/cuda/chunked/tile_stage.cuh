// Fills a TileStage, and multiplies it out.
#pragma once

#include "ops/delta_rule_backward/cuda/chunked/tile.cuh"

namespace dk::delta_rule::backward {

// Copies the slice of a step that begins at a value column. kThreads threads share the work.
template <int kThreads>
class SliceCopier {
 public:
  __device__ __forceinline__ SliceCopier(const delta_rule::Problem& p, const Step& step, int column,
                                         unsigned thread)
      : p_(p), step_(step), column_(column), thread_(thread) {}

  // With the step's last slice, also asks L2 for what the step reads without a stage.
  __device__ __forceinline__ void start(TileStage& stage) const {
    copy_states(stage.states[0], kStates);
    copy_states(stage.states[1], kGradStates);
    copy_rows(stage.gradients.half<0>(), kGradO);
    copy_rows(stage.gradients.half<1>(), kGradResiduals);
    copy_rows(stage.residuals, kResiduals);
    if (columns() > kSliceColumns) return;
#pragma unroll 1
    for (unsigned i = thread_; i < 4 * static_cast<unsigned>(step_.rows); i += kThreads) {
      prefetch(static_cast<int>(i / 4), i % 4);
    }
  }

 private:
  // Otherwise the copiers are a warpgroup of their own, with few registers, which also reads the
  // tokens' gates and norms ahead.
  static constexpr bool kCopiersCompute = kThreads == kTileThreads;

  [[nodiscard]] __device__ __forceinline__ int columns() const {
    return static_cast<int>(p_.value_dim) - column_;
  }

  template <class Tile>
  __device__ __forceinline__ void copy_rows(Tile& tile, Tensor tensor) const {
    constexpr int kRowsAtOnce = kThreads / 8;
    constexpr int kRun = greater(16, kRowsAtOnce);  // Rows are permuted within 16.
    const auto column = static_cast<int>(thread_ % 8 * 8);
    const int own_token = token_in_row(static_cast<int>(thread_ / 8));
    const int rows = column < columns() ? step_.rows - own_token : 0;
    Rows from = step_.tensors[tensor];
    from.first = cuda::advance(row_of(from, own_token), column_ + column, 2);
#pragma unroll(kCopiersCompute ? 2 : 1)
    for (int first = 0; first < kTileTokens; first += kRun) {
#pragma unroll
      for (int row = 0; row < kRun; row += kRowsAtOnce) {
        const int token = first + token_in_row(row);
        cuda::copy_async(tile.at(first, 0, row + thread_ / 8, column), row_of(from, token),
                         token < rows);
      }
    }
  }

  __device__ __forceinline__ void copy_states(uint4 (&to)[kSliceColumns / 16][kTileThreads],
                                              Tensor tensor) const {
    const Rows from = step_.tensors[tensor];
    const int byte = step_.first_key * (Trail::kBlockBytes / 16) + 16 * static_cast<int>(thread_);
#pragma unroll(kCopiersCompute ? 4 : 1)
    for (int i = 0; i < kSliceColumns / 16; ++i) {
      const char* first = cuda::advance(row_of(from, column_ / 16 + i), byte, 1);
      const int bytes = 16 * i < columns() ? from.token_bytes - byte : 0;
#pragma unroll
      for (int n = 0; n < kTileThreads; n += kThreads) {
        cuda::copy_async(&to[i][n + thread_], first + 16 * n, 16 * n < bytes);
      }
    }
  }

  __device__ __forceinline__ void prefetch(int token, unsigned quarter) const {
    const unsigned channel = step_.first_key + 32 * quarter;
    if (const Rows own = step_.tensors[quarter == 0 ? kHeadG : (quarter == 1 ? kHeadGate : kNorms)];
        own && kCopiersCompute) {
      cuda::prefetch_to_l2(row_of(own, token));
    }
    if (channel >= p_.key_dim) return;
    const auto ask = [&](Tensor tensor, unsigned byte) {
      cuda::prefetch_to_l2(row_of(step_.tensors[tensor], token) + byte);
    };
    const auto ask_gate = [&](Tensor tensor, dk_dtype dtype) {
      ask(tensor, dtype == DK_FLOAT32 ? 4 * channel : 2 * channel);
      if (dtype == DK_FLOAT32 && channel + 16 < p_.key_dim) ask(tensor, 4 * channel + 64);
    };
    if (step_.starts_item) {
      ask(kQ, 2 * channel);
      ask(kK, 2 * channel);
    }
    if (p_.g_per_channel) ask_gate(kChannelG, p_.g.dtype);
    if (p_.erase_per_channel) ask_gate(kChannelErase, p_.erase.dtype);
  }

  const delta_rule::Problem& p_;
  const Step& step_;
  int column_;
  unsigned thread_;
};

template <class Mma>
__device__ __forceinline__ void add_slice(Products& products, TileStage& stage, int warp) {
  const int lane = cuda::fresh_lane();
  cuda::RegisterTile<BFloat16, kSliceColumns> states[2];
  cuda::RegisterTile<BFloat16, kSliceColumns> gradients;
#pragma unroll
  for (int i = 0; i < kSliceColumns / 16; ++i) {
    Operand blocks[2];
#pragma unroll
    for (int scan = 0; scan < 2; ++scan) {
      const uint4 words = stage.states[scan][i][warp * cuda::kWarpSize + lane];
      blocks[scan] = to_operand(words.x, words.z, words.y, words.w);
    }
    const Operand left = cuda::load_left(stage.gradients, 16 * warp, 16 * i, lane);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      states[0].x[i][n] = blocks[0].x[0][n];
      states[1].x[i][n] = blocks[1].x[0][n];
      gradients.x[i][n] = left.x[0][n];
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      cuda::mma<BFloat16>(products.overlaps[h], blocks[0].x[0], blocks[1].x[0][h],
                          blocks[1].x[0][2 + h]);
    }
  }
  Mma::begin(states[0], states[1], gradients, products.reads, products.writes, products.pairs);
  Mma::template times_transposed<true>(products.reads, states[0], stage.gradients);
  Mma::template times_transposed<true>(products.writes, states[1], stage.residuals);
  Mma::template times_transposed<true>(products.pairs, gradients, stage.residuals);
  Mma::commit();
  Mma::template wait<0>(products.reads, products.writes, products.pairs);
}

}  // namespace dk::delta_rule::backward
