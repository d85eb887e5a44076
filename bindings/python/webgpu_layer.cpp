// The layer and state objects on a WebGPU adapter, as capsules that own them.
#include <cstdint>

#include "bindings.h"
#include "deltakern/layer.h"
#include "tensor.h"

namespace dk::python {
namespace {

const dk_layer* layer_of(const nb::capsule& layer) {
  return static_cast<const dk_layer*>(layer.data("dk_layer"));
}

dk_state* state_of(const nb::capsule& state) {
  return static_cast<dk_state*>(state.data("dk_state"));
}

dk_tensor tensor_of(const char* name, const nb::capsule& view) {
  dk_tensor tensor = {};
  convert_tensor("layer_forward", name,
                 static_cast<DLManagedTensor*>(view.data("dltensor"))->dl_tensor, tensor);
  return tensor;
}

nb::capsule load_layer(const nb::bytes& directory, int64_t index, int32_t adapter) {
  const dk_layer_source source = {.struct_size = sizeof(source),
                                  .directory = directory.c_str(),
                                  .index = index,
                                  .device = {DK_DEVICE_WEBGPU, adapter}};
  dk_layer* layer = nullptr;
  check(dk_layer_load(&source, &layer));
  return {layer, "dk_layer",
          [](void* each) noexcept { dk_layer_destroy(static_cast<dk_layer*>(each)); }};
}

nb::capsule make_state(const nb::capsule& layer, int64_t batch) {
  dk_state_config config = {.struct_size = sizeof(config)};
  check(dk_layer_get_state_config(layer_of(layer), &config));
  config.batch = batch;
  dk_state* state = nullptr;
  check(dk_state_create(&config, &state));
  return {state, "dk_state",
          [](void* each) noexcept { dk_state_destroy(static_cast<dk_state*>(each)); }};
}

// It keeps the GIL, which is what keeps two threads from changing one state.
void forward(const nb::capsule& layer, const nb::capsule& state, const nb::capsule& x,
             const nb::capsule& y) {
  const dk_tensor input = tensor_of("x", x);
  const dk_tensor output = tensor_of("out", y);
  const dk_layer_args args = {.struct_size = sizeof(args), .x = &input, .y = &output};
  const dk_call call = {.struct_size = sizeof(call), .backend = "webgpu"};
  check(dk_layer_forward(layer_of(layer), state_of(state), &args, &call));
  issue_warnings();
}

}  // namespace

void bind_webgpu_layer(nb::module_& module) {
  module.def("webgpu_load_layer", load_layer);
  module.def("webgpu_make_state", make_state);
  module.def("webgpu_forward", forward);
  module.def("webgpu_reset_state",
             [](const nb::capsule& state) { check(dk_state_reset(state_of(state), nullptr)); });
  module.def("webgpu_copy_state", [](const nb::capsule& to, const nb::capsule& from) {
    check(dk_state_copy(state_of(to), state_of(from), nullptr));
  });
  module.def("webgpu_state_offset", [](const nb::capsule& state) {
    int64_t offset = 0;
    check(dk_state_get_offset(state_of(state), &offset));
    return offset;
  });
}

}  // namespace dk::python
