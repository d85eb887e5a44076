// Lends Python the library's checkpoint loader.
#include "deltakern/layer.h"

#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "bindings.h"

namespace dk::python {
namespace {

// Its name in torch and its size, for the dtypes that a checkpoint can hold.
std::pair<const char*, size_t> describe_stored(dk_dtype dtype) {
  switch (dtype) {
    case DK_BFLOAT16:
      return {"bfloat16", 2};
    case DK_FLOAT16:
      return {"float16", 2};
    case DK_FLOAT32:
      return {"float32", 4};
    case DK_FLOAT64:
      return {"float64", 8};
    default:  // Codes, whose sign means nothing.
      return {"int32", 4};
  }
}

nb::tuple copy_out(const dk_tensor& dense) {
  auto [dtype, bytes] = describe_stored(dense.dtype);
  nb::list shape;
  for (int axis = 0; axis < dense.ndim; ++axis) {
    shape.append(dense.shape[axis]);
    bytes *= dense.shape[axis];
  }
  const char* data = static_cast<const char*>(dense.data) + dense.byte_offset;
  return nb::make_tuple(dtype, shape, nb::bytearray(data, bytes));
}

dk_layer* load(const nb::bytes& directory, int64_t index) {
  if (std::strlen(directory.c_str()) != directory.size()) {
    raise(DK_ERROR_VALUE, "layer_load: directory: expected a path, got one with a null byte");
  }
  const dk_layer_source source = {
      .struct_size = sizeof(source), .directory = directory.c_str(), .index = index};
  dk_layer* layer = nullptr;
  check([&] {
    const nb::gil_scoped_release unlocked;
    return dk_layer_load(&source, &layer);
  }());
  return layer;
}

nb::tuple read_layer(const nb::bytes& directory, int64_t index) {
  const std::unique_ptr<dk_layer, void (*)(dk_layer*)> layer(load(directory, index),
                                                             dk_layer_destroy);
  dk_layer_config config = {.struct_size = sizeof(config)};
  dk_layer_weights weights = {.struct_size = sizeof(weights)};
  check(dk_layer_get_config(layer.get(), &config));
  check(dk_layer_get_weights(layer.get(), &weights));

  const nb::dict tensors;
  const nb::dict formats;
  const auto add = [&](const std::string& name, const dk_tensor* tensor) {
    if (tensor != nullptr) tensors[name.c_str()] = copy_out(*tensor);
  };
  const auto add_projection = [&](const std::string& name, const dk_projection& part) {
    add(name + ".weight", part.weight);
    add(name + ".scales", part.scales);
    add(name + ".biases", part.biases);
    if (part.bits != 0) formats[name.c_str()] = nb::make_tuple(part.bits, part.group_size);
  };
  add_projection("in_proj_qkv", *weights.in_proj_qkv);
  add_projection("in_proj_z", *weights.in_proj_z);
  add_projection("in_proj_a", *weights.in_proj_a);
  add_projection("in_proj_b", *weights.in_proj_b);
  add_projection("out_proj", *weights.out_proj);
  add("conv1d.weight", weights.conv_weight);
  add("A_log", weights.a_log);
  add("dt_bias", weights.dt_bias);
  add("norm.weight", weights.norm_weight);

  const nb::dict arguments;
  arguments["hidden_size"] = config.hidden_size;
  arguments["key_heads"] = config.key_heads;
  arguments["value_heads"] = config.value_heads;
  arguments["key_dim"] = config.key_dim;
  arguments["value_dim"] = config.value_dim;
  arguments["conv_width"] = config.conv_width;
  arguments["eps"] = *config.eps;
  arguments["quantization"] = formats;
  return nb::make_tuple(arguments, tensors);
}

}  // namespace

void bind_layer(nb::module_& module) { module.def("read_layer", read_layer); }

}  // namespace dk::python
