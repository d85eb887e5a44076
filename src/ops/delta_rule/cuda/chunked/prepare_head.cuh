// Prepares a chunk whose gates are one number a token and head. One warp does it.
#pragma once

#include "ops/delta_rule/cuda/chunked/gates.cuh"
#include "ops/delta_rule/cuda/chunked/solve.cuh"

namespace dk::delta_rule::chunked {

template <class S>
class HeadPreparer {
 public:
  // Reads the gates, which does not need the tiles to have arrived.
  __device__ __forceinline__ HeadPreparer(const Problem& p, const Job& job, Chunk chunk,
                                          const DecayActivation& activate, const float* dt_bias)
      : p_(p), chunk_(chunk) {
    const int lane = cuda::fresh_lane();
    const uint32_t g = fetch_gate(job.g, chunk, lane);
    beta_ = activate_beta(p, fetch_gate(job.beta, chunk, lane));
    const float raw = cuda::widen(p.g.dtype, g);
    log_decay_ = lane < chunk.rows ? activate(p.decay_form, raw + dt_bias[0]) : 0.0F;
    // This already clears the state, and differences of sums must not meet infinity.
    if (log_decay_ < kLeastLogDecay) log_decay_ = kLeastLogDecay;
#pragma unroll
    for (int distance = 1; distance < kTokens; distance *= 2) {
      const float earlier = __shfl_up_sync(cuda::kAllLanes, log_decay_, distance);
      if (lane >= distance) log_decay_ += earlier;
    }
  }

  __device__ __forceinline__ void run(Stage<S>& stage, Factors<S>& factors) const {
    const int lane = cuda::fresh_lane();
    auto q_factor = static_cast<float>(p_.scale);
    if (p_.normalize_qk) q_factor *= inverse_norm(p_, row_dots(stage.q, stage.q), chunk_);

    // k k^T and q k^T, in blocks on and below the diagonal.
    cuda::Accumulator<16> kk[kBlocks][kBlocks] = {};
    cuda::Accumulator<16> qk[kBlocks][kBlocks] = {};
#pragma unroll
    for (int channel = 0; channel < S::kKeys; channel += 16) {
      cuda::RegisterTile<typename S::Element, 16> k[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        k[i] = cuda::load_block(stage.k(), 16 * i, channel);
        const auto q = cuda::load_block(stage.q, 16 * i, channel);
#pragma unroll
        for (int j = 0; j <= i; ++j) {
          cuda::add_row_products(kk[i][j], k[i], k[j]);
          cuda::add_row_products(qk[i][j], q, k[j]);
        }
      }
    }
    float k_factor = 1.0F;
    if (p_.normalize_qk) {
      const float first = diagonal(kk[0][0]);
      const float last = diagonal(kk[kBlocks - 1][kBlocks - 1]);
      k_factor = inverse_norm(p_, lane < 16 ? first : last, chunk_);
    }

    write_system(stage, kk, qk, q_factor, k_factor);

    const float total = of_token(log_decay_, kTokens - 1);
    const float decay = cuda::fast_exp2(log_decay_);
    if (lane < kTokens) {
      factors.erase[lane] = decay * k_factor;
      factors.output[lane] = decay * q_factor;
    }
    if (lane == kTokens - 1) factors.decay[0] = decay;
    solve(stage, cuda::fast_exp2(total - log_decay_) * k_factor * beta_);
  }

 private:
  static constexpr int kTokens = S::kTokens;
  static constexpr int kBlocks = kTokens / 16;
  static constexpr float kLeastLogDecay = -160.0F;
  using Blocks = cuda::Accumulator<16>[kBlocks][kBlocks];

  // Scales the products into L and P. What lies on and above L's diagonal is never read.
  __device__ __forceinline__ void write_system(Stage<S>& stage, const Blocks& kk, const Blocks& qk,
                                               float q_factor, float k_factor) const {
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
    for (int j = 0; j < kEighths; ++j) {
      const int column = 8 * j + place.column;
      float column_decay[2];
      float column_factor[2];
#pragma unroll
      for (int x = 0; x < 2; ++x) {
        column_decay[x] = of_token(log_decay_, column + x);
        column_factor[x] = of_token(k_factor * beta_, column + x);
      }
#pragma unroll
      for (int i = j / 2 * 2; i < kEighths; ++i) {
        const int row = 8 * i + place.row;
        float l[2] = {};
        float p[2] = {};
#pragma unroll
        for (int x = 0; x < 2 && i >= j; ++x) {
          const float factor = cuda::fast_exp2(row_decay[i] - column_decay[x]) * column_factor[x];
          l[x] = kk[i / 2][j / 2].x[j % 2][i % 2 * 2 + x] * factor * row_k[i];
          p[x] = qk[i / 2][j / 2].x[j % 2][i % 2 * 2 + x] * factor * row_q[i];
          if (i == j && place.column + x > place.row) p[x] = 0.0F;
        }
        if (i >= j) cuda::Vector<float, 2>::pack(l).store(stage.system.at(row, column));
        cuda::Vector<float, 2>::pack(p).store(stage.system.at(row, kTokens + column));
      }
    }
  }

  const Problem& p_;
  Chunk chunk_;
  float beta_;       // Of the lane's token.
  float log_decay_;  // Base 2, summed from the chunk's start to the lane's token.
};

}  // namespace dk::delta_rule::chunked
