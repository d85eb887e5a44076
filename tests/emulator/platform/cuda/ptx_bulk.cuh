// Stands in for src/platform/cuda/ptx_bulk.cuh.
#pragma once

#include <cstdint>
#include <cstring>

#include "platform/cuda/ptx_sm90.cuh"

namespace dk::cuda {

inline void prefetch_bytes(const void* from, uint32_t bytes) {
  if ((reinterpret_cast<uintptr_t>(from) | bytes) % 16 != 0)
    emulator::trap("a misaligned bulk copy");
}

inline void load_bytes(void* to, const void* from, uint32_t bytes, Barrier& barrier) {
  require_shared(to, bytes, 16);
  prefetch_bytes(from, bytes);
  std::memcpy(to, from, bytes);
  barrier.missing_bytes -= static_cast<int32_t>(bytes);
  barrier.end_phase_if_complete();
}

}  // namespace dk::cuda
