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
struct Stage {
  Tile<T> x;
  Tile<T> weights;
};

template <class T, int kStages>
struct Shared {
  union {
    Stage<T> stages[kStages];
    float sums[kSide][kSide + 4];  // [token][row], padded against bank conflicts
  };
  cuda::Barrier arrived[kStages];
};

// A block's part of the product.
struct Job {
  int64_t first_row, first_token;
  int rows, tokens;
  int first_column, end_column;
};

// A thread's 32 codes of a step, on their way from memory to the tile.
template <class T>
class Codes {
 public:
  __device__ __forceinline__ void load(const Problem& p, const Job& job, int column) {
    constexpr int kPrefetchColumns = 4 * kStepColumns;
    affine_ = {};
    column += within();
    if (row() >= job.rows || column >= job.end_column) return;
    const int64_t own = job.first_row + row();
    const uint32_t* from = p.weight.pointer<uint32_t>(own) + column / kWordBits * p.bits;
    if (column % (2 * kStepColumns) == 0 && column + kPrefetchColumns < job.end_column) {
      cuda::prefetch_to_l2(from + kPrefetchColumns / kWordBits * p.bits);
    }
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

// A Platform is WarpMma or WarpgroupMma, and copies x and dense weights into its kStages stages.
template <class T, class Platform>
__global__ void __launch_bounds__(kThreads, 2)
    gemm_kernel(const __grid_constant__ Problem p, const __grid_constant__ Platform platform,
                const Split split, const View<3> out) {
  constexpr int kStages = Platform::kStages;
  auto& shared = *cuda::dynamic_shared<Shared<T, kStages>>();
  Job job;
  job.first_row = blockIdx.x % static_cast<unsigned>(split.row_tiles) * int64_t{kSide};
  job.first_token = blockIdx.x / static_cast<unsigned>(split.row_tiles) * int64_t{kSide};
  job.rows = static_cast<int>(lesser<int64_t>(kSide, p.rows - job.first_row));
  job.tokens = static_cast<int>(lesser<int64_t>(kSide, p.tokens - job.first_token));
  job.first_column = static_cast<int>(blockIdx.y) * split.part_columns;
  job.end_column = lesser(job.first_column + split.part_columns, static_cast<int>(p.depth));
  const unsigned steps = ceil_div(job.end_column - job.first_column, kStepColumns);
  const int strip = 16 * cuda::warp_index();

  Codes<T> codes;
  const auto prepare = [&](unsigned step) {
    if (step >= steps) return;
    const int column = job.first_column + static_cast<int>(step) * kStepColumns;
    Stage<T>& stage = shared.stages[step % kStages];
    platform.start_copies(p, job, column, stage, shared.arrived[step % kStages]);
    if (p.bits == 0) return;
    codes.unpack(p, stage.weights);
    codes.load(p, job, column + kStepColumns);
  };
  if (p.bits != 0) codes.load(p, job, job.first_column);
  Platform::initialize(shared.arrived);
#pragma unroll 1
  for (unsigned step = 0; step < kStages - 1; ++step) prepare(step);

  cuda::Accumulator<kSide> sums = {};
#pragma unroll 1
  for (unsigned step = 0; step < steps; ++step) {
    Stage<T>& stage = shared.stages[step % kStages];
    Platform::wait_for_copies(shared.arrived[step % kStages], step / kStages % 2);
    __syncthreads();
    if constexpr (Platform::kPreparesFirst) prepare(step + kStages - 1);
    cuda::RegisterTile<T, kStepColumns> weights;
#pragma unroll
    for (int j = 0; j < kStepColumns / 16; ++j) {
      cuda::load_matrices<false>(weights.x[j], cuda::block_row_down(stage.weights, strip, 16 * j));
    }
    Platform::begin(sums, weights);
    Platform::template times_transposed<true>(sums, weights, stage.x);
    Platform::commit();
    if constexpr (!Platform::kPreparesFirst) prepare(step + kStages - 1);
    Platform::template wait<0>(sums, weights);
  }

  __syncthreads();
  sums.for_each([&](float sum, int row, int token) { shared.sums[token][strip + row] = sum; });
  __syncthreads();
  const auto row = static_cast<int>(threadIdx.x % kSide);
  if (row >= job.rows) return;
  const int64_t corner = out.offset(blockIdx.y, job.first_token, job.first_row + row);
#pragma unroll 4
  for (auto token = static_cast<int>(threadIdx.x / kSide); token < job.tokens;
       token += kThreads / kSide) {
    out.store(corner + token * out.stride[1], shared.sums[token][row]);
  }
}

template <class T, class Platform>
void run(const Problem& p, const Context& context) {
  if (p.tokens == 0) return;
  const Split split = split_of(p, context);
  const View<3> out =  // [part, token, row]
      split.parts == 1 ? View<3>{p.y.data, p.y.dtype, {0, p.y.stride[0], p.y.stride[1]}}
                       : View<3>{context.workspace, DK_FLOAT32, {p.tokens * p.rows, p.rows, 1}};
  cuda::launch<gemm_kernel<T, Platform>>(
      context, {{split.tiles, split.parts}, kThreads, sizeof(Shared<T, Platform::kStages>)}, p,
      Platform::make(p), split, out);
  if (split.parts > 1) add_parts(p, context, split.parts);
}

}  // namespace dk::affine_matmul::gemm
