// What this build has of each platform. No other part of dispatch knows whether CUDA is there.
#pragma once

#include <optional>
#include <string>

#include "core/backend.h"
#include "platform/webgpu/adapters.h"
#include "platform/webgpu/queue.h"

#ifdef DK_WITH_CUDA
#include "platform/cuda/device.h"
#endif

namespace dk::abi {

// Listings ask this before backend_unavailable, so that they start WebGPU only if it is requested.
// nullptr if they may go on.
const char* why_not_started(Backend backend);

// What an available back end runs on.
std::string describe_backend(Backend backend);

// 0 if the back end is unavailable.
int device_count(Backend backend);

// Makes the tensors' device current for a call, if it is a GPU that we can use.
class DeviceScope {
 public:
  explicit DeviceScope(dk_device device) {
    if (device.type == DK_DEVICE_WEBGPU && webgpu::unavailable_reason() == nullptr) {
      call_.emplace(device.index);
    }
#ifdef DK_WITH_CUDA
    if (device.type == DK_DEVICE_CUDA && cuda::unavailable_reason() == nullptr) {
      guard_.emplace(device.index);
    }
#endif
  }

 private:
  std::optional<webgpu::CallScope> call_;
#ifdef DK_WITH_CUDA
  std::optional<cuda::DeviceGuard> guard_;
#endif
};

}  // namespace dk::abi
