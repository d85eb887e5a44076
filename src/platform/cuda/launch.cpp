#include "platform/cuda/launch.cuh"

#include "core/error.h"
#include "platform/cuda/device.h"

namespace dk::cuda {
namespace {

// Lets the kernel use all the shared memory there is. Returns the architecture it was written for.
uint8_t prepare(const void* kernel, int device) {
  cudaFuncAttributes attributes = {};
  check_launch(cudaFuncGetAttributes(&attributes, kernel));
  const int room = device_info(device).shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  check_launch(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room));
  return static_cast<uint8_t>(attributes.ptxVersion);
}

dim3 to_dim3(const Extent& extent) {
  return {static_cast<unsigned>(extent.x), static_cast<unsigned>(extent.y),
          static_cast<unsigned>(extent.z)};
}

}  // namespace

bool starts_early(const Context& context, const Extent& grid) {
  constexpr int64_t kBlocksPerMultiprocessor = 4;
  return grid.x * grid.y * grid.z <=
         kBlocksPerMultiprocessor * device_info(context.device.index).multiprocessors;
}

void check_launch(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next CUDA call would report it again.
  fail(DK_ERROR_LAUNCH, "the CUDA launch failed: ", cudaGetErrorString(status));
}

bool KernelSetup::configure(const void* kernel, const Context& context, const LaunchShape& shape,
                            cudaLaunchConfig_t& config, cudaLaunchAttribute& attribute) {
  const Extent& grid = shape.grid;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return false;
  if (grid.x > kMaxGridX || grid.y > kMaxGridYZ || grid.z > kMaxGridYZ) {
    fail(DK_ERROR_UNSUPPORTED, "a grid of ", grid.x, " x ", grid.y, " x ", grid.z,
         " blocks is more than CUDA allows");
  }

  const int device = context.device.index;
  const bool remembered = device < kRememberedDevices;
  uint8_t ptx_version = remembered ? ptx_version_[device].load(std::memory_order_acquire) : 0;
  if (ptx_version == 0) {
    ptx_version = prepare(kernel, device);
    if (remembered) ptx_version_[device].store(ptx_version, std::memory_order_release);
  }

  config.gridDim = to_dim3(grid);
  config.blockDim = to_dim3(shape.block);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  // Code built for older cards cannot wait for the previous kernel, even on a new card.
  if (shape.overlap && ptx_version >= 90) {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    config.attrs = &attribute;
    config.numAttrs = 1;
  }
  return true;
}

}  // namespace dk::cuda
