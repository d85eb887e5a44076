#include "abi/platforms.h"

#include "core/describe.h"
#include "core/error.h"
#include "core/profile.h"
#include "platform/cpu/threads.h"

namespace dk {
namespace {

#ifdef DK_WITH_CUDA
const char* cuda_unavailable() { return cuda::unavailable_reason(); }

int cuda_device_count() { return cuda::device_count(); }

std::string describe_cuda_devices() {
  std::string devices;
  for (int index = 0; index < cuda::device_count(); ++index) {
    const cuda::DeviceInfo& info = cuda::device_info(index);
    append_item(devices, concat(info.name, " (sm_", info.capability, ")"));
  }
  return devices;
}
#else
const char* cuda_unavailable() { return "this build has no CUDA kernels"; }
int cuda_device_count() { return 0; }
std::string describe_cuda_devices() { return {}; }
#endif

}  // namespace

const char* backend_unavailable(Backend backend) {
  if (backend == Backend::kCuda) return cuda_unavailable();
  return backend == Backend::kWebGpu ? webgpu::unavailable_reason() : nullptr;
}

void begin_profiler_range([[maybe_unused]] const char* op, [[maybe_unused]] const char* kernel) {
#ifdef DK_WITH_CUDA
  cuda::push_range(std::string(op).append("/").append(kernel).c_str());
#endif
}

void end_profiler_range() {
#ifdef DK_WITH_CUDA
  cuda::pop_range();
#endif
}

namespace abi {

const char* why_not_started(Backend backend) {
  const bool waits = backend == Backend::kWebGpu && requested_backend() != backend;
  return waits ? webgpu::idle_reason() : nullptr;
}

std::string describe_backend(Backend backend) {
  if (backend == Backend::kWebGpu) return webgpu::describe_adapters();
  if (backend == Backend::kCuda) return describe_cuda_devices();
  if (backend == Backend::kReference) return "float64 on the host";
  const int64_t threads = cpu::own_thread_count();
  return concat("SIMD on the host, ", threads, threads == 1 ? " thread" : " threads");
}

int device_count(Backend backend) {
  if (backend_unavailable(backend) != nullptr) return 0;
  if (backend == Backend::kWebGpu) return static_cast<int>(webgpu::adapters().size());
  return backend == Backend::kCuda ? cuda_device_count() : 1;
}

}  // namespace abi
}  // namespace dk
