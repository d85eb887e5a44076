// The XLA FFI handlers. One for each platform serves every op.
//
// A custom call's attributes are the op's arguments by name. An int32 attribute stands for a
// tensor, and is its position among the operands and then the results. On CUDA, "workspace" is one.
#pragma once

namespace dk::xla {

// Each is an XLA_FFI_Handler.
void* cpu_handler();
void* cuda_handler();

}  // namespace dk::xla
