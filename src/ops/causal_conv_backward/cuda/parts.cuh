// What the backward kernels share: their arithmetic, and how sums over tokens stay deterministic.
//
// A call's tiles are dealt out among parts. Each part adds up its own share of grad_weight and
// grad_bias in a row of the workspace, and a last kernel adds those rows in a fixed order.
//
// All kernels add the terms of grad_x in one order, latest output first, and so give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"
#include "ops/causal_conv/cuda/tiles.cuh"
#include "ops/causal_conv_backward/problem.h"
#include "platform/cuda/device.h"

namespace dk::causal_conv::backward {

using cuda::kWarpSize;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

// Turns gradients of the activation's results into those of its arguments, `sums`.
template <int kSize>
__device__ __forceinline__ void differentiate(dk_activation activation, const float (&sums)[kSize],
                                              float (&grads)[kSize]) {
  if (activation == DK_ACTIVATION_SILU) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float sigmoid = cuda::fast_sigmoid(sums[i]);
      const float scaled = grads[i] * sigmoid;
      grads[i] = fmaf(scaled, fmaf(-sums[i], sigmoid, sums[i]), scaled);
    }
  } else if (activation == DK_ACTIVATION_RELU) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) grads[i] = sums[i] <= 0 ? 0 : grads[i];
  }
}

// The transpose of Filter::apply: `newest[-d]` is the gradient of the input d tokens back.
__device__ __forceinline__ void spread(const Filter& filter, float grad, TapMask mask,
                                       float* newest) {
#pragma unroll
  for (int d = 0; d < kMaxTaps; ++d) {
    if ((mask >> d & 1U) != 0) newest[-d] = fmaf(filter.taps[d], grad, newest[-d]);
  }
}

// A channel's share of the filter's gradient: that of the bias, then the taps' by distance.
inline constexpr int kMaxSums = 1 + kMaxTaps;

// `newest[-d]` is the input d tokens back.
__device__ __forceinline__ void accumulate(float grad, const float* newest, TapMask mask,
                                           float (&sums)[kMaxSums]) {
  if ((mask & 1U) != 0) sums[0] += grad;
#pragma unroll
  for (int d = 0; d < kMaxTaps; ++d) {
    if ((mask >> d & 1U) != 0) sums[1 + d] = fmaf(grad, newest[-d], sums[1 + d]);
  }
}

// The workspace, as [part, 1 + W, channel].
__device__ __forceinline__ float& partial_sum(const Problem& p, float* workspace, int64_t part,
                                              int64_t sum, int64_t channel) {
  return workspace[(part * (1 + p.forward.width) + sum) * p.forward.channels + channel];
}

// How many parts of `blocks` blocks give each multiprocessor `blocks_per_multiprocessor` of those.
inline int64_t parts_to_fill(const Context& context, int64_t blocks,
                             int64_t blocks_per_multiprocessor) {
  constexpr int64_t kMostParts = 1024;  // Few threads add up each sum's parts.
  const int64_t wanted =
      blocks_per_multiprocessor * cuda::device_info(context.device.index).multiprocessors;
  return lesser(greater<int64_t>(wanted / blocks, 1), kMostParts);
}

// Tuned kernels touch no state. They start each sequence at this token, and leave the final state's
// gradient out.
DK_INLINE int first_tuned_token(const Problem& p) { return p.forward.initial_state ? kHalo : 0; }

// Does what a tuned kernel of `parts` parts has left: states, faults and the sums' totals.
void finish_tuned(const Problem& p, const Context& context, int64_t parts);
// The workspace that the sums of both take.
size_t tuned_sum_bytes(const Problem& p, const Context& context, int64_t parts);

}  // namespace dk::causal_conv::backward
