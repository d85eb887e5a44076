// Stands in for src/platform/cuda/ptx_copy.cuh.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "platform/cuda/ptx.cuh"

namespace dk::cuda {

struct alignas(8) Barrier {
  uint32_t arrivals : 15;
  uint32_t missing : 15;
  uint32_t phase : 1;
  int32_t missing_bytes;

  void init(int count) { *this = {uint32_t(count), uint32_t(count), 0, 0}; }

  void arrive() {
    if (missing == 0) emulator::trap("too many arrivals at an mbarrier");
    --missing;
    end_phase_if_complete();
  }

  void end_phase_if_complete() {
    if (missing == 0 && missing_bytes == 0) *this = {arrivals, arrivals, phase ^ 1U, 0};
  }

  [[nodiscard]] bool has_ended(uint32_t parity) const { return phase != parity; }

  void wait(uint32_t parity) const {
    emulator::wait_until([&] { return has_ended(parity); });
  }
};

// A copy lands only when it is waited for. Until then its target holds NaN.
struct CopyGroups {
  struct Copy {
    void* to;
    int size;
    int group;
    std::array<char, 16> bytes;
  };

  std::vector<Copy> pending;
  int closed = 0;

  void start(void* to, const void* from, int size, bool valid) {
    require_shared(to, size, size);
    if (reinterpret_cast<uintptr_t>(from) % size != 0) emulator::trap("a misaligned cp.async");
    pending.push_back({to, size, closed, {}});
    if (valid) std::memcpy(pending.back().bytes.data(), from, size);
    std::memset(to, 0xff, size);
  }

  void finish_before(int group) {
    auto copy = pending.begin();
    for (; copy != pending.end() && copy->group < group; ++copy) {
      std::memcpy(copy->to, copy->bytes.data(), copy->size);
    }
    pending.erase(pending.begin(), copy);
  }
};

inline void copy_async(void* to, const void* from, bool valid) {
  emulator::thread_slot<CopyGroups>().start(to, from, 16, valid);
}

inline void copy_word_async(void* to, const void* from) { std::memcpy(to, from, 4); }

inline void copy_once_async(void* to, const void* from) { copy_async(to, from, true); }

template <int kBytes>
void start_copy(void* to, const void* from, bool wanted = true) {
  if (wanted) emulator::thread_slot<CopyGroups>().start(to, from, kBytes, true);
}

inline void close_copy_group() { ++emulator::thread_slot<CopyGroups>().closed; }

template <int kPending>
void wait_for_copy_groups() {
  auto& groups = emulator::thread_slot<CopyGroups>();
  groups.finish_before(groups.closed - kPending);
}

inline void wait_for_copies() {
  auto& groups = emulator::thread_slot<CopyGroups>();
  groups.finish_before(++groups.closed);
}

inline void arrive_after_copies(Barrier& barrier) {
  wait_for_copies();
  barrier.arrive();
}

}  // namespace dk::cuda
