// Clusters: the blocks along a grid's x, which run together, from sm_90 on. tests/emulator has a
// stand-in, which runs a cluster as one large block. So a kernel asks Cluster where it is.
#pragma once

#include <cstdint>

#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_mma.cuh"

namespace dk::cuda {

// For one-dimensional blocks. Without kSeveral, a cluster is one block and runs on any card.
template <int kThreads, bool kSeveral>
struct Cluster {
  // Modulo kThreads. Read anew each time, so that what follows from it is not kept in registers
  // across a loop.
  static __device__ __forceinline__ int thread() {
    uint32_t index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return static_cast<int>(index % kThreads);
  }
  static __device__ __forceinline__ int rank() {
    return kSeveral ? static_cast<int>(blockIdx.x) : 0;
  }

  template <class T>
  static __device__ __forceinline__ T& shared() {
    return *dynamic_shared<T>();
  }

  // Whole warps may reach this, and the barrier below, from different places in the code.
  static __device__ __forceinline__ void sync_block() { asm volatile("bar.sync 0;" ::: "memory"); }

  // The halves of a barrier over all threads. It orders the accesses before arrive(), unless
  // `kOrders` is false, before those after wait().
  template <bool kOrders = true>
  static __device__ __forceinline__ void arrive() {
    if constexpr (kSeveral && kOrders) asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
    if constexpr (kSeveral && !kOrders) asm volatile("barrier.cluster.arrive.relaxed.aligned;");
  }
  static __device__ __forceinline__ void wait() {
    if constexpr (kSeveral) {
      asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    } else {
      sync_block();
    }
  }

  // Writes the copy of `local` that block `rank` has. A barrier must show that block has started.
  static __device__ __forceinline__ void store(int rank, float& local, float value) {
    if constexpr (kSeveral) {
      asm volatile(
          "{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
          "  st.shared::cluster.f32 [remote], %2; }" ::"r"(shared_address(&local)),
          "r"(rank), "f"(value)
          : "memory");
    } else {
      local = value;
    }
  }
};

// copy_async for four bytes.
__device__ __forceinline__ void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// The grid's x is at most 8.
template <auto kKernel, class... Args>
void launch_clusters(const Context& context, const LaunchShape& shape, const Args&... args) {
  static KernelSetup setup;
  cudaLaunchConfig_t config = {};
  cudaLaunchAttribute attributes[2] = {};
  if (!setup.configure(reinterpret_cast<const void*>(kKernel), context, shape, config,
                       attributes[0])) {
    return;
  }
  if (shape.grid.x > 1) {
    cudaLaunchAttribute& size = attributes[config.numAttrs++];
    size.id = cudaLaunchAttributeClusterDimension;
    size.val.clusterDim.x = config.gridDim.x;
    size.val.clusterDim.y = size.val.clusterDim.z = 1;
    config.attrs = attributes;
  }
  check_launch(cudaLaunchKernelEx(&config, kKernel, args...));
}

}  // namespace dk::cuda
