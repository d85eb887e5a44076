// Beta, erase and write on the device, with their derivatives by what the caller gave.
#pragma once

#include "ops/delta_rule/cuda/gate_factor.cuh"

namespace dk::delta_rule::backward {

struct SlopedGate {
  float value, slope;

  // See gate_factor.
  static __device__ __forceinline__ SlopedGate of(dk_gate_form form, float given, bool may_double) {
    const float ceiling = may_double ? gate_ceiling(form) : 1;
    const bool activated = form == DK_GATE_ACTIVATED;
    return {activated ? given : ceiling * cuda::fast_sigmoid(given),
            activated ? 1.0F : ceiling * cuda::fast_sigmoid_slope(given)};
  }
};

}  // namespace dk::delta_rule::backward
