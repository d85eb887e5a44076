#include "errors.h"

#include <cstdio>
#include <utility>
#include <vector>

#include "deltakern/runtime.h"
#include "xla/named_call.h"

namespace dk::python {
namespace {

std::vector<std::string>& waiting_warnings() {
  thread_local std::vector<std::string> messages;
  return messages;
}

nb::object from_errors_module(const char* name) {
  return nb::module_::import_("deltakern._errors").attr(name);
}

nb::object exception_type(dk_status status) {
  switch (status) {
    case DK_ERROR_SHAPE:
    case DK_ERROR_VALUE:
      return nb::borrow(PyExc_ValueError);
    case DK_ERROR_DTYPE:
      return nb::borrow(PyExc_TypeError);
    case DK_ERROR_MEMORY:
      return nb::borrow(PyExc_MemoryError);
    case DK_ERROR_UNSUPPORTED:
      return from_errors_module("UnsupportedError");
    case DK_ERROR_FALLBACK:
      return from_errors_module("FallbackError");
    case DK_ERROR_LAUNCH:
      return from_errors_module("LaunchError");
    default:
      return nb::borrow(PyExc_RuntimeError);
  }
}

}  // namespace

void raise(dk_status status, const std::string& message) {
  const nb::object type = exception_type(status);
  PyErr_Format(type.ptr(), "%s", message.c_str());
  throw nb::python_error();
}

void collect_warnings() {
  dk_set_warning_handler(
      [](void* /*self*/, const char* message) {
        if (xla::is_calling()) {  // No Python follows on XLA's threads.
          static_cast<void>(std::fprintf(stderr, "deltakern: warning: %s\n", message));
        } else {
          waiting_warnings().emplace_back(message);
        }
      },
      nullptr);
}

void issue_warnings() {
  if (waiting_warnings().empty()) return;
  for (const std::string& message : std::exchange(waiting_warnings(), {})) {
    from_errors_module("warn_fallback")(message.c_str());
  }
}

}  // namespace dk::python
