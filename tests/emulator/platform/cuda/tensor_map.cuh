// Stands in for src/platform/cuda/tensor_map.cuh.
#pragma once

#include "core/error.h"
#include "platform/cuda/box.h"

namespace dk::cuda {

using TensorMap = BoxedTensor;

inline void ensure_context() {}

inline TensorMap make_tensor_map(const BoxedTensor& tensor) {
  bool valid = tensor.is_addressable();
  for (const int64_t size : tensor.size) valid = valid && size > 0;
  if (!valid) fail(DK_ERROR_LAUNCH, "TMA cannot address this tensor");
  return tensor;
}

}  // namespace dk::cuda
