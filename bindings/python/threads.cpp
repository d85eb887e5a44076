#include "threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "common/host.h"

namespace dk::python {
namespace {

std::atomic<bool>& forked() {
  static std::atomic<bool> in_child = false;
  return in_child;
}

// Torch deals out equal shares, but tasks differ in length, so its threads draw from a counter.
struct Queue {
  int64_t count;
  void (*task)(void*, int64_t);
  void* data;
  std::atomic<int64_t> next = 0;

  void drain() {
    for (int64_t i = next++; i < count; i = next++) task(data, i);
  }
};

}  // namespace

TorchThreads::TorchThreads(const char* library) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return;
  parallel_for_ = reinterpret_cast<decltype(parallel_for_)>(dlsym(handle, "torch_parallel_for"));
  get_thread_count_ =
      reinterpret_cast<decltype(get_thread_count_)>(dlsym(handle, "torch_get_num_threads"));
}

int64_t TorchThreads::thread_count() const {
  uint32_t threads = 0;
  return get_thread_count_(&threads) == 0 ? std::max<int64_t>(threads, 1) : 1;
}

bool TorchThreads::pool(dk_thread_pool& result) {
  if (parallel_for_ == nullptr || get_thread_count_ == nullptr) return false;
  if (bindings::own_pool_is_requested()) return false;
  result = {.struct_size = sizeof(result),
            .self = this,
            .threads = thread_count(),
            .parallel_for = &TorchThreads::run};
  // OpenMP's threads do not survive a fork, and it would wait for them for ever.
  return result.threads == 1 || !forked();
}

void TorchThreads::run(void* self, int64_t count, void (*task)(void*, int64_t), void* data) {
  const auto& torch = *static_cast<const TorchThreads*>(self);
  Queue queue{.count = count, .task = task, .data = data};
  if (const int64_t threads = std::min(count, torch.thread_count()); threads > 1) {
    torch.parallel_for_(
        0, threads, 1,
        [](int64_t /*begin*/, int64_t /*end*/, void* work) { static_cast<Queue*>(work)->drain(); },
        &queue);
  }
  queue.drain();  // All of it on one thread, or if torch failed.
}

void watch_for_fork() {
  pthread_atfork(nullptr, nullptr, [] { forked() = true; });
}

}  // namespace dk::python
