// Runs tasks so that each thread has consecutive ones, far from those of the other threads.
#pragma once

#include "platform/cpu/tasks.h"

namespace dk::cpu {

inline constexpr int64_t kNoTask = -1;

struct SharedTask {
  int64_t index;
  int64_t likely_next;  // On this thread, for prefetching; or kNoTask.
  void* scratch;
};

// Like `run_tasks`, but each thread goes through a share of consecutive tasks, and then helps with
// the others from their far ends. That also suits tasks that fill a new tensor in order: threads
// that first touch one huge page together each clear a page, and all but one are thrown away.
void run_tasks_in_shares(const Context& context, int64_t count, size_t scratch_bytes,
                         void (*task)(void*, SharedTask), void* data);

template <class Task>
DK_INLINE void run_tasks_in_shares(const Context& context, int64_t count, size_t scratch_bytes,
                                   Task task) {
  run_tasks_in_shares(
      context, count, scratch_bytes,
      [](void* data, SharedTask shared) { (*static_cast<Task*>(data))(shared); }, &task);
}

}  // namespace dk::cpu
