#include "tensor.h"

#include <cstdint>
#include <string>

#include "errors.h"

namespace dk::python {
namespace {

dk_dtype convert_dtype(DLDataType type) {
  if (type.lanes != 1) return 0;
  if (type.code == kDLBfloat && type.bits == 16) return DK_BFLOAT16;
  if (type.code == kDLFloat && type.bits == 32) return DK_FLOAT32;
  if (type.code == kDLFloat && type.bits == 16) return DK_FLOAT16;
  if (type.code == kDLFloat && type.bits == 64) return DK_FLOAT64;
  if (type.code == kDLInt && type.bits == 32) return DK_INT32;
  if (type.code == kDLInt && type.bits == 64) return DK_INT64;
  if (type.code == kDLUInt && type.bits == 32) return DK_UINT32;
  if (type.code == kDLBool && type.bits == 8) return DK_BOOL;
  return 0;
}

std::string describe(DLDataType type) {
  const std::string bits = std::to_string(type.bits);
  if (type.code == kDLInt) return "int" + bits;
  if (type.code == kDLUInt) return "uint" + bits;
  if (type.code == kDLComplex) return "complex" + bits;
  return "another type of " + bits + " bits";
}

}  // namespace

void convert_tensor(const char* op, const char* name, const DLTensor& source, dk_tensor& tensor) {
  const auto expected = [&](const char* what) {
    return std::string(op) + ": " + name + ": expected " + what + ", got ";
  };
  if (source.ndim > DK_MAX_DIMS) {
    raise(DK_ERROR_SHAPE, expected("fewer axes") + std::to_string(source.ndim));
  }
  tensor.dtype = convert_dtype(source.dtype);
  if (tensor.dtype == 0) {
    raise(DK_ERROR_DTYPE,
          expected("float32, bfloat16, float16, float64, int32, int64, uint32 or bool") +
              describe(source.dtype));
  }
  const DLDeviceType device = source.device.device_type;
  if (device == kDLCUDA) {
    tensor.device = {DK_DEVICE_CUDA, source.device.device_id};
  } else if (device == kDLWebGPU) {
    tensor.device = {DK_DEVICE_WEBGPU, source.device.device_id};
  } else if (device == kDLCPU || device == kDLCUDAHost) {
    tensor.device = {DK_DEVICE_CPU, 0};
  } else {
    raise(DK_ERROR_DEVICE,
          expected("a cpu or cuda tensor") + "DLPack device type " + std::to_string(device));
  }
  tensor.data = source.data;
  tensor.byte_offset = static_cast<int64_t>(source.byte_offset);
  tensor.ndim = source.ndim;
  int64_t dense_stride = 1;
  for (int axis = source.ndim - 1; axis >= 0; --axis) {
    tensor.shape[axis] = source.shape[axis];
    tensor.strides[axis] = source.strides != nullptr ? source.strides[axis] : dense_stride;
    dense_stride *= source.shape[axis];
  }
}

}  // namespace dk::python
