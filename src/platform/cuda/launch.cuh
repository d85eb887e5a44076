// Starts kernels. Nothing here allocates or synchronises, so launches can be captured in graphs.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/kernel.h"
#include "platform/cuda/ptx.cuh"

namespace dk::cuda {

inline constexpr int64_t kMaxGridX = 0x7fffffff;
inline constexpr int64_t kMaxGridYZ = 65535;

struct Extent {
  // NOLINTNEXTLINE(google-explicit-constructor): a plain number is a one-dimensional extent.
  constexpr Extent(int64_t x, int64_t y = 1, int64_t z = 1) : x(x), y(y), z(z) {}
  int64_t x, y, z;
};

struct LaunchShape {
  Extent grid;  // An empty grid launches nothing.
  Extent block;
  int64_t shared_bytes = 0;
  // From sm_90 on, start while the stream's previous kernel still runs. Every block must then call
  // wait_for_previous_grid() before it writes global memory or relies on what it reads there.
  bool overlap = false;
};

// Whether a grid that overlaps is small enough to be resident beside the kernel before it. Its
// blocks then have time to prefetch.
bool starts_early(const Context& context, const Extent& grid);

// What each device has been told about one kernel.
class KernelSetup {
 public:
  // Fills `config`, which then points to `attribute`. Returns false if the grid is empty.
  bool configure(const void* kernel, const Context& context, const LaunchShape& shape,
                 cudaLaunchConfig_t& config, cudaLaunchAttribute& attribute);

 private:
  static constexpr int kRememberedDevices = 64;
  std::atomic<uint8_t> ptx_version_[kRememberedDevices] = {};  // 0 until the first launch
};

// Throws DK_ERROR_LAUNCH unless `status` is a success.
void check_launch(cudaError_t status);

template <auto kKernel, class... Args>
void launch(const Context& context, const LaunchShape& shape, const Args&... args) {
  static KernelSetup setup;
  cudaLaunchConfig_t config = {};
  cudaLaunchAttribute attribute = {};
  if (setup.configure(reinterpret_cast<const void*>(kKernel), context, shape, config, attribute)) {
    check_launch(cudaLaunchKernelEx(&config, kKernel, args...));
  }
}

}  // namespace dk::cuda
