#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda_runtime.h"

struct CUgraph_st {  // NOLINT(readability-identifier-naming)
  std::vector<std::function<void()>> steps;
};

struct CUstream_st {  // NOLINT(readability-identifier-naming)
  cudaGraph_t capture = nullptr;
};

#include "faults.h"

namespace {

constexpr int kDefaultSharedBytes = 48 << 10;
constexpr int kMaxSharedBytes = 227 << 10;
constexpr size_t kDeviceBytes = size_t{80} << 30U;

// Set only while no other thread calls.
int launches_left = -1;
int allocations_left = -1;

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t refuse(cudaError_t error) { return last_error = error; }

cudaError_t submit(cudaStream_t stream, const std::function<void()>& step) {
  if (stream != nullptr && stream->capture != nullptr) {
    stream->capture->steps.push_back(step);
  } else {
    step();
  }
  return cudaSuccess;
}

// Returns the dynamic shared memory that a kernel may ask for. A positive `bytes` sets it first.
int shared_limit(const void* kernel, int bytes = 0) {
  static std::mutex mutex;
  static std::map<const void*, int> limits;
  const std::scoped_lock lock(mutex);
  int& limit = limits.try_emplace(kernel, kDefaultSharedBytes).first->second;
  if (bytes > 0) limit = bytes;
  return limit;
}

bool is_within(dim3 size, dim3 limit) {
  return size.x - 1 < limit.x && size.y - 1 < limit.y && size.z - 1 < limit.z;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    default:
      return "invalid argument";
  }
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const char* text = std::getenv("DELTAKERN_EMULATOR_SMS");
  const int multiprocessors =
      text == nullptr ? 0 : static_cast<int>(std::strtol(text, nullptr, 10));
  *properties = {"Emulated GPU", 9, 0, multiprocessors > 0 ? multiprocessors : 132,
                 kMaxSharedBytes};
  return cudaSetDevice(device);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : refuse(cudaErrorInvalidDevice);
}

cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream == nullptr || stream->capture != nullptr) return refuse(cudaErrorInvalidValue);
  stream->capture = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (stream == nullptr || stream->capture == nullptr) return refuse(cudaErrorInvalidValue);
  *graph = std::exchange(stream->capture, nullptr);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* replay, cudaGraph_t graph, uint64_t /*flags*/) {
  *replay = new CUgraph_st(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t replay, cudaStream_t stream) {
  for (const auto& step : replay->steps) submit(stream, step);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t replay) { return cudaGraphDestroy(replay); }

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (allocations_left == 0 || bytes > kDeviceBytes) return refuse(cudaErrorMemoryAllocation);
  if (allocations_left > 0) --allocations_left;
  return posix_memalign(pointer, 256, bytes) == 0 ? cudaSuccess : refuse(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* pointer) {
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return bytes == 0 ? cudaSuccess : submit(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return bytes == 0 ? cudaSuccess : submit(stream, [=] { std::memset(to, value, bytes); });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {.sharedSizeBytes = 0, .ptxVersion = 90};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute /*attribute*/, int value) {
  if (value > kMaxSharedBytes) return refuse(cudaErrorInvalidValue);
  shared_limit(kernel, value);
  return cudaSuccess;
}

void dk::emulator::fail_launches_after(int launches) { launches_left = launches; }

void dk::emulator::fail_allocations_after(int allocations) { allocations_left = allocations; }

cudaError_t dk::emulator::launch(const cudaLaunchConfig_t& config, const void* kernel,
                                 const std::function<void()>& call) {
  if (launches_left == 0) return refuse(cudaErrorInvalidValue);
  if (launches_left > 0) --launches_left;
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  const size_t shared_bytes = config.dynamicSmemBytes;
  // A block's layers along z stand for the blocks of a cluster.
  if (!is_within(grid, {0x7fffffff, 65535, 65535}) || !is_within(block, {1024, 1024, 8}) ||
      block.x * block.y > 1024) {
    return refuse(cudaErrorInvalidConfiguration);
  }
  if (std::cmp_greater(shared_bytes / block.z, shared_limit(kernel)))
    return refuse(cudaErrorInvalidValue);
  return submit(config.stream, [=] { run_grid(grid, block, shared_bytes, call); });
}
