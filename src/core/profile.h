// Launch counts, dispatch time and profiler ranges. All are off by default.
#pragma once

#include <chrono>

#include "core/op.h"
#include "core/setting.h"

namespace dk {

inline constinit Setting profiling("DELTAKERN_PROFILE", parse_switch);

// NVTX ranges, in a build that has them. Defined in abi/platforms.cpp.
void begin_profiler_range(const char* op, const char* kernel);
void end_profiler_range();

// Times one call, from its construction until its kernel returns.
class CallProfile {
 public:
  CallProfile() : CallProfile(profiling.get() != 0) {}

  // For a part of another row's call, which counts the whole.
  static CallProfile nested() { return CallProfile(false); }

  void run(const Op& op, Row& row, const Call& call) const {
    if (!enabled_) return row.run(call);
    const Range range(op, row);
    row.run(call);
    const std::chrono::nanoseconds elapsed = Clock::now() - start_;
    row.state().launches.fetch_add(1, std::memory_order_relaxed);
    row.state().dispatch_ns.fetch_add(elapsed.count(), std::memory_order_relaxed);
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Range {
    Range(const Op& op, const Row& row) { begin_profiler_range(op.name, row.name()); }
    ~Range() { end_profiler_range(); }
    Range(const Range&) = delete;
    Range& operator=(const Range&) = delete;
  };

  explicit CallProfile(bool enabled) : enabled_(enabled) {
    if (enabled_) start_ = Clock::now();
  }

  bool enabled_;
  Clock::time_point start_;
};

}  // namespace dk
