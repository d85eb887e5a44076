// Reads and activates gates for the chunked kernels, whose inputs have 16 bits.
#pragma once

#include <cfloat>

#include "ops/delta_rule/cuda/chunked/job.cuh"
#include "platform/cuda/fetch.cuh"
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

 private:
  float a_log_;
  float rate_;
  float bound_;
};

__device__ __forceinline__ float gate_ceiling(const Problem& p) {
  return p.gate_form == DK_GATE_TWICE_SIGMOID ? 2.0F : 1.0F;
}

// The bits of a gate's first channel at token `row` of the chunk; 0 if absent or past the end.
__device__ __forceinline__ uint32_t fetch_gate(Rows gate, Chunk chunk, int row) {
  return gate && row < chunk.rows ? cuda::fetch(gate.dtype, gate.at(chunk.token + row)) : 0;
}

__device__ __forceinline__ float activate_beta(const Problem& p, uint32_t bits) {
  const float raw = cuda::widen(p.beta.dtype, bits);
  if (!p.beta) return 1.0F;
  return p.gate_form == DK_GATE_ACTIVATED ? raw : gate_ceiling(p) * cuda::fast_sigmoid(raw);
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
