// What kernels may use of an adapter.
#pragma once

#include <cstdint>

#include "deltakern/base.h"

namespace dk::webgpu {

struct Limits {
  int64_t buffer_bytes = 0;     // maxBufferSize
  int64_t binding_bytes = 0;    // maxStorageBufferBindingSize, and below 2^31
  int64_t bindings = 0;         // maxStorageBuffersPerShaderStage
  int64_t groups = 0;           // maxComputeWorkgroupsPerDimension
  int64_t threads = 0;          // maxComputeInvocationsPerWorkgroup
  int64_t workgroup_bytes = 0;  // maxComputeWorkgroupStorageSize
  int64_t subgroups = 0;        // 0 or 1
  int64_t f16 = 0;              // 0 or 1
};

// The adapter's own, lowered by dk_webgpu_set_limits. Throws if there is no such adapter.
Limits limits_of(dk_device device);

}  // namespace dk::webgpu
