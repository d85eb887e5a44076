// The `unavailable` of kernels in sm90_*.cu files.
#pragma once

#include "deltakern/base.h"
#include "platform/cuda/device.h"

namespace dk::cuda {

inline const char* needs_hopper(dk_device device) {
  return device_info(device.index).capability == 90 ? nullptr : "it needs an sm_90 card";
}

}  // namespace dk::cuda
