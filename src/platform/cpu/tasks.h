// Runs a kernel's tasks in parallel, each with scratch memory and with denormals read as zero.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"
#include "core/portable.h"

namespace dk::cpu {

// Larger scratch comes from the workspace.
inline constexpr size_t kMostStackBytes = size_t{256} * 1024;

// The workspace for up to `count` tasks that need at most `scratch_bytes`. It does not depend on
// the thread count, which may change between a plan and its call.
size_t workspace_for(size_t scratch_bytes, int64_t count = INT64_MAX);

// Calls `task(data, i, scratch)` for each i in [0, count). Scratch is aligned to a cache line and
// has any contents.
void run_tasks(const Context& context, int64_t count, size_t scratch_bytes,
               void (*task)(void*, int64_t, void*), void* data);

template <class Task>
DK_INLINE void run_tasks(const Context& context, int64_t count, size_t scratch_bytes, Task task) {
  run_tasks(
      context, count, scratch_bytes,
      [](void* data, int64_t i, void* scratch) { (*static_cast<Task*>(data))(i, scratch); }, &task);
}

// Cuts scratch into arrays that start on cache lines. Without memory, it only adds up their sizes.
template <class T>
struct Arena {
  T* memory = nullptr;
  int64_t used = 0;

  DK_INLINE T* take(int64_t count) {
    T* array = memory == nullptr ? nullptr : memory + used;
    used += round_up<int64_t>(count, 64 / sizeof(T));
    return array;
  }
  DK_INLINE size_t bytes() const { return used * sizeof(T); }
};

}  // namespace dk::cpu
