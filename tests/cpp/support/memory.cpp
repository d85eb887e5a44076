#include "support/memory.h"

#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#include "support/cuda.h"
#include "support/webgpu.h"

// The emulator's memory is the host's.
#if defined(DK_WITH_CUDA) && !defined(DK_CUDA_EMULATED)
#define DK_TEST_GPU
#endif

namespace dk::test {
namespace {

constexpr size_t kLargeBytes = size_t{256} << 20U;

void* allocate_on_host(size_t bytes) {
  void* data = nullptr;
  if (bytes < kLargeBytes) {
    if (posix_memalign(&data, DK_WORKSPACE_ALIGNMENT, bytes) != 0) throw std::bad_alloc();
    return data;
  }
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_NOHUGEPAGE
  madvise(data, bytes, MADV_NOHUGEPAGE);  // Or one touched byte would commit 2 MiB.
#endif
  return data;
}

void free_on_host(void* data, size_t bytes) {
  if (bytes < kLargeBytes) {
    free(data);
  } else {
    munmap(data, bytes);
  }
}

#ifdef DK_TEST_GPU
// cudaMalloc and cudaFree cost more than most cases, so small blocks are reused at their own size.
class CudaBlocks {
 public:
  void* allocate(int device, size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (auto spare = spare_.extract({device, bytes})) {
      spare_bytes_ -= bytes;
      return spare.mapped();
    }
    int current = 0;
    void* data = nullptr;
    DK_TEST_CUDA(cudaGetDevice(&current));
    DK_TEST_CUDA(cudaSetDevice(device));
    // Other shards of this program may hold large blocks for a moment.
    cudaError_t error = cudaMalloc(&data, bytes);
    for (int tries = 0; error == cudaErrorMemoryAllocation && tries < 300; ++tries) {
      cudaGetLastError();
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      error = cudaMalloc(&data, bytes);
    }
    check_cuda(error, "cudaMalloc");
    DK_TEST_CUDA(cudaSetDevice(current));
    return data;
  }

  void release(int device, size_t bytes, void* data) {
    const std::lock_guard lock(mutex_);
    if (spare_bytes_ + bytes > kMostSpareBytes) {
      cudaFree(data);
      return;
    }
    spare_.insert({{device, bytes}, data});
    spare_bytes_ += bytes;
  }

 private:
  static constexpr size_t kMostSpareBytes = size_t{512} << 20U;

  std::mutex mutex_;
  std::multimap<std::pair<int, size_t>, void*> spare_;
  size_t spare_bytes_ = 0;
};

CudaBlocks& cuda_blocks() {
  static CudaBlocks blocks;
  return blocks;
}

void copy_with_cuda(std::byte* to, size_t to_pitch, const std::byte* from, size_t from_pitch,
                    size_t width, size_t rows, cudaMemcpyKind kind) {
  constexpr size_t kLargestPitch = size_t{1} << 30U;
  if (rows > 1 && to_pitch < kLargestPitch && from_pitch < kLargestPitch) {
    DK_TEST_CUDA(cudaMemcpy2D(to, to_pitch, from, from_pitch, width, rows, kind));
    return;
  }
  for (size_t row = 0; row < rows; ++row) {
    DK_TEST_CUDA(cudaMemcpy(to + row * to_pitch, from + row * from_pitch, width, kind));
  }
}
#endif

}  // namespace

Memory::Memory(dk_device device, size_t bytes) : device_(device), bytes_(bytes) {
  if (bytes == 0) return;
  if (device.type == DK_DEVICE_WEBGPU) {
    void* data = nullptr;
    check_webgpu(dk_webgpu_allocate(device.index, bytes, &data));
    data_ = static_cast<std::byte*>(data);
    return;
  }
#ifdef DK_TEST_GPU
  if (device.type == DK_DEVICE_CUDA) {
    data_ = static_cast<std::byte*>(cuda_blocks().allocate(device.index, bytes));
    return;
  }
#endif
  data_ = static_cast<std::byte*>(allocate_on_host(bytes));
}

Memory::~Memory() {
  if (data_ == nullptr) return;
  if (device_.type == DK_DEVICE_WEBGPU) {
    dk_webgpu_free(data_);
    return;
  }
#ifdef DK_TEST_GPU
  if (device_.type == DK_DEVICE_CUDA) {
    cuda_blocks().release(device_.index, bytes_, data_);
    return;
  }
#endif
  free_on_host(data_, bytes_);
}

void Memory::poison() const {
  if (data_ == nullptr) return;
  if (device_.type == DK_DEVICE_WEBGPU) {
    return check_webgpu(dk_webgpu_upload(data_, std::vector(bytes_, kPoison).data(), bytes_));
  }
#ifdef DK_TEST_GPU
  if (device_.type == DK_DEVICE_CUDA) {
    DK_TEST_CUDA(cudaMemset(data_, kPoison, bytes_));
    return;
  }
#endif
  memset(data_, kPoison, bytes_);
}

void Memory::copy(Direction direction, void* host, size_t offset, size_t width, size_t rows,
                  size_t pitch) const {
  if (width == 0) return;
  const bool up = direction == Direction::kUpload;
  std::byte* to = up ? data_ + offset : static_cast<std::byte*>(host);
  const std::byte* from = up ? static_cast<std::byte*>(host) : data_ + offset;
  const size_t to_pitch = up ? pitch : width;
  const size_t from_pitch = up ? width : pitch;
#ifdef DK_TEST_GPU
  if (device_.type == DK_DEVICE_CUDA) {
    copy_with_cuda(to, to_pitch, from, from_pitch, width, rows,
                   up ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost);
    return;
  }
#endif
  for (size_t row = 0; row < rows; ++row) {
    if (device_.type == DK_DEVICE_WEBGPU) {
      const auto transfer = up ? dk_webgpu_upload : dk_webgpu_download;
      check_webgpu(transfer(to + row * to_pitch, from + row * from_pitch, width));
    } else {
      memcpy(to + row * to_pitch, from + row * from_pitch, width);
    }
  }
}

bool can_hold(dk_device device, size_t bytes) {
  if (device.type == DK_DEVICE_WEBGPU) {
    return bytes <= static_cast<size_t>(webgpu_info().binding_bytes);
  }
#ifdef DK_TEST_GPU
  if (device.type == DK_DEVICE_CUDA) {
    size_t unused = 0;
    size_t total = 0;
    DK_TEST_CUDA(cudaMemGetInfo(&unused, &total));
    return bytes <= total;
  }
#endif
  return true;
}

void synchronize(dk_device device) {
  if (device.type == DK_DEVICE_WEBGPU) check_webgpu(dk_webgpu_synchronize(device.index));
#ifdef DK_TEST_GPU
  if (device.type != DK_DEVICE_CUDA) return;
  int current = 0;
  DK_TEST_CUDA(cudaGetDevice(&current));
  DK_TEST_CUDA(cudaSetDevice(device.index));
  DK_TEST_CUDA(cudaDeviceSynchronize());
  DK_TEST_CUDA(cudaSetDevice(current));
#endif
}

}  // namespace dk::test
