// The WebGPU adapter that tests run on. They start the back end only if DELTAKERN_WEBGPU_ADAPTER
// names one, so other runs never load a Vulkan driver.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "deltakern/webgpu.h"

namespace dk::test {

inline void check_webgpu(dk_status status) {
  if (status != DK_OK) throw std::runtime_error(dk_last_error());
}

// An adapter that was named and is missing is a failure, not a reason to skip.
inline int32_t webgpu_adapter() {
  static const int32_t kAdapter = [] {
    int32_t adapter = -1;
    const char* choice = std::getenv("DELTAKERN_WEBGPU_ADAPTER");
    if (choice != nullptr && *choice != 0) check_webgpu(dk_webgpu_get_adapter(&adapter));
    return adapter;
  }();
  return kAdapter;
}

// Empty if WebGPU is to be tested.
inline std::string why_no_webgpu() {
  return webgpu_adapter() < 0 ? "DELTAKERN_WEBGPU_ADAPTER names no adapter to test" : "";
}

inline dk_webgpu_adapter_info webgpu_info() {
  dk_webgpu_adapter_info info = {.struct_size = sizeof(info)};
  check_webgpu(dk_webgpu_get_adapter_info(webgpu_adapter(), &info));
  return info;
}

}  // namespace dk::test
