// Statuses and warnings of the C ABI as Python exceptions and warnings.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "deltakern/base.h"

namespace dk::python {

namespace nb = nanobind;

[[noreturn]] void raise(dk_status status, const std::string& message);

inline void check(dk_status status) {
  if (status != DK_OK) raise(status, dk_last_error());
}

// Takes the result of a function of Python's C API.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// The library warns in the middle of a call, where Python cannot run or raise. Its warnings wait
// for `issue_warnings` on the same thread.
void collect_warnings();
void issue_warnings();

}  // namespace dk::python
