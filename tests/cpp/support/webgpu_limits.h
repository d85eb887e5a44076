// Makes the WebGPU adapter act as a smaller one while it lives.
#pragma once

#include "support/webgpu.h"

namespace dk::test {

class WebGpuLimits {
 public:
  explicit WebGpuLimits(const char* limits) { check_webgpu(dk_webgpu_set_limits(limits)); }
  WebGpuLimits(const WebGpuLimits&) = delete;
  WebGpuLimits& operator=(const WebGpuLimits&) = delete;
  ~WebGpuLimits() { dk_webgpu_set_limits(nullptr); }
};

}  // namespace dk::test
