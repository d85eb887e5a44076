// Stands in for src/platform/cuda/ptx_copy.cuh. A copy's target holds NaN until it is waited for.
#pragma once

#include "platform/cuda/ptx_mma.cuh"

namespace dk::cuda {

template <class T>
T* advance(T* pointer, int32_t steps, int32_t stride) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the result may lie outside any array.
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + int64_t{steps} * stride);
}

template <int kBytes>
void start_copy(void* to, const void* from, bool wanted = true) {
  if (wanted) emulator::thread_slot<CopyGroups>().start(to, from, kBytes, true);
}

template <class Words>
void load_if(bool valid, Words& words, const void* from) {
  if (!valid) return;
  if (reinterpret_cast<uintptr_t>(from) % sizeof(Words) != 0) emulator::trap("a misaligned load");
  std::memcpy(&words, from, sizeof(Words));
}

inline void close_copy_group() { ++emulator::thread_slot<CopyGroups>().closed; }

template <int kPending>
void wait_for_copy_groups() {
  auto& groups = emulator::thread_slot<CopyGroups>();
  groups.finish_before(groups.closed - kPending);
}

}  // namespace dk::cuda
