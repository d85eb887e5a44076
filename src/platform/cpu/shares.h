// Runs tasks so that those which run at the same time are far apart in their numbering.
#pragma once

#include "platform/cpu/tasks.h"

namespace dk::cpu {

// Like `run_tasks`, but each thread goes through a share of consecutive tasks, and then helps with
// the others from their far ends. It suits tasks that fill a new tensor in order: threads that
// first touch one huge page together each clear a page, and all but one are thrown away.
void run_tasks_in_shares(const Context& context, int64_t count, size_t scratch_bytes,
                         void (*task)(void*, int64_t, void*), void* data);

template <class Task>
DK_INLINE void run_tasks_in_shares(const Context& context, int64_t count, size_t scratch_bytes,
                                   Task task) {
  run_tasks_in_shares(
      context, count, scratch_bytes,
      [](void* data, int64_t i, void* scratch) { (*static_cast<Task*>(data))(i, scratch); }, &task);
}

}  // namespace dk::cpu
