// The part of a step that has one number a token. One warp does it, with two tokens a lane.
#pragma once

#include "ops/delta_rule/cuda/chunked/tokens.cuh"
#include "ops/delta_rule_backward/cuda/chunked/gate_slope.cuh"
#include "ops/delta_rule_backward/cuda/chunked/tile.cuh"

namespace dk::delta_rule::backward {

template <Gates kGates>
class TokenBits {
 public:
  __device__ __forceinline__ void fetch(const StepContext& c) {
    const Step& step = c.step;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * cuda::fresh_lane() + i;
      g_[i] = chunked::fetch_gate(step.tensors[kHeadG], {0, step.rows}, token);
      gate_[i] = chunked::fetch_gate(step.tensors[kHeadGate], {0, step.rows}, token);
      if (token >= step.rows) continue;
      norms_[i] = {static_cast<float>(c.p.scale), 1.0F};
      if (const Rows norms = step.tensors[kNorms]) {
        norms_[i] = __ldcg(reinterpret_cast<const float2*>(norms.first) + token);
      }
    }
  }

  __device__ __forceinline__ void fill_table(const StepContext& c) const {
    const delta_rule::Problem& p = c.p;
    const chunked::DecayActivation activate(p, c.step.head);
    const float bias = p.dt_bias ? p.dt_bias.load<float>(p.dt_bias.offset(c.step.head)) : 0.0F;
    const dk_dtype gate_dtype = c.step.tensors[kHeadGate].dtype;
    TokenTable& table = c.table;
    const int lane = cuda::fresh_lane();
    float log_decay[2];
    float erase[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane + i;
      const float raw = cuda::widen(p.g.dtype, g_[i]) + bias;
      log_decay[i] = token < c.step.rows ? activate(p.decay_form, raw) : 0.0F;
      const float2 slopes = activate.slopes(p.decay_form, raw, log_decay[i]);
      table.g_slope.x[token] = slopes.x;
      table.a_log_slope.x[token] = slopes.y;

      const float norm = norms_[i].y;
      const float gated = norm * gate_factor(p.gate_form, gate_dtype, gate_[i], true);
      const float write = p.beta ? gated : norm;
      table.read.x[token] = norms_[i].x;
      table.erase.x[token] = erase[i] = p.beta ? -norm : -gated;
      table.write.x[token] = write;
      table.write_unless_last.x[token] = token + 1 < c.step.rows ? write : 0.0F;
      const float slope =
          SlopedGate::of(p.gate_form, cuda::widen(gate_dtype, gate_[i]), true).slope;
      table.gate_slope.x[token] = slope * (p.beta ? norm : -norm);
    }
    if constexpr (kGates == Gates::kPerHead) {
      for (float& x : log_decay) x = x < chunked::kLeastLogDecay ? chunked::kLeastLogDecay : x;
      const float through_lane = chunked::running_sum<cuda::kWarpSize>(log_decay[0] + log_decay[1]);
      const float earlier = __shfl_up_sync(cuda::kAllLanes, through_lane, 1);
      const float whole = chunked::of_token(through_lane, cuda::kWarpSize - 1);
      log_decay[0] += lane > 0 ? earlier : 0.0F;
      log_decay[1] = through_lane;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float decay = cuda::fast_exp2(log_decay[i]);
        table.read_from_start.x[2 * lane + i] = decay * norms_[i].x;
        table.erase_from_start.x[2 * lane + i] = decay * erase[i];
        table.to_end.x[2 * lane + i] = cuda::fast_exp2(whole - log_decay[i]);
      }
    }
    cuda::Vector<float, 2>::pack(log_decay).store(table.log_decay.x + 2 * lane);
  }

 private:
  uint32_t g_[2] = {};
  uint32_t gate_[2] = {};
  float2 norms_[2] = {};
};

// Adds up the warps' sums, and stores the gradients of the gates that are given per head.
template <Gates kGates>
__device__ __forceinline__ void finish_tokens(const StepContext& c) {
  const TokenTable& table = c.table;
  const int lane = cuda::fresh_lane();
  float sums[4] = {};
  float total = 0.0F;
#pragma unroll
  for (int warp = 0; warp < kTileWarps; ++warp) {
    const Quad part = Quad::load(c.shared.sums[warp][2 * lane].x);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
    if constexpr (kGates == Gates::kPerHead) total += c.shared.totals[warp];
  }
  if constexpr (kGates == Gates::kPerHead) {  // Sum from each token to the end.
    const int mirror = cuda::kWarpSize - 1 - lane;
    const float from_end =
        chunked::running_sum<cuda::kWarpSize>(chunked::of_token(sums[0] + sums[2], mirror));
    const float later = chunked::of_token(from_end, greater(mirror - 1, 0));
    sums[2] += total + (mirror > 0 ? later : 0.0F);
    sums[0] += sums[2];
  }

  float shares[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane + i;
    if (token >= c.step.rows) continue;
    const auto store = [&](Rows gate, float value) {
      if (gate) cuda::store_as(gate.dtype, gate.at(token), value);
    };
    const float by_g = sums[2 * i] * table.g_slope.x[token];
    shares[0] += by_g;
    shares[1] += sums[2 * i] * table.a_log_slope.x[token];
    store(c.step.tensors[kGradHeadG], by_g);
    store(c.step.tensors[kGradHeadGate], sums[2 * i + 1] * table.gate_slope.x[token]);
  }
  const Rows to = c.step.tensors[kShares];
  if (c.p.g_per_channel || !to) return;
  cuda::warp_sums<cuda::kWarpSize>(shares);
  if (lane == 0)
    cuda::Vector<float, 2>::pack(shares).store_global(reinterpret_cast<float*>(to.first));
}

}  // namespace dk::delta_rule::backward
