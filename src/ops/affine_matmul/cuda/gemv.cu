// The product for decode. Weights go from memory through registers into the tensor cores.
// Each multiprocessor gets one block that fills half of it, so the next kernel can start early.
#include <cstdint>

#include "ops/affine_matmul/cuda/unpack.cuh"
#include "ops/affine_matmul/kernels.h"
#include "platform/cuda/device.h"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/tiles.cuh"

namespace dk::affine_matmul {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * cuda::kWarpSize;
constexpr int kTileRows = 8;
constexpr int kTileTokens = 8;
constexpr int kQuad = 4;  // The lanes that share a row. They take one piece each in a step.

// A piece is 16 bytes of a row, or 32 codes where those straddle words.
DK_INLINE constexpr int piece_words(int bits) { return bits % 4 == 0 ? 4 : bits; }
DK_INLINE constexpr int piece_columns(int bits) { return bits == 0 ? 8 : bits == 8 ? 16 : 32; }

// A block's rows are cut into tiles, and each tile's K into as many parts as there are warps for.
struct Split {
  int64_t blocks;
  int rows;  // Of a block; the first `longer` blocks have one more.
  int64_t longer;
  int tiles;
  int parts;
  int part_pieces;  // Whole steps, and a multiple of every group.
  int tokens;       // Of a block.
  int x_stride;     // From token to token in shared memory, in vectors.
};

struct Sums {
  float of[kWarps][kTileTokens][kTileRows];
};

// One lane's pieces of one row. It holds a round of steps, and replaces each as it is used.
template <class T, int kBits>
class Stream {
 public:
  static constexpr int kSteps = kBits % 4 == 0 ? 4 : 2;
  static constexpr int kWords = piece_words(kBits);
  static constexpr int kColumns = piece_columns(kBits);

  // Takes every fourth piece of [first, end).
  __device__ __forceinline__ Stream(const Problem& p, int64_t row, int first, int end)
      : words_(reinterpret_cast<const uint32_t*>(
                   p.weight.pointer<std::conditional_t<kBits == 0, T, uint32_t>>(row)) +
               first * kWords),
        group_shift_(p.group_shift),
        left_(end - first) {
    if constexpr (kBits != 0) {
      scales_ = p.scales.pointer<uint16_t>(row) + groups_in(first);
      biases_ = p.biases.pointer<uint16_t>(row) + groups_in(first);
    }
  }

  // A piece past the end gives weights of zero.
  __device__ __forceinline__ void load(int step) {
    const int piece = step * kQuad;
    affine_[step] = {};
    if constexpr (kBits == 0) held_[step] = {};
    if (piece >= left_) return;
    load_words<kWords>(held_[step].words, words_ + piece * kWords);
    if constexpr (kBits != 0)
      affine_[step] = {scales_[groups_in(piece)], biases_[groups_in(piece)]};
  }

  // Moves on to the next round, which is whole groups further.
  __device__ __forceinline__ void advance() {
    words_ += kSteps * kQuad * kWords;
    left_ -= kSteps * kQuad;
    if constexpr (kBits != 0) {
      scales_ += groups_in(kSteps * kQuad);
      biases_ += groups_in(kSteps * kQuad);
    }
  }

  __device__ __forceinline__ cuda::Vector<T> eight(int step, int j) const {
    return unpack_eight<T, kBits>(held_[step].words, j, affine_[step]);
  }

 private:
  __device__ __forceinline__ unsigned groups_in(unsigned pieces) const {
    return pieces * kColumns >> group_shift_;
  }

  struct Piece {
    uint32_t words[kWords];
  };

  const uint32_t* words_;
  const uint16_t* scales_ = nullptr;
  const uint16_t* biases_ = nullptr;
  int group_shift_;
  int left_;
  Piece held_[kSteps] = {};
  Affine affine_[kSteps];
};

// Copies tokens in the order that steps read them: each lane's first vector, then each one's
// second, and so on. Zeros fill the last step.
template <class T, int kBits>
__device__ __forceinline__ void stage_x(const Problem& p, int64_t first, int tokens, int stride,
                                        cuda::Vector<T>* to) {
  constexpr unsigned kVectors = piece_columns(kBits) / 8;
  constexpr unsigned kStep = kQuad * kVectors;
  const auto vectors = static_cast<unsigned>(p.depth / 8);
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < round_up(vectors, kStep); i += kThreads) {
    const unsigned place = i / kStep * kStep + i % kVectors * kQuad + i % kStep / kVectors;
#pragma unroll 2
    for (int token = 0; token < tokens; ++token) {
      cuda::Vector<T> eight = {};
      if (i < vectors) eight = cuda::Vector<T>::load(p.x.pointer<T>(first + token) + 8 * i);
      to[token * stride + place] = kBits == 4 ? interleave(eight) : eight;
    }
  }
}

template <class T, int kBits>
__global__ void __launch_bounds__(kThreads, 2)
    gemv_kernel(const __grid_constant__ Problem p, const __grid_constant__ Split split) {
  using Weights = Stream<T, kBits>;
  constexpr int kVectors = Weights::kColumns / 8;
  Sums& sums = *cuda::dynamic_shared<Sums>();
  auto* staged = reinterpret_cast<cuda::Vector<T>*>(&sums + 1);

  const int64_t block = blockIdx.y;
  const int64_t first_row = block * split.rows + lesser(block, split.longer);
  const int rows = split.rows + (block < split.longer ? 1 : 0);
  const int64_t first_token = int64_t{blockIdx.x} * split.tokens;
  const auto tokens = static_cast<int>(lesser<int64_t>(split.tokens, p.tokens - first_token));

  // A quad holds one row of W and one token of x.
  const int warp = cuda::warp_index();
  const int quad = cuda::lane_index() / kQuad;
  const int member = cuda::lane_index() % kQuad;
  const int row = warp % split.tiles * kTileRows + quad;
  const int first = warp / split.tiles * split.part_pieces;
  const int end = lesser(first + split.part_pieces, static_cast<int>(p.depth / Weights::kColumns));
  Weights weights(p, first_row + lesser(row, rows - 1), first + member, row < rows ? end : 0);

  if (!p.constant_weights) cuda::wait_for_previous_grid();
#pragma unroll
  for (int step = 0; step < Weights::kSteps; ++step) weights.load(step);
  weights.advance();
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  stage_x<T, kBits>(p, first_token, tokens, split.x_stride, staged);
  __syncthreads();

  // As the left operand, a vector of x puts its even words in the upper 8 rows and its odd words
  // in the lower 8. One product serves each half, and the other half of its result is dropped.
  float even[4] = {};
  float odd[4] = {};
  cuda::Vector<T> x[2] = {};
  const cuda::Vector<T>* own_x =
      staged + lesser(quad, tokens - 1) * split.x_stride + first * kVectors + member;
  constexpr int kRound = Weights::kSteps * kQuad;
#pragma unroll 1
  for (int left = end - first; left > 0; left -= kRound, own_x += kRound * kVectors) {
#pragma unroll
    for (int step = 0; step < Weights::kSteps; ++step) {
      if (step * kQuad >= left) break;
#pragma unroll
      for (int j = 0; j < kVectors; ++j) {
        if (quad < tokens) x[j % 2] = own_x[(step * kVectors + j) * kQuad];
        const cuda::Vector<T> w = weights.eight(step, j);
        cuda::mma<T>(even, x[j % 2].words, w.words[0], w.words[2]);
        cuda::mma<T>(odd, x[j % 2].words, w.words[1], w.words[3]);
      }
      weights.load(step);
    }
    weights.advance();
  }
  sums.of[warp][quad][2 * member] = even[0] + odd[2];
  sums.of[warp][quad][2 * member + 1] = even[1] + odd[3];
  __syncthreads();

  constexpr int kMostRows = kWarps * kTileRows;
  const int own_row = static_cast<int>(threadIdx.x % kMostRows);
  if (own_row >= rows) return;
#pragma unroll 1
  for (int token = static_cast<int>(threadIdx.x / kMostRows); token < tokens;
       token += kThreads / kMostRows) {
    float sum = 0;
#pragma unroll 4
    for (int part = 0; part < split.parts; ++part) {
      sum += sums.of[part * split.tiles + own_row / kTileRows][token][own_row % kTileRows];
    }
    p.y.store(p.y.offset(first_token + token, first_row + own_row), sum);
  }
}

// Odd in units of half a line, so that neighbouring tokens lie in different banks.
int64_t x_stride(const Problem& p) { return round_up<int64_t>(p.depth / 8, 16) + kQuad; }

int64_t tokens_that_fit(const Problem& p, const Context& context) {
  const int64_t room = cuda::device_info(context.device.index).shared_bytes - int{sizeof(Sums)};
  return lesser<int64_t>(room / (16 * x_stride(p)), kTileTokens);
}

// The order of the sums follows from this, so only `tokens` may depend on M.
Split split_of(const Problem& p, const Context& context) {
  const int64_t multiprocessors = cuda::device_info(context.device.index).multiprocessors;
  const int64_t blocks =
      lesser(round_up(ceil_div<int64_t>(p.rows, kWarps * kTileRows), multiprocessors),
             ceil_div<int64_t>(p.rows, kTileRows));
  const auto tiles = static_cast<int>(ceil_div(p.rows, blocks * kTileRows));
  const int parts = kWarps / tiles;
  const auto pieces = static_cast<int>(p.depth / piece_columns(p.bits));
  const int64_t passes = greater<int64_t>(ceil_div(p.tokens, tokens_that_fit(p, context)), 1);
  return {.blocks = blocks,
          .rows = static_cast<int>(p.rows / blocks),
          .longer = p.rows % blocks,
          .tiles = tiles,
          .parts = parts,
          .part_pieces = round_up(ceil_div(pieces, parts), p.bits == 8 ? 2 * kQuad : kQuad),
          .tokens = static_cast<int>(ceil_div(p.tokens, passes)),
          .x_stride = static_cast<int>(x_stride(p))};
}

Verdict supports(const Problem& p, const Context& context) {
  if (const Verdict shared = fits_tensor_cores(p); shared.kind != Verdict::kAccepts) return shared;
  if (tokens_that_fit(p, context) == 0) return misses("a row of x does not fit shared memory");
  if (split_of(p, context).blocks > cuda::kMaxGridYZ) return misses("N is too large for a grid");
  const int64_t most_tokens = p.bits == 0 ? 16 : 32;
  return p.tokens <= most_tokens || context.invariant ? accepts() : defers("M suits a GEMM");
}

template <class T>
void run_as(const Problem& p, const Context& context) {
  const Split split = split_of(p, context);
  const cuda::LaunchShape shape = {
      .grid = {ceil_div<int64_t>(p.tokens, split.tokens), split.blocks},
      .block = kThreads,
      .shared_bytes = int64_t{sizeof(Sums)} + int64_t{16} * split.tokens * split.x_stride,
      .overlap = true};
  const auto launch = [&](auto bits) {
    cuda::launch<gemv_kernel<T, decltype(bits)::value>>(context, shape, p, split);
  };
  p.bits == 0 ? launch(std::integral_constant<int, 0>()) : with_bits(p.bits, launch);
}

void run(const Problem& p, const Context& context) {
  if (p.tokens == 0) return;
  p.x.dtype == DK_BFLOAT16 ? run_as<BFloat16>(p, context) : run_as<Float16>(p, context);
}

}  // namespace

constinit const Kernel<Problem> kCudaGemv = {
    .name = "cuda_gemv", .backend = Backend::kCuda, .supports = supports, .run = run};

}  // namespace dk::affine_matmul
