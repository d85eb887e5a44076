// An open adapter: the commands that wait for submission, and what is built once for it.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "platform/webgpu/driver.h"

namespace dk::webgpu {

// All use needs the back end's lock. A queue is never destroyed.
struct Queue {
  Driver* driver;
  Handle blanks[2];  // Bound in place of absent tensors: those that are read, and the writable.
  std::vector<Command> pending;
  int64_t batch = 1;  // Counts up when `pending` is submitted.
  int64_t submissions = 0;
  int64_t dispatches = 0;
  std::unordered_map<std::string, Handle> pipelines;
  std::unordered_map<std::string, Handle> bindings;  // They keep their buffers alive.

  // Both submit what is pending. If memory runs out, it stays pending: those calls have succeeded.
  void flush();
  void read(const Handle& buffer, uint64_t offset, void* host, size_t bytes);
};

// Opens the adapter on first use. With `reopen`, also if its device was lost.
Queue& queue_of(int index, bool reopen = false);

// nullptr if the adapter was never opened.
Queue* find_queue(int index);

// Submits what is pending, and with `wait` returns when all of it has run.
void flush(int index, bool wait);

// Holds the lock for one call. The launches of a call that throws are dropped, and those of several
// calls are submitted together.
class CallScope {
 public:
  explicit CallScope(int index);
  ~CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

 private:
  std::unique_lock<std::recursive_mutex> held_;
  Queue& queue_;
  int exceptions_;
  int64_t batch_;
  size_t earlier_commands_;
};

}  // namespace dk::webgpu
