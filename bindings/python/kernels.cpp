// The kernel tables, and kernels written in Python.
#include <memory>
#include <tuple>
#include <utility>

#include "bindings.h"
#include "call.h"
#include "deltakern/runtime.h"
#include "xla/named_call.h"

namespace dk::python {
namespace {

// Each function takes the call's arguments by name and returns None, or why it did not run.
struct PythonKernel {
  static inline size_t count = 0;  // Of those registered. Needs the GIL.

  nb::object supports;
  nb::object run;
};

// This copy of the library is private to the module, so every call in it is a `Call`.
const char* supports(void* self, const void* /*args*/, const dk_call* /*options*/) {
  if (xla::is_calling()) return "a kernel written in Python cannot take XLA's buffers";
  const nb::gil_scoped_acquire locked;
  Call& call = Call::current();
  try {
    const nb::object reason = static_cast<PythonKernel*>(self)->supports(call.arguments());
    return reason.is_none() ? nullptr : call.keep_text(nb::str(reason).c_str());
  } catch (...) {
    call.keep_exception();
    return nullptr;  // Accepting lets `run` end the call before another kernel writes anything.
  }
}

dk_status run(void* self, const void* /*args*/, const dk_call* /*options*/, const char** message) {
  const nb::gil_scoped_acquire locked;
  Call& call = Call::current();
  if (call.has_exception()) return DK_ERROR_INTERNAL;
  try {
    const nb::object failure = static_cast<PythonKernel*>(self)->run(call.arguments());
    if (failure.is_none()) return DK_OK;
    *message = call.keep_text(nb::str(failure).c_str());
    return DK_ERROR_LAUNCH;
  } catch (...) {
    call.keep_exception();
    return DK_ERROR_INTERNAL;
  }
}

void release(void* self) {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire locked;
  const std::unique_ptr<PythonKernel> kernel(static_cast<PythonKernel*>(self));
  --PythonKernel::count;
}

void register_kernel(const char* op, const char* name, const char* backend, nb::object accepts,
                     nb::object function) {
  auto owned =
      std::make_unique<PythonKernel>(PythonKernel{std::move(accepts), std::move(function)});
  const dk_kernel kernel = {.struct_size = sizeof(dk_kernel),
                            .op = op,
                            .name = name,
                            .backend = backend,
                            .self = owned.get(),
                            .supports = supports,
                            .run = run,
                            .release = release};
  check(dk_register_kernel(&kernel));
  std::ignore = owned.release();
  ++PythonKernel::count;
}

nb::list kernels() {
  nb::list rows;
  for (size_t index = 0; index < dk_kernel_count(); ++index) {
    dk_kernel_info info = {.struct_size = sizeof(dk_kernel_info)};
    check(dk_get_kernel_info(index, &info));
    const nb::object unavailable =
        info.unavailable == nullptr ? nb::none() : nb::object(nb::str(info.unavailable));
    rows.append(nb::make_tuple(info.op, info.name, info.backend, unavailable, info.launches,
                               info.dispatch_ns));
  }
  return rows;
}

}  // namespace

bool has_python_kernels() { return PythonKernel::count != 0; }

void bind_kernels(nb::module_& module) {
  module.def("kernels", kernels);
  module.def("register_kernel", register_kernel);
  module.def("unregister_kernel",
             [](const char* op, const char* name) { check(dk_unregister_kernel(op, name)); });
}

}  // namespace dk::python
