// Prepares a chunk of 16 tokens whose gates may differ by channel. One warp does it.
//
// The decay between tokens j < i is split at the middle of the smallest aligned block of 2, 4, 8 or
// 16 tokens that holds both: k[j] decays up to the middle, and q[i] and E[i] from it. Going from
// one block size to the next multiplies each half by the other half's whole decay, and the last
// step leaves the tiles that the scan needs. Decays are only ever multiplied, so they need no lower
// bound, and the time does not depend on them.
#pragma once

#include "ops/delta_rule/cuda/chunked/gates.cuh"
#include "ops/delta_rule/cuda/chunked/solve.cuh"

namespace dk::delta_rule::chunked {

template <class S>
class ChannelPreparer {
 public:
  // Starts reading the gates, which does not need the tiles to have arrived.
  __device__ __forceinline__ ChannelPreparer(const Problem& p, const Job& job, Chunk chunk,
                                             const DecayActivation& activate, const float* dt_bias)
      : p_(p),
        job_(job),
        chunk_(chunk),
        activate_(activate),
        dt_bias_(dt_bias),
        g_(job.g, p.g_per_channel, chunk, first_row(), static_cast<int>(p.key_dim)),
        erase_(job.erase, p.erase_per_channel, chunk, first_row(), static_cast<int>(p.key_dim)) {
    g_.fetch(first_channel());
    erase_.fetch(first_channel());
    beta_ = activate_beta(p, fetch_gate(job.beta, chunk, lane_));
  }

  __device__ __forceinline__ void run(Stage<S>& stage, Factors<S>& factors) {
    auto q_factor = static_cast<float>(p_.scale);
    float k_factor = 1.0F;
    if (p_.normalize_qk) {
      q_factor *= inverse_norm(p_, row_dots(stage.q, stage.q), chunk_);
      k_factor = inverse_norm(p_, row_dots(stage.k(), stage.k()), chunk_);
    }
    const float own_read = row_dots(stage.q, stage.k()) * q_factor * k_factor * beta_;
    __syncwarp();

    Products products = {};
    const RowFactors early = S::kNarrowRange ? of_rows(q_factor, k_factor) : RowFactors();
#pragma unroll 1
    for (int channel = first_channel(); channel < S::kKeys; channel += 16) {
      decay_channels(stage, factors, channel, early, products);
    }
    if constexpr (S::kNarrowRange) q_factor = k_factor = 1.0F;
    if (job_.write) gate_values(stage);

    write_system(stage, products, of_rows(q_factor, k_factor), k_factor * beta_, own_read);
    if (lane_ < kTokens) {
      factors.erase[lane_] = k_factor;
      factors.output[lane_] = q_factor;
    }
    solve(stage, k_factor * beta_);
  }

 private:
  using T = typename S::Element;
  using Four = cuda::Vector<T, 4>;
  static constexpr int kTokens = 16;
  static constexpr int kLevels = 3;  // Blocks of 4, 8 and 16 tokens, which span lanes.
  static_assert(S::kTokens == kTokens);

  // A lane holds a pair of tokens as the two rows of its fragments. A sum over channels does not
  // care which lane has which, so it takes four consecutive ones.
  __device__ __forceinline__ int first_row() const { return lane_ / 4 * 2; }
  __device__ __forceinline__ int first_channel() const { return lane_ % 4 * 4; }

  struct RowFactors {
    float q[2] = {1.0F, 1.0F};
    float k[2] = {1.0F, 1.0F};
  };

  __device__ __forceinline__ RowFactors of_rows(float q_factor, float k_factor) const {
    return {{of_token(q_factor, first_row()), of_token(q_factor, first_row() + 1)},
            {of_token(k_factor, first_row()), of_token(k_factor, first_row() + 1)}};
  }

  // Each level multiplies all pairs of tokens, and is right for those that its split parts.
  struct Products {
    float within_pair[4];  // The second token's q, then its E, with the first token's k.
    cuda::Accumulator<16> qk[kLevels];
    cuda::Accumulator<16> ek[kLevels];
  };

  static __device__ __forceinline__ cuda::RegisterTile<T, 16> to_operand(const float* top,
                                                                         const float* bottom) {
    const Four upper = Four::pack(top);
    const Four lower = Four::pack(bottom);
    return {{{upper.words[0], lower.words[0], upper.words[1], lower.words[1]}}};
  }

  template <class Tile>
  __device__ __forceinline__ void load_patch(Tile& tile, int channel, Patch& patch) const {
    Four::load(tile.at(first_row(), channel)).unpack(patch[0]);
    Four::load(tile.at(first_row() + 1, channel)).unpack(patch[1]);
  }

  template <class Tile>
  __device__ __forceinline__ void store_patch(Tile& tile, int channel, const Patch& patch) const {
    Four::pack(patch[0]).store(tile.at(first_row(), channel));
    Four::pack(patch[1]).store(tile.at(first_row() + 1, channel));
  }

  template <class Function>
  static __device__ __forceinline__ void for_patch(Function function) {
#pragma unroll
    for (int i = 0; i < 8; ++i) function(i / 4, i % 4);
  }

  // The next decays, as factors.
  __device__ __forceinline__ void take_decays(int channel, Patch& decay) {
    g_.take(decay);
    g_.fetch(channel + 16);
    if (p_.decay_form == DK_DECAY_LOG) {
      for_patch([&](int r, int c) { decay[r][c] = cuda::fast_exp(decay[r][c]); });
      return;
    }
    const auto bias = cuda::Vector<float, 4>::load(dt_bias_ + channel);
    if (p_.decay_form == DK_DECAY_SOFTPLUS) {
      for_patch([&](int r, int c) { decay[r][c] = activate_.softplus(decay[r][c] + bias[c]); });
    } else {
      for_patch([&](int r, int c) { decay[r][c] = activate_.bounded(decay[r][c] + bias[c]); });
    }
    for_patch([&](int r, int c) {
      decay[r][c] = first_row() + r < chunk_.rows ? cuda::fast_exp2(decay[r][c]) : 1.0F;
    });
  }

  // Multiplies `patch` by the stream's next gates.
  __device__ __forceinline__ void apply_gate(GateStream& stream, int channel, float ceiling,
                                             Patch& patch) const {
    Patch gate;
    stream.take(gate);
    stream.fetch(channel + 16);
    if (p_.gate_form != DK_GATE_ACTIVATED) {
      for_patch([&](int r, int c) { gate[r][c] = ceiling * cuda::fast_sigmoid(gate[r][c]); });
    }
    for_patch([&](int r, int c) { patch[r][c] *= gate[r][c]; });
  }

  // The warp's 16 channels: adds their share of L and P, and decays them in the tiles.
  __device__ __forceinline__ void decay_channels(Stage<S>& stage, Factors<S>& factors, int channel,
                                                 const RowFactors& early, Products& products) {
    Patch q;
    Patch k;
    Patch e;
    Patch decay;
    load_patch(stage.q, channel, q);
    load_patch(stage.k(), channel, k);
    take_decays(channel, decay);
    for_patch([&](int r, int c) {
      if constexpr (S::kNarrowRange) {
        q[r][c] *= early.q[r];
        k[r][c] *= early.k[r];
      }
      e[r][c] = k[r][c];
    });
    if (p_.erase) apply_gate(erase_, channel, gate_ceiling(p_), e);

    // The block of 2 tokens lies within the lane.
    const auto second = to_operand(q[1], e[1]);
    float whole[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      whole[c] = decay[0][c] * decay[1][c];
      k[0][c] *= decay[1][c];
      q[0][c] *= decay[0][c];
      e[0][c] *= decay[0][c];
      q[1][c] *= whole[c];
      e[1][c] *= whole[c];
    }
    const Four first = Four::pack(k[0]);
    cuda::mma<T>(products.within_pair, second.x[0], first.words[0], first.words[1]);

#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const auto keys = to_operand(k[0], k[1]);
      cuda::add_row_products(products.qk[level], to_operand(q[0], q[1]), keys);
      cuda::add_row_products(products.ek[level], to_operand(e[0], e[1]), keys);
      const bool later_half = (lane_ & 4 << level) != 0;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float other = __shfl_xor_sync(cuda::kAllLanes, whole[c], 4 << level);
        whole[c] *= other;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          if (later_half) q[r][c] *= other;
          if (later_half) e[r][c] *= other;
          if (!later_half) k[r][c] *= other;
        }
      }
    }

    store_patch(stage.q, channel, q);
    store_patch(stage.k(), channel, k);
    store_patch(stage.erase(), channel, e);
    if (first_row() == 0) cuda::Vector<float, 4>::pack(whole).store(factors.decay + channel);
  }

  __device__ __forceinline__ void gate_values(Stage<S>& stage) const {
    GateStream write(job_.write, p_.write_per_channel, chunk_, first_row(), job_.columns);
    write.fetch(first_channel());
#pragma unroll 1
    for (int channel = first_channel(); channel < S::kValues; channel += 16) {
      Patch v;
      load_patch(stage.v, channel, v);
      apply_gate(write, channel, 1.0F, v);
      store_patch(stage.v, channel, v);
    }
  }

  // Picks each element of L and P from its level. The lane has four columns of its two rows.
  __device__ __forceinline__ void write_system(Stage<S>& stage, const Products& products,
                                               const RowFactors& rows, float column_factor,
                                               float own_read) const {
    const float reads[2] = {of_token(own_read, first_row()), of_token(own_read, first_row() + 1)};
    Patch l;
    Patch p;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int column = first_channel() + c;
      const float factor = of_token(column_factor, column);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float qk = products.within_pair[c / 2];
        float ek = products.within_pair[2 + c / 2];
#pragma unroll
        for (int level = 0; level < kLevels; ++level) {
          if ((first_row() ^ column) < 2 << level) continue;
          qk = products.qk[level].x[c % 2][2 * r + c / 2];
          ek = products.ek[level].x[c % 2][2 * r + c / 2];
        }
        const int row = first_row() + r;
        l[r][c] = ek * factor * rows.k[r];
        p[r][c] = column < row ? qk * factor * rows.q[r] : (column == row ? reads[r] : 0.0F);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      using Quad = cuda::Vector<float, 4>;
      Quad::pack(l[r]).store(stage.system.at(first_row() + r, first_channel()));
      Quad::pack(p[r]).store(stage.system.at(first_row() + r, kTokens + first_channel()));
    }
  }

  int lane_ = cuda::fresh_lane();
  const Problem& p_;
  const Job& job_;
  Chunk chunk_;
  const DecayActivation& activate_;
  const float* dt_bias_;
  GateStream g_;
  GateStream erase_;
  float beta_;  // Of the lane's token.
};

}  // namespace dk::delta_rule::chunked
