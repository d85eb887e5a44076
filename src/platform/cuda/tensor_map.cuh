// Describes a token tensor to TMA. tests/emulator has a stand-in.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "core/error.h"
#include "platform/cuda/box.h"

namespace dk::cuda {

using TensorMap = CUtensorMap;

// Driver functions are looked up at run time, so that nothing links libcuda.
template <class Function>
Function* find_driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  if (function == nullptr) fail(DK_ERROR_LAUNCH, "the driver has no ", name);
  return reinterpret_cast<Function*>(function);
}

// The runtime gives a new thread its context lazily, but the driver needs it at once.
inline void ensure_context() {
  static const auto kGetContext =
      find_driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  kGetContext(&context);
  int device = 0;
  if (context == nullptr && cudaGetDevice(&device) == cudaSuccess) cudaSetDevice(device);
}

// Call ensure_context() first. Throws DK_ERROR_LAUNCH.
inline TensorMap make_tensor_map(const BoxedTensor& tensor) {
  static const auto kEncode =
      find_driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  cuuint64_t sizes[4];
  cuuint64_t byte_strides[3];
  for (int i = 0; i < 4; ++i) sizes[i] = tensor.size[3 - i];
  const int64_t size = size_of(tensor.view.dtype);
  for (int i = 0; i < 3; ++i) {  // An axis of size 1 has stride 0, which the driver may refuse.
    byte_strides[i] = greater<int64_t>(size * tensor.view.stride[2 - i], 16);
  }
  const auto type = size == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const cuuint32_t box[4] = {static_cast<cuuint32_t>(128 / size), 1,
                             static_cast<cuuint32_t>(tensor.box_tokens), 1};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  TensorMap map;
  const CUresult result =
      kEncode(&map, type, 4, tensor.view.data, sizes, byte_strides, box, steps,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) fail(DK_ERROR_LAUNCH, "cuTensorMapEncodeTiled gave error ", result);
  return map;
}

}  // namespace dk::cuda
