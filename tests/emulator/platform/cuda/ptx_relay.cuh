// Stands in for src/platform/cuda/ptx_relay.cuh.
#pragma once

#include <cstdint>

#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_tma.cuh"
#include "platform/cuda/relay.h"

namespace dk::cuda {

inline bool is_zero(const int32_t* counter) { return *counter == 0; }

inline void join_relay(const Relay& /*relay*/) {}

// Kernels never overlap here, so the one that counts has ended.
inline void pause_for_counter() { emulator::trap("a wait for a counter that never reaches zero"); }

inline void count_down(int32_t* counter, int32_t amount) {
  *counter -= amount;
  if (*counter < 0) emulator::trap("a counter that passes zero");
}

inline void fence_global_proxy() {}

inline void wait_for_stores() { wait_for_stores_to_read(); }

template <auto kKernel, class... Args>
void launch_pairs(const Context& context, const LaunchShape& shape, const Args&... args) {
  launch<kKernel>(context, shape, args...);
}

}  // namespace dk::cuda
