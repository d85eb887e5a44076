// A software adapter takes seconds to build a large shader, so rows give it few and short ones.
#pragma once

#include "core/kernel.h"
#include "platform/webgpu/adapters.h"
#include "platform/webgpu/launch.h"

namespace dk::webgpu {

inline bool is_software(const Context& context) {
  const auto held = lock();
  return adapter_at(context.device.index).kind == DK_WEBGPU_SOFTWARE;
}

// For the hot tensors of a tuned row. A software adapter compiles them in only for the row's most
// `usual` call, and that is how the tests reach those builds without a GPU.
inline Access tuned_access(const Context& context, bool usual) {
  return !usual && is_software(context) ? Access::kAny : Access::kFixed;
}

}  // namespace dk::webgpu
