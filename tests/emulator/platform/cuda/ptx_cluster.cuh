// Stands in for src/platform/cuda/ptx_cluster.cuh. A cluster runs as one block, in layers along z.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_copy.cuh"

namespace dk::cuda {

template <bool kSeveral>
struct Cluster {
  static int rank() { return static_cast<int>(threadIdx.z); }

  template <class T>
  static T& shared() {
    return *reinterpret_cast<T*>(emulator::shared_memory() + rank() * bytes_each());
  }

  static void sync_block() { emulator::barrier_sync(1 + rank(), static_cast<int>(blockDim.x)); }

  template <int kThreads>
  static void go_ahead() {}
  template <int kThreads>
  static void follow() {}

  static void arrive() {}
  static void wait() { __syncthreads(); }

  static void share(Barrier& barrier) { barrier.init(1); }

  static void send(int target, float& local, float value, Barrier& barrier) {
    if (target < 0 || target >= size()) emulator::trap("a store to a block outside the cluster");
    const ptrdiff_t bytes = (target - rank()) * bytes_each();
    (&local)[bytes / 4] = value;
    Barrier& remote = (&barrier)[bytes / 8];
    remote.missing_bytes -= 4;
    remote.end_phase_if_complete();
  }

 private:
  static int size() { return static_cast<int>(blockDim.z); }
  static ptrdiff_t bytes_each() {
    return static_cast<ptrdiff_t>(emulator::shared_memory_bytes()) / size();
  }
};

template <auto kKernel, class... Args>
void launch_clusters(const Context& context, LaunchShape shape, const Args&... args) {
  shape.block.z = shape.grid.x;
  shape.shared_bytes *= shape.grid.x;
  shape.grid.x = 1;
  launch<kKernel>(context, shape, args...);
}

}  // namespace dk::cuda
