// DLPack tensors as the C ABI's.
#pragma once

#include <dlpack/dlpack.h>

#include "deltakern/base.h"

namespace dk::python {

// Raises, naming `op` and `name`, if the C ABI has no such rank, dtype or device.
void convert_tensor(const char* op, const char* name, const DLTensor& source, dk_tensor& tensor);

}  // namespace dk::python
