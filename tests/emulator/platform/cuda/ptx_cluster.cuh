// Stands in for src/platform/cuda/ptx_cluster.cuh. A cluster runs as one block, in layers along z.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_mma.cuh"

namespace dk::cuda {

template <int kThreads, bool kSeveral>
struct Cluster {
  static int thread() { return static_cast<int>(threadIdx.x % kThreads); }
  static int rank() { return static_cast<int>(threadIdx.z); }

  template <class T>
  static T& shared() {
    return *reinterpret_cast<T*>(emulator::shared_memory() + rank() * bytes_each());
  }

  static void sync_block() { emulator::barrier_sync(1 + rank(), static_cast<int>(blockDim.x)); }

  template <bool kOrders = true>
  static void arrive() {}
  static void wait() { __syncthreads(); }

  static void store(int target, float& local, float value) {
    if (target < 0 || target >= size()) emulator::trap("a store to a block outside the cluster");
    (&local)[(target - rank()) * bytes_each() / 4] = value;
  }

 private:
  static int size() { return static_cast<int>(blockDim.z); }
  static ptrdiff_t bytes_each() {
    return static_cast<ptrdiff_t>(emulator::shared_memory_bytes()) / size();
  }
};

inline void copy_word_async(void* to, const void* from) { std::memcpy(to, from, 4); }

template <auto kKernel, class... Args>
void launch_clusters(const Context& context, LaunchShape shape, const Args&... args) {
  shape.block.z = shape.grid.x;
  shape.shared_bytes *= shape.grid.x;
  shape.grid.x = 1;
  launch<kKernel>(context, shape, args...);
}

}  // namespace dk::cuda
