// Prepares a chunk whose gates are one number a token and head. One warp does it.
#pragma once

#include "ops/delta_rule/cuda/chunked/gates.cuh"
#include "ops/delta_rule/cuda/chunked/solve.cuh"

namespace dk::delta_rule::chunked {

template <class S, Task kTask>
class HeadPreparer {
 public:
  // Reads the gates, which does not need the tiles to have arrived.
  __device__ __forceinline__ HeadPreparer(const Problem& p, const Job& job, Chunk chunk,
                                          Stage<S>& /*stage*/, const DecayActivation& activate,
                                          const float* dt_bias)
      : p_(p), job_(job), chunk_(chunk) {
    const int lane = cuda::fresh_lane();
    const uint32_t g = fetch_gate(job.g, chunk, lane);
    beta_ = gate_factor(p.gate_form, p.beta.dtype, fetch_gate(job.beta, chunk, lane), true);
    const float raw = cuda::widen(p.g.dtype, g);
    log_decay_ = lane < chunk.rows ? activate(p.decay_form, raw + dt_bias[0]) : 0.0F;
    if (log_decay_ < kLeastLogDecay) log_decay_ = kLeastLogDecay;
    log_decay_ = running_sum<kTokens>(log_decay_);
  }

  __device__ __forceinline__ void prepare_keys(Stage<S>& stage, Factors<S>& factors) const {
    const int lane = cuda::fresh_lane();
    auto q_factor = static_cast<float>(p_.scale);
    if (kQueries && p_.normalize_qk)
      q_factor *= inverse_norm(p_, row_squares(stage.q(), lane), chunk_);

    // k k^T and q k^T, in blocks on and below the diagonal.
    Blocks l = {};
    Blocks p = {};
#pragma unroll
    for (int channel = 0; channel < S::kKeys; channel += 16) {
      cuda::RightBlock<typename S::Element> keys[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        keys[i] = cuda::load_right(stage.k(), 16 * i, channel, lane);
        const auto k = cuda::load_left(stage.k(), 16 * i, channel, lane);
        const auto q = kQueries ? cuda::load_left(stage.q(), 16 * i, channel, lane) : k;
#pragma unroll
        for (int j = 0; j <= i; ++j) {
          cuda::add_row_products(l[i][j], k, keys[j]);
          if constexpr (kQueries) cuda::add_row_products(p[i][j], q, keys[j]);
        }
      }
    }
    float k_factor = 1.0F;
    if (p_.normalize_qk) {
      k_factor = inverse_norm(p_, diagonals(l[0][0], l[kBlocks - 1][kBlocks - 1]), chunk_);
    }
    if constexpr (kTask == Task::kGradients) leave_norms(job_, chunk_, q_factor, k_factor);
    scale_products(l, p, q_factor, k_factor);

    const float decay = cuda::fast_exp2(log_decay_);
    const float to_end = cuda::fast_exp2(of_token(log_decay_, kTokens - 1) - log_decay_);
    const float weight = to_end * k_factor * beta_;
    if (lane < kTokens) {
      factors.erase[lane] = decay * k_factor;
      factors.output[lane] = kTask == Task::kResiduals ? weight : decay * q_factor;
    }
    if (lane == kTokens - 1) factors.decay[0] = decay;
    solve(stage, l, p, kTask == Task::kResiduals ? 1.0F : weight);
  }

  __device__ __forceinline__ void prepare_values(Stage<S>& /*stage*/) const {}

 private:
  static constexpr bool kQueries = reads_queries(kTask);
  static constexpr int kTokens = S::kTokens;
  static constexpr int kBlocks = kTokens / 16;
  using Blocks = Block[kBlocks][kBlocks];

  static __device__ __forceinline__ float diagonals(const Block& first, const Block& last) {
    const float early = diagonal(first);
    const float late = kBlocks == 1 ? early : diagonal(last);
    return cuda::lane_index() < 16 ? early : late;
  }

  template <class Tile>
  static __device__ __forceinline__ float row_squares(Tile& tile, int lane) {
    Block blocks[kBlocks] = {};
#pragma unroll
    for (int step = 0; step < S::kKeys / 16 * kBlocks; ++step) {
      const int row = step % kBlocks * 16;
      const int column = step / kBlocks * 16;
      cuda::add_row_products(blocks[row / 16], cuda::load_left(tile, row, column, lane),
                             cuda::load_right(tile, row, column, lane));
    }
    return diagonals(blocks[0], blocks[kBlocks - 1]);
  }

  // Turns the products into L and P. What lies on and above L's diagonal is never read.
  __device__ __forceinline__ void scale_products(Blocks& l, Blocks& p, float q_factor,
                                                 float k_factor) const {
    constexpr int kEighths = kTokens / 8;
    const cuda::FragmentPlace place{.lane = cuda::fresh_lane()};
    float row_decay[kEighths];
    float row_q[kEighths];
    float row_k[kEighths];
#pragma unroll
    for (int i = 0; i < kEighths; ++i) {
      row_decay[i] = of_token(log_decay_, 8 * i + place.row);
      row_q[i] = of_token(q_factor, 8 * i + place.row);
      row_k[i] = of_token(k_factor, 8 * i + place.row);
    }
#pragma unroll
    for (int n = 0; n < 2 * kEighths; ++n) {
      const int j = n / 2;
      const int column = place.column + n % 2;
      const float column_decay = of_token(log_decay_, 8 * j + column);
      const float column_factor = of_token(k_factor * beta_, 8 * j + column);
#pragma unroll
      for (int i = 0; i < kEighths; ++i) {
        if (i / 2 < j / 2) continue;
        float& l_element = l[i / 2][j / 2].x[j % 2][i % 2 * 2 + n % 2];
        float& p_element = p[i / 2][j / 2].x[j % 2][i % 2 * 2 + n % 2];
        const float factor = cuda::fast_exp2(row_decay[i] - column_decay) * column_factor;
        l_element = i < j ? 0.0F : l_element * factor * row_k[i];
        p_element = i < j || (i == j && column > place.row) ? 0.0F : p_element * factor * row_q[i];
      }
    }
  }

  static __device__ __forceinline__ void solve(Stage<S>& stage, const Blocks& l, const Blocks& p,
                                               float weight) {
    if constexpr (kBlocks == 2) {
      solve_blocks<kQueries>(stage, l, p, weight);
    } else {
      using Pair = cuda::Vector<float, 2>;
      const cuda::FragmentPlace place;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = i % 2 * 8 + place.row;
        const int column = i / 2 * 8 + place.column;
        Pair::pack(l[0][0].x[i / 2] + i % 2 * 2).store(stage.system.at(row, column));
        Pair::pack(p[0][0].x[i / 2] + i % 2 * 2).store(stage.system.at(row, 16 + column));
      }
      solve_block(stage, weight);
    }
  }

  const Problem& p_;
  const Job& job_;
  Chunk chunk_;
  float beta_;       // Of the lane's token.
  float log_decay_;  // Base 2, summed from the chunk's start to the lane's token.
};

}  // namespace dk::delta_rule::chunked
