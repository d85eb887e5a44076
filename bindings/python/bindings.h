// The parts of the module that have files of their own.
#pragma once

#include "errors.h"

namespace dk::python {

void bind_kernels(nb::module_& module);
void bind_layer(nb::module_& module);
void bind_plain_tensors(nb::module_& module);
void bind_runner(nb::module_& module);
void bind_webgpu(nb::module_& module);
void bind_webgpu_layer(nb::module_& module);
void bind_xla(nb::module_& module);

}  // namespace dk::python
