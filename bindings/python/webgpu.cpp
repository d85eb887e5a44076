// What deltakern.webgpu needs: deltakern/webgpu.h, views of buffers, and the ops' argument lists.
#include "deltakern/webgpu.h"

#include <dlpack/dlpack.h>

#include <cstdint>
#include <memory>

#include "bindings.h"
#include "common/call.h"

namespace dk::python {
namespace {

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

template <class Action>
void check_unlocked(Action action) {
  check([&] {
    const nb::gil_scoped_release unlocked;
    return action();
  }());
}

nb::list adapters() {
  nb::list rows;
  const int32_t count = dk_webgpu_adapter_count();
  if (count == 0) check(DK_ERROR_DEVICE);
  for (int32_t index = 0; index < count; ++index) {
    dk_webgpu_adapter_info info = {.struct_size = sizeof(info)};
    check(dk_webgpu_get_adapter_info(index, &info));
    rows.append(nb::make_tuple(info.name, info.api, info.kind, info.subgroups != 0, info.f16 != 0,
                               info.buffer_bytes, info.binding_bytes, info.bindings, info.pipelines,
                               info.dispatches, info.submissions));
  }
  return rows;
}

struct View {
  DLManagedTensor managed;  // First, as the capsule points to both.
  int64_t shape[DK_MAX_DIMS], strides[DK_MAX_DIMS];
};

// A DLPack capsule that owns no memory.
nb::capsule make_view(uintptr_t address, int32_t adapter, uint8_t code, uint8_t bits,
                      const nb::tuple& shape, const nb::tuple& strides) {
  if (shape.size() > DK_MAX_DIMS) raise(DK_ERROR_SHAPE, "shape: expected at most 6 axes");
  auto view = std::make_unique<View>();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    view->shape[axis] = nb::cast<int64_t>(shape[axis]);
    view->strides[axis] = nb::cast<int64_t>(strides[axis]);
  }
  view->managed.dl_tensor = {.data = pointer(address),
                             .device = {kDLWebGPU, adapter},
                             .ndim = static_cast<int32_t>(shape.size()),
                             .dtype = {code, bits, 1},
                             .shape = view->shape,
                             .strides = view->strides};
  return {view.release(), "dltensor", [](void* each) noexcept { delete static_cast<View*>(each); }};
}

// Reads an op's arguments only to learn their order, and their defaults in the C ABI.
class Signature final : public bindings::Call {
 public:
  nb::dict defaults;

  const dk_tensor* tensor(const char* name) override { return note(name, nb::none()), nullptr; }
  const double* number(const char* name) override { return note(name, nb::none()), nullptr; }
  int64_t integer(const char* name) override { return note(name, nb::int_(0)), 0; }
  bool flag(const char* name) override { return note(name, nb::bool_(false)), false; }
  int32_t choice(const char* name, std::initializer_list<const char*> values) override {
    return note(name, nb::str(*values.begin())), 0;
  }
  void skip(const char* name) override { note(name, nb::none()); }

 protected:
  void run(const bindings::EntryPoints& /*op*/) override {
    skip("error_flag");
    skip("kernel");
  }

 private:
  void note(const char* name, const nb::object& value) { defaults[name] = value; }
};

nb::dict signatures() {
  nb::dict all;
  for (const bindings::Op& op : bindings::ops()) {
    Signature signature;
    op.read_and_run(signature);
    all[op.name] = signature.defaults;
  }
  return all;
}

}  // namespace

void bind_webgpu(nb::module_& module) {
  module.def("signatures", signatures);
  module.def("webgpu_adapters", adapters);
  module.def("webgpu_view", make_view);
  module.def("webgpu_set_library",
             [](const nb::bytes& path) { check(dk_webgpu_set_library(path.c_str())); });
  module.def("webgpu_set_adapter", [](const char* name) { check(dk_webgpu_set_adapter(name)); });
  module.def("webgpu_reset_adapter", [] { check(dk_webgpu_set_adapter(nullptr)); });
  module.def("webgpu_get_adapter", [] {
    int32_t adapter = 0;
    check(dk_webgpu_get_adapter(&adapter));
    return adapter;
  });
  module.def("webgpu_allocate", [](int32_t adapter, size_t bytes) {
    void* data = nullptr;
    check_unlocked([&] { return dk_webgpu_allocate(adapter, bytes, &data); });
    return reinterpret_cast<uintptr_t>(data);
  });
  module.def("webgpu_free", [](uintptr_t data) { dk_webgpu_free(pointer(data)); });
  const auto bind_copy = [&](const char* name, dk_status (*copy)(void*, const void*, size_t)) {
    module.def(name, [copy](uintptr_t to, uintptr_t from, size_t bytes) {
      check_unlocked([&] { return copy(pointer(to), pointer(from), bytes); });
    });
  };
  bind_copy("webgpu_upload", dk_webgpu_upload);
  bind_copy("webgpu_download", dk_webgpu_download);
  bind_copy("webgpu_copy", dk_webgpu_copy);
  module.def("webgpu_flush", [](int32_t adapter, bool wait) {
    check_unlocked(
        [&] { return wait ? dk_webgpu_synchronize(adapter) : dk_webgpu_flush(adapter); });
  });
}

}  // namespace dk::python
