// deltakern._native. python/deltakern/_native.pyi describes it.
#include <cstdint>

#include "bindings.h"
#include "call.h"
#include "common/host.h"
#include "deltakern/mixer.h"
#include "deltakern/runtime.h"

namespace dk::python {
namespace {

nb::list backends() {
  nb::list rows;
  for (size_t index = 0; index < dk_backend_count(); ++index) {
    dk_backend_info info = {.struct_size = sizeof(dk_backend_info)};
    check(dk_get_backend_info(index, &info));
    rows.append(nb::make_tuple(info.name, info.available != 0, info.active != 0, info.reason));
  }
  return rows;
}

const char* get_backend() {
  const char* name = nullptr;
  check(dk_get_backend(&name));
  return name;
}

void advise_huge_pages(uintptr_t address, size_t bytes) {
  bindings::advise_huge_pages(reinterpret_cast<const void*>(address), bytes);
}

int64_t journal_width(int64_t key_heads, int64_t value_heads, int64_t key_dim, int64_t value_dim,
                      bool decay_per_channel) {
  int64_t width = 0;
  check(dk_mixer_journal_width(key_heads, value_heads, key_dim, value_dim,
                               decay_per_channel ? 1 : 0, &width));
  return width;
}

void bind_ops(nb::module_& module) {
  nb::class_<Framework>(module, "Framework")
      .def(nb::init<nb::handle, nb::object, nb::object, nb::object, const char*>(),
           nb::arg("exchange_api").none(), nb::arg("to_capsule"), nb::arg("current_stream"),
           nb::arg("allocate"), nb::arg("thread_library"));
  nb::dict ops;
  module.attr("OPS") = ops;
  for (const bindings::Op& op : bindings::ops()) {
    ops[op.name] = nb::cpp_function(
        [bound = BoundOp(op)](Framework& framework, const nb::tuple& arguments,
                              nb::handle backend) {
          bound.call(framework, {PySequence_Fast_ITEMS(arguments.ptr()), arguments.size()},
                     backend);
          issue_warnings();
        },
        nb::arg(), nb::arg(), nb::arg().none());
  }
  module.def("journal_width", journal_width);
}

void bind_settings(nb::module_& module) {
  module.def("version", dk_version);
  module.def("backends", backends);
  module.def("get_backend", get_backend);
  module.def("set_backend", [](const char* name) { check(dk_set_backend(name)); });
  module.def("reset_backend", [] { check(dk_set_backend(nullptr)); });
  module.def("get_num_threads", dk_get_num_threads);
  module.def("set_num_threads",
             [](int64_t threads) { check(bindings::set_thread_count(threads)); });
  module.def("get_strict", [] { return dk_get_strict() != 0; });
  module.def("set_strict", [](int32_t strict) { check(dk_set_strict(strict)); });
  module.def("get_invariant", get_invariant);
  module.def("set_invariant", set_invariant);
  module.def("get_profiling", [] { return dk_get_profiling() != 0; });
  module.def("set_profiling", [](bool enabled) { dk_set_profiling(enabled ? 1 : 0); });
  module.def("get_explaining", get_explaining);
  module.def("set_explaining", set_explaining);
  module.def("reset_counters", dk_reset_counters);
  module.def("reset_fallbacks", dk_reset_fallbacks);
}

}  // namespace
}  // namespace dk::python

NB_MODULE(_native, module) {
  // The front ends' Framework objects and registered kernels live until the process ends.
  nanobind::set_leak_warnings(false);
  dk::python::collect_warnings();
  dk::python::watch_for_fork();
  dk::python::bind_settings(module);
  dk::python::bind_ops(module);
  dk::python::bind_kernels(module);
  dk::python::bind_layer(module);
  dk::python::bind_webgpu(module);
  dk::python::bind_webgpu_layer(module);
  dk::python::bind_xla(module);
  dk::python::bind_plain_tensors(module);
  dk::python::bind_runner(module);
  module.def("advise_huge_pages", dk::python::advise_huge_pages);
  module.attr("BAD_LENGTHS") = int{DK_FLAG_BAD_LENGTHS};
  module.attr("BAD_SLOT") = int{DK_FLAG_BAD_SLOT};
}
