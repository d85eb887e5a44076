#include "platform/cpu/threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#include "core/error.h"
#include "platform/cpu/cores.h"
#include "platform/cpu/steady_count.h"

namespace dk::cpu {
namespace {

using Task = void (*)(void*, int64_t);

// Long enough to bridge back-to-back calls, short enough to leave the cores to the host's own pool.
constexpr std::chrono::microseconds kSpinTime{50};

// Schedules multiply sizes by the thread count, which a caller may give as "no limit".
constexpr int64_t kMostThreads = 4096;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A place to wait for a condition on atomics: by spinning at first, then asleep.
class Signal {
 public:
  template <class Condition>
  void wait(Condition holds) {
    if (holds()) return;
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (holds()) return;
      relax();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    { const std::lock_guard lock(mutex_); }  // A sleeper is now either asleep or yet to look.
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_ = 0;
};

// Runs one job at a time. The caller works too, and never waits for a worker that has claimed
// nothing, so a worker that is slow to wake delays no one.
class Pool {
 public:
  // False if the pool is busy with another job, which may be the caller's own.
  bool try_run(int64_t threads, int64_t count, Task task, void* data) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    const int64_t helpers = std::min(threads, count) - 1;
    grow(helpers);
    task_ = task;
    data_ = data;
    count_ = count;
    helpers_ = helpers;
    unfinished_ = count;
    unclaimed_ = count;
    work_.notify();
    while (run_one(kCaller)) {
    }
    done_.wait([this] { return unfinished_ == 0; });
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  static constexpr int64_t kCaller = -1;

  bool run_one(int64_t worker) {
    int64_t left = unclaimed_;
    do {
      if (left == 0 || worker >= helpers_) return false;
    } while (!unclaimed_.compare_exchange_weak(left, left - 1));
    // The claim keeps the job alive, so its fields may be read only now.
    task_(data_, count_ - left);
    if (--unfinished_ == 0) done_.notify();
    return true;
  }

  [[noreturn]] void serve(int64_t worker) {
    spread_over_usable_cores();
    while (true) {
      work_.wait([&] { return unclaimed_ > 0 && worker < helpers_; });
      while (run_one(worker)) {
      }
    }
  }

  void grow(int64_t workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread(&Pool::serve, this, workers_).detach();
    } catch (const std::exception&) {
      return;  // Out of threads: those that exist do the work.
    }
  }

  std::atomic<bool> busy_ = false;
  int64_t workers_ = 0;
  Task task_ = nullptr;
  void* data_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> helpers_ = 0;
  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  Signal work_;
  Signal done_;
};

// Never destroyed: its workers sleep until the process ends.
std::atomic<Pool*> current_pool = nullptr;
std::atomic<int64_t> chosen_threads = 0;

// A forked child has none of the workers, and may have inherited a held lock.
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

// nullptr if there is no memory for it. That is no error, as a call may be halfway through.
Pool* own_pool() {
  Pool* pool = current_pool;
  if (pool != nullptr) return pool;
  try {
    auto created = std::make_unique<Pool>();
    return current_pool.compare_exchange_strong(pool, created.get()) ? created.release() : pool;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

int64_t default_thread_count() {
  const char* text = std::getenv("DELTAKERN_NUM_THREADS");
  if (text == nullptr || *text == '\0') return usable_cores();
  const char* end = text + std::strlen(text);
  int64_t threads = 0;
  const auto parsed = std::from_chars(text, end, threads);
  if (parsed.ec != std::errc() || parsed.ptr != end || threads < 0) {
    fail(DK_ERROR_VALUE, "DELTAKERN_NUM_THREADS must be a count of threads, not \"", text, "\"");
  }
  return threads == 0 ? usable_cores() : threads;
}

}  // namespace

void set_own_thread_count(int64_t threads) { chosen_threads = threads; }

int64_t own_thread_count() {
  int64_t threads = chosen_threads;
  if (threads > 0) return threads;
  const int64_t fallback = default_thread_count();
  return chosen_threads.compare_exchange_strong(threads, fallback) ? fallback : threads;
}

int64_t thread_count(const Context& context) {
  const dk_thread_pool* pool = context.thread_pool;
  const int64_t threads = pool != nullptr ? pool->threads : SteadyThreadCount::get();
  return std::clamp<int64_t>(threads, 1, kMostThreads);
}

void parallel_for(const Context& context, int64_t count, Task task, void* data) {
  const int64_t threads = thread_count(context);
  if (count > 1 && threads > 1) {
    if (const dk_thread_pool* pool = context.thread_pool) {
      pool->parallel_for(pool->self, count, task, data);
      return;
    }
    Pool* own = own_pool();
    if (own != nullptr && own->try_run(threads, count, task, data)) return;
  }
  for (int64_t i = 0; i < count; ++i) task(data, i);
}

}  // namespace dk::cpu
