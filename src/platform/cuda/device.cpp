#include "platform/cuda/device.h"

#include <cuda_runtime.h>

#include <mutex>
#include <vector>

#include "core/error.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define DK_WITH_NVTX
#endif

namespace dk::cuda {
namespace {

struct Census {
  int count = 0;
  std::string reason;
};

Census take_census() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return {0, "no NVIDIA driver was found"};
  }
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) {
    cudaGetLastError();
    return {0, cudaGetErrorString(status)};
  }
  return {count, count == 0 ? "no CUDA device was found" : ""};
}

const Census& census() {
  static const Census result = take_census();
  return result;
}

void require_device(int index) {
  if (index >= 0 && index < device_count()) return;
  if (device_count() == 0) {
    fail(DK_ERROR_DEVICE, "cannot use cuda:", index, ": ", unavailable_reason());
  }
  fail(DK_ERROR_DEVICE, "there is no cuda:", index, "; the last is cuda:", device_count() - 1);
}

void check(cudaError_t status, int index) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(DK_ERROR_DEVICE, "cannot use cuda:", index, ": ", cudaGetErrorString(status));
}

}  // namespace

const char* unavailable_reason() { return census().count > 0 ? nullptr : census().reason.c_str(); }

int device_count() { return census().count; }

const DeviceInfo& device_info(int index) {
  struct Entry {
    std::once_flag once;
    cudaError_t status = cudaSuccess;
    DeviceInfo info;
  };
  require_device(index);
  static std::vector<Entry> entries(device_count());
  Entry& entry = entries[index];
  std::call_once(entry.once, [&] {
    cudaDeviceProp properties = {};
    entry.status = cudaGetDeviceProperties(&properties, index);
    entry.info = {.name = properties.name,
                  .capability = 10 * properties.major + properties.minor,
                  .multiprocessors = properties.multiProcessorCount,
                  .shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin)};
  });
  check(entry.status, index);
  return entry.info;
}

DeviceGuard::DeviceGuard(int index) {
  require_device(index);
  int current = 0;
  check(cudaGetDevice(&current), index);
  if (current == index) return;
  check(cudaSetDevice(index), index);
  previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

void push_range([[maybe_unused]] const char* name) {
#ifdef DK_WITH_NVTX
  nvtxRangePushA(name);
#endif
}

void pop_range() {
#ifdef DK_WITH_NVTX
  nvtxRangePop();
#endif
}

}  // namespace dk::cuda
