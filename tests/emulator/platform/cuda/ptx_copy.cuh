// Stands in for src/platform/cuda/ptx_copy.cuh. A copy's target holds NaN until it is waited for.
#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "platform/cuda/ptx_mma.cuh"

namespace dk::cuda {

struct CopyGroups {
  struct Copy {
    void* to;
    int size;
    int group;
    std::array<char, 16> bytes;
  };

  std::vector<Copy> pending;
  int closed = 0;
};

template <class T>
T* advance(T* pointer, int32_t steps, int32_t stride) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the result may lie outside any array.
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + int64_t{steps} * stride);
}

template <int kBytes>
void start_copy(void* to, const void* from, bool wanted = true) {
  if (!wanted) return;
  require_shared(to, kBytes, kBytes);
  if (reinterpret_cast<uintptr_t>(from) % kBytes != 0) emulator::trap("a misaligned cp.async");
  auto& groups = emulator::thread_slot<CopyGroups>();
  groups.pending.push_back({to, kBytes, groups.closed, {}});
  std::memcpy(groups.pending.back().bytes.data(), from, kBytes);
  std::memset(to, 0xff, kBytes);
}

inline void close_copy_group() { ++emulator::thread_slot<CopyGroups>().closed; }

template <int kPending>
void wait_for_copy_groups() {
  auto& groups = emulator::thread_slot<CopyGroups>();
  auto copy = groups.pending.begin();
  for (; copy != groups.pending.end() && copy->group < groups.closed - kPending; ++copy) {
    std::memcpy(copy->to, copy->bytes.data(), copy->size);
  }
  groups.pending.erase(groups.pending.begin(), copy);
}

}  // namespace dk::cuda
