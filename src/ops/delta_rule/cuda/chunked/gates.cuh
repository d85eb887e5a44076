// Reads and activates gates for the chunked kernels, whose inputs have 16 bits.
#pragma once

#include <cfloat>

#include "ops/delta_rule/cuda/chunked/job.cuh"
#include "ops/delta_rule/cuda/gate_factor.cuh"
#include "platform/cuda/tiles.cuh"

namespace dk::delta_rule::chunked {

// Turns one head's g, with dt_bias added, into the base-2 logarithm of the decay.
class DecayActivation {
 public:
  __device__ __forceinline__ DecayActivation(const Problem& p, int head)
      : a_log_(p.a_log ? p.a_log.load<float>(p.a_log.offset(head)) : 0.0F),
        rate_(lesser(cuda::fast_exp(a_log_), FLT_MAX)),
        bound_(static_cast<float>(p.lower_bound) * cuda::kLog2E) {}

  __device__ __forceinline__ float softplus(float raw) const {
    // Far below 0, softplus is exp, and adding exponents avoids infinity times 0.
    const bool small = raw < -8.0F;
    const float power = cuda::fast_exp(small ? raw + a_log_ : raw);
    const float linear = raw > 16.0F ? raw * cuda::kLog2E : cuda::fast_log2(1.0F + power);
    return small ? power * -cuda::kLog2E : -rate_ * linear;
  }

  __device__ __forceinline__ float bounded(float raw) const {
    return bound_ * cuda::fast_sigmoid(rate_ * raw);
  }

  __device__ __forceinline__ float operator()(dk_decay_form form, float raw) const {
    if (form == DK_DECAY_LOG) return raw * cuda::kLog2E;
    return form == DK_DECAY_SOFTPLUS ? softplus(raw) : bounded(raw);
  }

  // The natural log decay's derivatives by `raw` and by a_log, given what operator() returned. They
  // are 0 where the decay underflows, since its gradient is then 0 but for rounding.
  __device__ __forceinline__ float2 slopes(dk_decay_form form, float raw, float log_decay) const {
    if (log_decay < -126.0F) return {0.0F, 0.0F};
    if (form == DK_DECAY_LOG) return {1.0F, 0.0F};
    if (form == DK_DECAY_SOFTPLUS) {
      const float natural = log_decay * (1 / cuda::kLog2E);
      return {raw < -8.0F ? natural : -rate_ * cuda::fast_sigmoid(raw), natural};
    }
    const float slope = bound_ * (1 / cuda::kLog2E) * cuda::fast_sigmoid_slope(rate_ * raw) * rate_;
    return {slope, slope * raw};
  }

 private:
  float a_log_;
  float rate_;
  float bound_;
};

__device__ __forceinline__ float dt_bias_of(const Problem& p, int head, int channel) {
  const bool given = p.dt_bias && channel < p.key_dim;
  return given ? p.dt_bias.load<float>(p.dt_bias.offset(head, channel)) : 0.0F;
}

// The bits of a gate's first channel at token `row` of the chunk; 0 if absent or past the end.
__device__ __forceinline__ uint32_t fetch_gate(Rows gate, Chunk chunk, int row) {
  return gate && row < chunk.rows ? cuda::fetch(gate.dtype, gate.at(chunk.token + row)) : 0;
}

// Asks L2 for the first `channels` channels of the chunk's tokens.
template <int kTokens, int kMaxBytes>
__device__ __forceinline__ void prefetch_rows(Rows tensor, Chunk chunk, int channels) {
  constexpr int kFetchBytes = 64;
  const int lane = cuda::fresh_lane();
  const int size = tensor.dtype == DK_FLOAT32 ? 4 : 2;
  const int bytes = tensor && lane % kTokens < chunk.rows ? channels * size : 0;
  const char* row = tensor.at(chunk.token + lane % kTokens);
#pragma unroll
  for (int step = 0; step < kMaxBytes; step += cuda::kWarpSize / kTokens * kFetchBytes) {
    const int byte = step + lane / kTokens * kFetchBytes;
    if (byte < bytes) cuda::prefetch_to_l2(row + byte);
  }
}

}  // namespace dk::delta_rule::chunked
