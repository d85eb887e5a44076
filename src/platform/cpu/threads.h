// Runs independent tasks on the caller's thread pool, or on the library's own.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "core/portable.h"

namespace dk::cpu {

// The size of the library's own pool. 0 returns to DELTAKERN_NUM_THREADS, or to one per core.
// A malformed DELTAKERN_NUM_THREADS makes each function below that needs it throw Error.
void set_own_thread_count(int64_t threads);
int64_t own_thread_count();

int64_t thread_count(const Context& context);

// Calls `task(data, i)` for each i in [0, count). Tasks must not throw.
void parallel_for(const Context& context, int64_t count, void (*task)(void*, int64_t), void* data);

template <class Task>
DK_INLINE void parallel_for(const Context& context, int64_t count, Task task) {
  parallel_for(
      context, count, [](void* data, int64_t i) { (*static_cast<Task*>(data))(i); }, &task);
}

}  // namespace dk::cpu
