// Keeps the size of the library's own pool the same throughout a call.
#pragma once

#include <cstdint>

#include "platform/cpu/threads.h"

namespace dk::cpu {

// Another thread may change the size at any time, and a kernel must not have more workers than its
// workspace was checked for. While one of these lives, its thread keeps the size that it first
// read.
class SteadyThreadCount {
 public:
  SteadyThreadCount() : outermost_(held == kOutsideCall) {
    if (outermost_) held = kUnread;
  }
  ~SteadyThreadCount() {
    if (outermost_) held = kOutsideCall;
  }
  SteadyThreadCount(const SteadyThreadCount&) = delete;
  SteadyThreadCount& operator=(const SteadyThreadCount&) = delete;

  static int64_t get() {
    if (held == kUnread) held = own_thread_count();
    return held == kOutsideCall ? own_thread_count() : held;
  }

 private:
  static constexpr int64_t kOutsideCall = -1;
  static constexpr int64_t kUnread = 0;

  static constinit inline thread_local int64_t held = kOutsideCall;
  bool outermost_;
};

}  // namespace dk::cpu
