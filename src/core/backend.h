// Back ends by name, and the one that the process asks for.
#pragma once

#include <array>
#include <optional>

#include "core/kernel.h"

namespace dk {

inline constexpr std::array kBackends = {Backend::kReference, Backend::kCpu, Backend::kCuda,
                                         Backend::kWebGpu};

// No value means "auto": the back ends of the tensors' device.
using BackendRequest = std::optional<Backend>;

constexpr dk_device_type device_type_of(Backend backend) {
  if (backend == Backend::kCuda) return DK_DEVICE_CUDA;
  return backend == Backend::kWebGpu ? DK_DEVICE_WEBGPU : DK_DEVICE_CPU;
}

const char* backend_name(BackendRequest request);

// Takes any letter case. `source` names the argument or variable in the error.
BackendRequest parse_backend(const char* source, const char* name);

// nullptr returns to DELTAKERN_BACKEND, which is then read again.
void request_backend(const char* name);
BackendRequest requested_backend();

// Why this build or machine has no such back end, or nullptr. Defined in abi/platforms.cpp, as the
// core includes no platform.
const char* backend_unavailable(Backend backend);

}  // namespace dk
