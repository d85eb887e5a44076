// Runs a scene's call, and aborts if the library breaks one of its promises.
#pragma once

#include <string>
#include <vector>

#include "buffers.h"
#include "scene.h"

namespace dk::fuzz {

void expect(bool holds, const char* promise);

// Makes the call. A refusal must have a message of its own, and not be an internal error.
dk_status checked(const std::function<dk_status()>& call);

// The built-in kernels that run on this processor, and the names of one op's.
const std::vector<dk_kernel_info>& host_kernels();
std::vector<const char*> host_kernels(const char* op);

// A pool that claims `threads`, and runs its tasks backwards on the calling thread.
dk_thread_pool serial_pool(int64_t threads);

// Every run starts from the same memory.
class Trial {
 public:
  explicit Trial(Scene& scene);

  // False if the call cannot even be planned: its objects were refused, or it lacks memory.
  [[nodiscard]] bool ready() const { return ready_; }
  // Whether a call that is accepted can run.
  [[nodiscard]] bool runnable() const { return memory_.complete() && !scene_.extreme; }

  dk_status plan(const dk_call& call, dk_plan& plan) const;
  // With a workspace of that size. A refusal must write nothing, and a success only outputs.
  dk_status run(dk_call call, size_t workspace_bytes, size_t misalignment = 0) const;
  // Plans the call for its workspace. Plan and run must agree. Nothing if it is too large to run.
  std::optional<dk_status> plan_and_run(const dk_call& call) const;

  [[nodiscard]] Snapshot result() const { return memory_.save(); }
  // The last run's outputs must be close to the float64 reference's.
  void compare_with_reference() const;

 private:
  const Scene& scene_;
  Memory memory_;
  Snapshot initial_;
  bool ready_ = false;
};

}  // namespace dk::fuzz
