#include "core/describe.h"

#include <array>

#include "core/error.h"

namespace dk {

std::string describe_dtype(dk_dtype dtype) {
  constexpr std::array kNames = {"float32", "bfloat16", "float16", "float64",
                                 "int32",   "int64",    "bool",    "uint32"};
  if (dtype < DK_FLOAT32 || dtype > DK_UINT32) return concat("unknown dtype ", dtype);
  return kNames[dtype - DK_FLOAT32];
}

std::string describe_device(dk_device device) {
  if (device.type == DK_DEVICE_CPU) return "cpu";
  if (device.type == DK_DEVICE_CUDA) return concat("cuda:", device.index);
  if (device.type == DK_DEVICE_WEBGPU) return concat("webgpu:", device.index);
  return concat("unknown device type ", device.type);
}

std::string describe_list(std::span<const int64_t> values) {
  std::string list;
  for (const int64_t value : values) append_item(list, std::to_string(value));
  return concat('[', list, ']');
}

std::string describe_shape(const dk_tensor& tensor) {
  if (tensor.ndim < 0 || tensor.ndim > DK_MAX_DIMS) return concat("ndim ", tensor.ndim);
  return describe_list({tensor.shape, static_cast<size_t>(tensor.ndim)});
}

std::string describe_text(const char* text) {
  return text == nullptr ? "NULL" : concat('\'', text, '\'');
}

void append_item(std::string& list, const std::string& item) {
  if (!list.empty()) list += ", ";
  list += item;
}

}  // namespace dk
