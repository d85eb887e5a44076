// The product for prefill. A block unpacks a tile of W into shared memory while the tensor cores
// multiply the tile before it. One kernel serves every format, by mma.sync or by wgmma.
#pragma once

#include <cstdint>

#include "ops/affine_matmul/cuda/unpack.cuh"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/tiles.cuh"

namespace dk::affine_matmul::gemm {

inline constexpr int kThreads = 256;
inline constexpr int kSide = 128;  // A block's tokens, and its rows: 16 to a warp.
inline constexpr int kStepColumns = 64;

// With few tiles, K is cut into parts, whose sums go to the workspace.
struct Split {
  int64_t row_tiles;
  int64_t tiles;
  int parts;
  int part_columns;  // Whole steps.
};

Split split_of(const Problem& p, const Context& context);
Verdict supports(const Problem& p, const Context& context);
size_t workspace_bytes(const Problem& p, const Context& context);

// Adds up the workspace into y.
void add_parts(const Problem& p, const Context& context, int parts);

template <class T>
using Tile = cuda::SharedTile<T, kSide, kStepColumns>;

template <class T>
union Shared {
  struct {
    Tile<T> x;
    Tile<T> weights;
  } stages[2];
  float sums[kSide][kSide + 4];  // [token][row], padded against bank conflicts
};

// Starts copying a step of a dense matrix, with zeros past its rows and past column `end`.
template <class T>
__device__ __forceinline__ void copy_tile(Tile<T>& tile, const View<2>& from, int64_t first_row,
                                          int rows, int column, int end) {
  constexpr int kRowsAtOnce = kThreads / 8;
  const auto row = static_cast<int>(threadIdx.x / 8);
  const auto within = static_cast<int>(threadIdx.x % 8 * 8);
  const bool inside = column + within < end;
  const T* corner = from.pointer<T>(first_row) + (inside ? column + within : 0);
#pragma unroll
  for (int i = row; i < row + kSide; i += kRowsAtOnce) {
    cuda::copy_async(tile.at(i, within), corner + lesser(i, rows - 1) * from.stride[0],
                     inside && i < rows);
  }
}

// A thread's 32 codes of a step, on their way from memory to the tile.
template <class T>
class Codes {
 public:
  __device__ __forceinline__ void load(const Problem& p, int64_t first_row, int rows, int column,
                                       int end) {
    affine_ = {};
    column += within();
    if (row() >= rows || column >= end) return;
    const int64_t own = first_row + row();
    const uint32_t* from = p.weight.pointer<uint32_t>(own) + column / kWordBits * p.bits;
    with_bits(p.bits, [&](auto bits) { load_words<decltype(bits)::value>(words_, from); });
    const int group = column >> p.group_shift;
    affine_ = {p.scales.pointer<uint16_t>(own)[group], p.biases.pointer<uint16_t>(own)[group]};
  }

  __device__ __forceinline__ void unpack(const Problem& p, Tile<T>& tile) const {
    with_bits(p.bits, [&](auto bits) {
      constexpr int kBits = decltype(bits)::value;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const cuda::Vector<T> eight = unpack_eight<T, kBits>(words_, j, affine_);
        (kBits == 4 ? deinterleave(eight) : eight).store(tile.at(row(), within() + 8 * j));
      }
    });
  }

 private:
  static __device__ __forceinline__ int row() { return static_cast<int>(threadIdx.x / 2); }
  static __device__ __forceinline__ int within() { return static_cast<int>(threadIdx.x % 2 * 32); }

  uint32_t words_[8] = {};
  Affine affine_;
};

// Mma is WarpMma or WarpgroupMma, with a function `publish` that makes copies visible to it.
template <class T, class Mma>
__global__ void __launch_bounds__(kThreads, 2)
    gemm_kernel(const __grid_constant__ Problem p, const Split split, const View<3> out) {
  Shared<T>& shared = *cuda::dynamic_shared<Shared<T>>();
  const int64_t first_row = blockIdx.x % static_cast<unsigned>(split.row_tiles) * int64_t{kSide};
  const int64_t first_token = blockIdx.x / static_cast<unsigned>(split.row_tiles) * int64_t{kSide};
  const auto rows = static_cast<int>(lesser<int64_t>(kSide, p.rows - first_row));
  const auto tokens = static_cast<int>(lesser<int64_t>(kSide, p.tokens - first_token));
  const int first = static_cast<int>(blockIdx.y) * split.part_columns;
  const int end = lesser(first + split.part_columns, static_cast<int>(p.depth));
  const int strip = 16 * cuda::warp_index();

  Codes<T> codes;
  const auto prepare = [&](auto& stage, int column) {
    copy_tile(stage.x, p.x, first_token, tokens, column, end);
    if (p.bits == 0) return copy_tile(stage.weights, p.weight, first_row, rows, column, end);
    codes.unpack(p, stage.weights);
    codes.load(p, first_row, rows, column + kStepColumns, end);
  };
  if (p.bits != 0) codes.load(p, first_row, rows, first, end);
  prepare(shared.stages[0], first);

  cuda::Accumulator<kSide> sums = {};
#pragma unroll 1
  for (int column = first, side = 0; column < end; column += kStepColumns, side ^= 1) {
    cuda::wait_for_copies();
    Mma::publish();
    __syncthreads();
    if (Mma::kPreparesFirst && column + kStepColumns < end) {
      prepare(shared.stages[side ^ 1], column + kStepColumns);
    }
    cuda::RegisterTile<T, kStepColumns> weights;
#pragma unroll
    for (int j = 0; j < kStepColumns / 16; ++j) {
      cuda::load_matrices<false>(weights.x[j],
                                 cuda::block_row_down(shared.stages[side].weights, strip, 16 * j));
    }
    Mma::begin(sums, weights);
    Mma::template times_transposed<true>(sums, weights, shared.stages[side].x);
    Mma::commit();
    if (!Mma::kPreparesFirst && column + kStepColumns < end) {
      prepare(shared.stages[side ^ 1], column + kStepColumns);
    }
    Mma::template wait<0>(sums, weights);
  }

  __syncthreads();
  sums.for_each([&](float sum, int row, int token) { shared.sums[token][strip + row] = sum; });
  __syncthreads();
  const auto row = static_cast<int>(threadIdx.x % kSide);
  if (row >= rows) return;
  const int64_t corner = out.offset(blockIdx.y, first_token, first_row + row);
#pragma unroll 4
  for (auto token = static_cast<int>(threadIdx.x / kSide); token < tokens;
       token += kThreads / kSide) {
    out.store(corner + token * out.stride[1], shared.sums[token][row]);
  }
}

template <class T, class Mma>
void run(const Problem& p, const Context& context) {
  if (p.tokens == 0) return;
  const Split split = split_of(p, context);
  const View<3> out =  // [part, token, row]
      split.parts == 1 ? View<3>{p.y.data, p.y.dtype, {0, p.y.stride[0], p.y.stride[1]}}
                       : View<3>{context.workspace, DK_FLOAT32, {p.tokens * p.rows, p.rows, 1}};
  cuda::launch<gemm_kernel<T, Mma>>(
      context, {{split.tiles, split.parts}, kThreads, sizeof(Shared<T>)}, p, split, out);
  if (split.parts > 1) add_parts(p, context, split.parts);
}

}  // namespace dk::affine_matmul::gemm
