// Device memory, for the objects that own some. Ops never allocate. Built only with DK_WITH_CUDA.
#pragma once

#include <cstddef>

namespace dk::cuda {

// `index` is the device. These throw DK_ERROR_MEMORY or DK_ERROR_DEVICE.
void* allocate(int index, size_t bytes);
void clear(int index, void* data, size_t bytes, void* stream);
// Either side may be the host's or another device's.
void copy(int index, void* to, const void* from, size_t bytes, void* stream);
void synchronize(int index, void* stream);

// Waits for the device's work first.
void release(int index, void* data) noexcept;

}  // namespace dk::cuda
