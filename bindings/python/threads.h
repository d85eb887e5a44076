// Torch's thread pool, found at run time so that nothing links against torch.
#pragma once

#include <cstdint>

#include "deltakern/base.h"

namespace dk::python {

class TorchThreads {
 public:
  // `library` must already be loaded. If it is not, or has no pool, `pool` always fails.
  explicit TorchThreads(const char* library);

  // Describes the pool as it is now, or returns false if the library's own must be used.
  bool pool(dk_thread_pool& result);

 private:
  using Range = void (*)(int64_t begin, int64_t end, void* context);

  static void run(void* self, int64_t count, void (*task)(void*, int64_t), void* data);
  [[nodiscard]] int64_t thread_count() const;

  int32_t (*parallel_for_)(int64_t begin, int64_t end, int64_t grain, Range, void*) = nullptr;
  int32_t (*get_thread_count_)(uint32_t*) = nullptr;
};

// Must run before any fork that `TorchThreads` is to notice.
void watch_for_fork();

}  // namespace dk::python
