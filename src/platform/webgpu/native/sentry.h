// wgpu-native aborts the process if it finds a device lost while it submits or polls, but first
// calls the device's callback. So those two run on a thread that the callback can keep for good.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

#include "core/error.h"

namespace dk::webgpu {

// Must never be destroyed. One caller at a time.
class Sentry {
 public:
  // Returns when the task has returned, or has been abandoned.
  void run(const std::function<void()>& task) {
    if (!started_) start();
    hand_over(&task);
    await(false);
  }

  // Inside a task, never returns, and no task may follow. Elsewhere it does nothing.
  static void abandon_task() {
    if (serving == nullptr) return;
    serving->hand_over(nullptr);
    for (;;) std::this_thread::sleep_for(std::chrono::hours(24));
  }

 private:
  void start() {
    try {
      std::thread([this] { serve(); }).detach();
    } catch (const std::system_error& error) {
      fail(DK_ERROR_MEMORY, "cannot start the thread that submits to WebGPU: ", error.what());
    }
    started_ = true;
  }

  [[noreturn]] void serve() {
    serving = this;
    for (;;) {
      await(true);
      (*task_)();
      hand_over(nullptr);
    }
  }

  void hand_over(const std::function<void()>* task) {
    std::unique_lock held(mutex_);
    task_ = task;
    held.unlock();
    changed_.notify_all();
  }

  void await(bool has_task) {
    std::unique_lock held(mutex_);
    changed_.wait(held, [&] { return (task_ != nullptr) == has_task; });
  }

  static inline thread_local Sentry* serving = nullptr;

  bool started_ = false;
  const std::function<void()>* task_ = nullptr;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace dk::webgpu
