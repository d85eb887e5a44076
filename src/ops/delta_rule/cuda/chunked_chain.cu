// Chains the summaries of split sequences: N becomes M S + N, with S the state before its piece.
// Value columns are independent, so a block takes eight of them through all pieces, in fp32.
#include "ops/delta_rule/cuda/chunked/schedule.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/vector.cuh"

namespace dk::delta_rule::chunked {
namespace {

using Quad = cuda::Vector<float, 4>;

constexpr int kThreads = 256;
constexpr int kColumns = 8;
constexpr int kTerms = 16;  // The rows of M's transpose that a thread holds at a time.

// A thread has four keys of the result, and its group's share of the sum over K.
template <int kKeys>
class Chain {
 public:
  static constexpr int kGroups = kThreads / (kKeys / 4);
  static constexpr int kOwnColumns = kColumns / kGroups;

  struct Shared {
    float state[kColumns][kKeys];
    float shares[kGroups][kColumns][kKeys];
  };

  __device__ __forceinline__ Chain(const Problem& p, const Schedule& schedule)
      : p_(p), schedule_(schedule) {}

  __device__ __forceinline__ void run(int64_t anchor, int64_t pieces) {
    fetch_transition(anchor + 1, kTerms * group_);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
      (has_keys_ ? Quad::load(own(anchor, i)) : Quad{}).store(&shared_.state[column(i)][key_]);
    }
    for (int64_t at = anchor + 1; at < anchor + pieces - 1; ++at) {
      Quad added[kOwnColumns] = {};
#pragma unroll
      for (int i = 0; i < kOwnColumns; ++i) {
        if (has_keys_) added[i] = Quad::load(own(at, i));
      }
      __syncthreads();
      multiply(at);
      if (at + 2 < anchor + pieces) fetch_transition(at + 1, kTerms * group_);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kOwnColumns; ++i) {
        const Quad sum = add_shares(added[i], column(i));
        sum.store(&shared_.state[column(i)][key_]);
        if (has_keys_) sum.store_global(own(at, i));
      }
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int column(int i) const { return group_ + i * kGroups; }

  [[nodiscard]] __device__ __forceinline__ float* own(int64_t anchor, int i) const {
    return schedule_.summary(p_, anchor, blockIdx.y) +
           (int64_t{blockIdx.x} * kColumns + column(i)) * keys_ + key_;
  }

  __device__ __forceinline__ void fetch_transition(int64_t anchor, int first) {
    const float* rows = schedule_.summary(p_, anchor, blockIdx.y) + p_.value_dim * keys_;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      m_[i] = {};
      if (has_keys_ && first + i < keys_) m_[i] = Quad::load(rows + (first + i) * keys_ + key_);
    }
  }

  __device__ __forceinline__ void multiply(int64_t anchor) {
    float sums[kColumns][4] = {};
#pragma unroll 1
    for (int first = kTerms * group_; first < keys_; first += kTerms * kGroups) {
      if (first >= kTerms * kGroups) fetch_transition(anchor, first);
#pragma unroll
      for (int step = 0; step < kTerms / 4 * kColumns; ++step) {
        const int term = step / kColumns * 4;
        const Quad s = Quad::load(&shared_.state[step % kColumns][first + term]);
#pragma unroll
        for (int i = 0; i < 16; ++i)
          sums[step % kColumns][i % 4] += m_[term + i / 4][i % 4] * s[i / 4];
      }
    }
#pragma unroll
    for (int c = 0; c < kColumns; ++c) Quad::pack(sums[c]).store(&shared_.shares[group_][c][key_]);
  }

  [[nodiscard]] __device__ __forceinline__ Quad add_shares(const Quad& start, int column) const {
    float sum[4];
    start.unpack(sum);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Quad share = Quad::load(&shared_.shares[group][column][key_]);
      for (int i = 0; i < 4; ++i) sum[i] += share[i];
    }
    return Quad::pack(sum);
  }

  const Problem& p_;
  const Schedule& schedule_;
  Shared& shared_ = *cuda::dynamic_shared<Shared>();
  int keys_ = static_cast<int>(p_.key_dim);
  int key_ = static_cast<int>(threadIdx.x) % (kKeys / 4) * 4;
  int group_ = static_cast<int>(threadIdx.x) / (kKeys / 4);
  bool has_keys_ = key_ < keys_;
  Quad m_[kTerms] = {};
};

template <int kKeys>
__global__ void __launch_bounds__(kThreads, 2)
    chain_kernel(const __grid_constant__ Problem p, const __grid_constant__ Schedule schedule) {
  cuda::wait_for_previous_grid();
  Chain<kKeys> chain(p, schedule);
  for (int64_t anchor = 0; anchor < schedule.anchors;) {
    const Piece piece = schedule.piece(p.sequences, anchor);
    const bool starts = piece.index == 0 && piece.count > 2;
    if (starts) chain.run(anchor, piece.count);
    anchor += starts ? piece.count : 1;
  }
}

template <int kKeys>
void launch_chain(const Problem& p, const Context& context, const Schedule& schedule) {
  const cuda::Extent grid(p.value_dim / kColumns, p.value_heads);
  cuda::launch<chain_kernel<kKeys>>(
      context, {grid, kThreads, sizeof(typename Chain<kKeys>::Shared), /*overlap=*/true}, p,
      schedule);
}

}  // namespace

void chain_summaries(const Problem& p, const Context& context, const Schedule& schedule) {
  (p.key_dim <= 128 ? launch_chain<128> : launch_chain<256>)(p, context, schedule);
}

}  // namespace dk::delta_rule::chunked
