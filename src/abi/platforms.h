// What this build has of each platform. No other part of dispatch knows whether CUDA is there.
#pragma once

#include <optional>
#include <string>

#include "core/backend.h"

#ifdef DK_WITH_CUDA
#include "platform/cuda/device.h"
#endif

namespace dk::abi {

// What an available back end runs on.
std::string describe_backend(Backend backend);

// 0 if the back end is unavailable.
int device_count(Backend backend);

// Makes the tensors' device current for a scope, if it is a CUDA device that we can use.
class DeviceScope {
 public:
  explicit DeviceScope([[maybe_unused]] dk_device device) {
#ifdef DK_WITH_CUDA
    if (device.type == DK_DEVICE_CUDA && cuda::unavailable_reason() == nullptr) {
      guard_.emplace(device.index);
    }
#endif
  }

#ifdef DK_WITH_CUDA
 private:
  std::optional<cuda::DeviceGuard> guard_;
#endif
};

}  // namespace dk::abi
