// Resident buffers. Each has a range of addresses that no memory backs and none has had before, so
// tensors, views and overlap checks treat it like any other memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "platform/webgpu/queue.h"

namespace dk::webgpu {

// Zeroed, and aligned to DK_WORKSPACE_ALIGNMENT. nullptr for 0 bytes.
void* allocate(int index, size_t bytes);
// Work that was launched before still runs. Throws unless `data` is a buffer's start, or nullptr.
void release(void* data);
// For destructors. A forked child keeps what it cannot release.
void release_quietly(void* data) noexcept;

// These take any part of a buffer, in the order of the launches. Only `download` waits for the GPU,
// and whatever does not lie on 4-byte boundaries.
void upload(void* target, const void* host, size_t bytes);
void download(void* host, const void* source, size_t bytes);
void copy(void* target, const void* source, size_t bytes);
void clear(void* target, size_t bytes);

struct Buffer {
  int index;
  Queue* queue;
  Handle handle;
  uintptr_t address;
  size_t bytes;
  int64_t last_batch = 0;  // Queue::batch when a command last used it.
};

// The buffer that holds the addresses. Needs the lock. `name` is the argument's, for the error.
Buffer& find_buffer(const char* name, uintptr_t begin, size_t bytes);

}  // namespace dk::webgpu
