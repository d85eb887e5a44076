// Activates beta, erase and write on the device.
#pragma once

#include "deltakern/delta_rule.h"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/math.cuh"

namespace dk::delta_rule {

// The limit of a raw beta or erase.
__device__ __forceinline__ float gate_ceiling(dk_gate_form form) {
  return form == DK_GATE_TWICE_SIGMOID ? 2.0F : 1.0F;
}

// 1 for an absent gate. `may_double` holds for beta and erase, not for write.
__device__ __forceinline__ float gate_factor(dk_gate_form form, dk_dtype dtype, uint32_t bits,
                                             bool may_double) {
  if (dtype == 0) return 1;
  const float raw = cuda::widen(dtype, bits);
  const float ceiling = may_double ? gate_ceiling(form) : 1;
  return form == DK_GATE_ACTIVATED ? raw : ceiling * cuda::fast_sigmoid(raw);
}

}  // namespace dk::delta_rule
