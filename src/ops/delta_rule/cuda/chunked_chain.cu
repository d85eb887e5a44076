// Chains the summaries of split sequences: N becomes M S + N, with S the state before its piece.
// Value columns are independent, so a block takes 16 of them through all pieces. Errors would add
// up over the pieces, so each factor is the sum of two bf16 numbers.
#include "ops/delta_rule/cuda/chunked/schedule.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/tiles.cuh"

namespace dk::delta_rule::chunked {
namespace {

using Quad = cuda::Vector<float, 4>;

constexpr int kThreads = 256;
constexpr int kBlockKeys = 128;  // M is taken in blocks of this size, 16 of their keys a warp.

struct Split {
  cuda::Vector<BFloat16, 4> high;
  cuda::Vector<BFloat16, 4> low;
};

__device__ __forceinline__ Split split(const Quad& quad) {
  float x[4];
  quad.unpack(x);
  const auto high = cuda::Vector<BFloat16, 4>::pack(x);
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] -= high[i];
  return {high, cuda::Vector<BFloat16, 4>::pack(x)};
}

// The state is transposed. Neither the terms of a sum nor a warp's keys need any order, so a lane
// takes consecutive ones: four terms of every 16, two keys of M and four keys of the result.
template <int kBlocks>
class Chain {
 public:
  struct Shared {
    // The left operand of each 16 terms, high and low, as its lane holds it.
    cuda::Vector<uint32_t> state[2][kBlocks * kBlockKeys / 16][2][cuda::kWarpSize];
  };

  __device__ __forceinline__ Chain(const Problem& p, const Schedule& schedule)
      : p_(p), schedule_(schedule) {}

  __device__ __forceinline__ void run(int64_t anchor, int pieces) {
    fetch_transition(summary(anchor + 1), 0, 0);
    __syncthreads();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      share(0, block, load_own(summary(anchor), block, 0), load_own(summary(anchor), block, 1));
    }
    for (int piece = 1; piece < pieces - 1; ++piece) {
      __syncthreads();
#pragma unroll 1
      for (int block = 0; block < kBlocks; ++block) {
        advance(summary(anchor + piece), piece + 2 < pieces ? summary(anchor + piece + 1) : nullptr,
                block, piece % 2);
      }
    }
  }

 private:
  static constexpr int kSteps = kBlockKeys / 16;

  [[nodiscard]] __device__ __forceinline__ float* summary(int64_t anchor) const {
    return schedule_.summary(p_, blockIdx.z, anchor, blockIdx.y);
  }

  [[nodiscard]] __device__ __forceinline__ int own_key(int block) const {
    return block * kBlockKeys + warp_key_ + 2 * place_.column;
  }

  // A lane's results are its own part of the next piece's operand.
  __device__ __forceinline__ void share(int side, int block, const Quad& upper, const Quad& lower) {
    const Split top = split(upper);
    const Split bottom = split(lower);
    auto& to = shared_.state[side][(block * kBlockKeys + warp_key_) / 16];
    to[0][place_.lane] = {
        {top.high.words[0], bottom.high.words[0], top.high.words[1], bottom.high.words[1]}};
    to[1][place_.lane] = {
        {top.low.words[0], bottom.low.words[0], top.low.words[1], bottom.low.words[1]}};
  }

  // nullptr outside the matrix.
  [[nodiscard]] __device__ __forceinline__ float* in_summary(float* base, int block,
                                                             int half) const {
    const int64_t column = int64_t{blockIdx.x} * kChainColumns + place_.row + 8 * half;
    return column < p_.value_dim && own_key(block) < keys_ ? base + column * keys_ + own_key(block)
                                                           : nullptr;
  }

  [[nodiscard]] __device__ __forceinline__ Quad load_own(float* base, int block, int half) const {
    const float* at = in_summary(base, block, half);
    return at != nullptr ? Quad::load(at) : Quad{};
  }

  __device__ __forceinline__ void fetch_transition(const float* base, int block, int term_block) {
    const int key = block * kBlockKeys + warp_key_ + 2 * place_.row;
    const int first = term_block * kBlockKeys + 2 * place_.column;
    const float* from = base + (p_.value_dim + key) * keys_ + first;
    const int terms = key < keys_ ? keys_ - first : 0;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      next_[i / 2][i % 2] = {};
      if (i / 2 * 16 < terms) next_[i / 2][i % 2] = Quad::load(from + i % 2 * keys_ + i / 2 * 16);
    }
  }

  // Computes one block of keys of the state after a piece, into `side`.
  __device__ __forceinline__ void advance(float* own, const float* following, int block, int side) {
    const Quad added[2] = {load_own(own, block, 0), load_own(own, block, 1)};
    float sums[3][2][4] = {};
#pragma unroll 1
    for (int term_block = 0; term_block < kBlocks; ++term_block) {
      Split m[kSteps][2];
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) m[i / 2][i % 2] = split(next_[i / 2][i % 2]);
      const int task = block * kBlocks + term_block + 1;
      const float* source = task < kBlocks * kBlocks ? own : following;
      if (source != nullptr) fetch_transition(source, task / kBlocks % kBlocks, task % kBlocks);
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const auto& state = shared_.state[1 - side][term_block * kSteps + i / 2];
        const auto high = state[0][place_.lane];
        const auto low = state[1][place_.lane];
        const Split& b = m[i / 2][i % 2];
        cuda::mma<BFloat16>(sums[0][i % 2], high.words, b.high.words[0], b.high.words[1]);
        cuda::mma<BFloat16>(sums[1][i % 2], low.words, b.high.words[0], b.high.words[1]);
        cuda::mma<BFloat16>(sums[2][i % 2], high.words, b.low.words[0], b.low.words[1]);
      }
    }
    Quad results[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = 2 * half + i / 2;
        total[i] = added[half][i] + sums[0][i % 2][at] + sums[1][i % 2][at] + sums[2][i % 2][at];
      }
      results[half] = Quad::pack(total);
      if (float* to = in_summary(own, block, half)) results[half].store_global(to);
    }
    share(side, block, results[0], results[1]);
  }

  const Problem& p_;
  const Schedule& schedule_;
  Shared& shared_ = *cuda::dynamic_shared<Shared>();
  cuda::FragmentPlace place_;
  int keys_ = static_cast<int>(p_.key_dim);
  int warp_key_ = static_cast<int>(threadIdx.x) / cuda::kWarpSize * 16;
  Quad next_[kSteps][2] = {};  // One block of M is always on its way.
};

template <int kBlocks>
__global__ void __launch_bounds__(kThreads, 1)
    chain_kernel(const __grid_constant__ Problem p, const __grid_constant__ Schedule schedule) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  Chain<kBlocks> chain(p, schedule);
  for (int64_t anchor = 0; anchor < schedule.anchors;) {
    const Piece piece = schedule.piece(p.sequences, anchor);
    const bool starts = piece.index == 0 && piece.count > 2;
    if (starts) chain.run(anchor, static_cast<int>(piece.count));
    anchor += starts ? piece.count : 1;
  }
}

template <int kBlocks>
void launch_chain(const Problem& p, const Context& context, const Schedule& schedule) {
  const cuda::Extent grid(ceil_div<int64_t>(p.value_dim, kChainColumns), p.value_heads,
                          schedule.scans);
  cuda::launch<chain_kernel<kBlocks>>(
      context, {grid, kThreads, sizeof(typename Chain<kBlocks>::Shared), /*overlap=*/true}, p,
      schedule);
}

}  // namespace

void chain_summaries(const Problem& p, const Context& context, const Schedule& schedule) {
  (p.key_dim <= kBlockKeys ? launch_chain<1> : launch_chain<2>)(p, context, schedule);
}

}  // namespace dk::delta_rule::chunked
