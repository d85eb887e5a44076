#include "platform/cuda/memory.h"

#include <cuda_runtime.h>

#include "core/error.h"
#include "platform/cuda/device.h"

namespace dk::cuda {
namespace {

void check(cudaError_t status, const char* action, int index) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(status == cudaErrorMemoryAllocation ? DK_ERROR_MEMORY : DK_ERROR_DEVICE, "cannot ", action,
       " cuda:", index, ": ", cudaGetErrorString(status));
}

}  // namespace

void* allocate(int index, size_t bytes) {
  const DeviceGuard guard(index);
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocate on", index);
  return data;
}

void clear(int index, void* data, size_t bytes, void* stream) {
  const DeviceGuard guard(index);
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)), "clear memory on",
        index);
}

void copy(int index, void* to, const void* from, size_t bytes, void* stream) {
  const DeviceGuard guard(index);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
        "copy on", index);
}

void synchronize(int index, void* stream) {
  const DeviceGuard guard(index);
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "wait for", index);
}

void release(int index, void* data) noexcept {
  try {
    const DeviceGuard guard(index);
    check(cudaFree(data), "free memory on", index);
  } catch (...) {  // The device is lost, or the process is ending.
  }
}

}  // namespace dk::cuda
