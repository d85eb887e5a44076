// The norm's output gate and its derivative.
#pragma once

#include "deltakern/gated_norm.h"
#include "platform/cuda/math.cuh"

namespace dk::gated_norm {

__device__ __forceinline__ float activate(dk_norm_gate gate, float z) {
  return (gate == DK_NORM_GATE_SILU ? z : 1.0F) * cuda::fast_sigmoid(z);
}

struct GateAndSlope {
  float value;
  float slope;
};

// Subtracting a saturated sigmoid from 1 would leave nothing, so both tails come from exp(-|z|).
__device__ __forceinline__ GateAndSlope activate_with_slope(dk_norm_gate gate, float z) {
  const float power = cuda::fast_exp(-fabsf(z));
  const float upper = cuda::fast_reciprocal(1.0F + power);
  const float lower = power * upper;
  const float sigmoid = z < 0 ? lower : upper;
  const float slope = lower * upper;
  if (gate == DK_NORM_GATE_SILU) return {z * sigmoid, z * slope + sigmoid};
  return {sigmoid, slope};
}

}  // namespace dk::gated_norm
