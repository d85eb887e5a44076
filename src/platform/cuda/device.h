// Host-side facts about CUDA devices. Needs no CUDA header; built only with DK_WITH_CUDA.
#pragma once

#include <string>

namespace dk::cuda {

struct DeviceInfo {
  std::string name;
  int capability = 0;  // 10 * major + minor
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that one block may ask for.
};

// Why no device can be used (no driver, no card), or nullptr. Creates no CUDA context.
const char* unavailable_reason();

int device_count();

// Cached. Throws DK_ERROR_DEVICE if there is no such device.
const DeviceInfo& device_info(int index);

// Makes a device current for a scope. Throws DK_ERROR_DEVICE if there is no such device.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = -1;  // -1 if the device was already current
};

// NVTX ranges.
void push_range(const char* name);
void pop_range();

}  // namespace dk::cuda
