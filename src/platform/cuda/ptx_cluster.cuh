// Clusters: the blocks along a grid's x, which run together, from sm_90 on. tests/emulator has a
// stand-in, which runs a cluster as one large block. So a kernel asks Cluster where it is.
#pragma once

#include <cstdint>

#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_copy.cuh"

namespace dk::cuda {

// For one-dimensional blocks. Without kSeveral, a cluster is one block.
template <bool kSeveral>
struct Cluster {
  static __device__ __forceinline__ int rank() {
    return kSeveral ? static_cast<int>(blockIdx.x) : 0;
  }

  template <class T>
  static __device__ __forceinline__ T& shared() {
    return *dynamic_shared<T>();
  }

  // Whole warps may reach this, and the barrier below, from different places in the code.
  static __device__ __forceinline__ void sync_block() {
    asm volatile("barrier.sync 0;" ::: "memory");
  }

  // Of kThreads in a block, those that follow wait for those that go ahead. It orders no memory.
  template <int kThreads>
  static __device__ __forceinline__ void go_ahead() {
    asm volatile("barrier.arrive 1, %0;" ::"n"(kThreads));
  }
  template <int kThreads>
  static __device__ __forceinline__ void follow() {
    asm volatile("barrier.sync 1, %0;" ::"n"(kThreads));
  }

  // The halves of a barrier over all threads. Across blocks it orders only `share` and loads whose
  // values were used: a fence for the rest would take longer than a trip to memory.
  static __device__ __forceinline__ void arrive() {
    if constexpr (kSeveral) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
  static __device__ __forceinline__ void wait() {
    if constexpr (kSeveral) {
      asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    } else {
      sync_block();
    }
  }

  // Sets up a barrier with one arrival, which other blocks can use after the next wait().
  static __device__ __forceinline__ void share(Barrier& barrier) {
    barrier.init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // Writes block `rank`'s copy of `local`, and counts the bytes on its copy of `barrier`.
  static __device__ __forceinline__ void send(int rank, float& local, float value,
                                              Barrier& barrier) {
    asm volatile(
        "{ .reg .u32 to, count; mapa.shared::cluster.u32 to, %0, %3;\n"
        "  mapa.shared::cluster.u32 count, %2, %3;\n"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %1, [count]; }" ::"r"(
            shared_address(&local)),
        "f"(value), "r"(shared_address(&barrier)), "r"(rank)
        : "memory");
  }
};

// Each cluster has `blocks` blocks along the grid's x.
template <auto kKernel, class... Args>
void launch_in_clusters(int64_t blocks, const Context& context, const LaunchShape& shape,
                        const Args&... args) {
  static KernelSetup setup;
  cudaLaunchConfig_t config = {};
  cudaLaunchAttribute attributes[2] = {};
  if (!setup.configure(reinterpret_cast<const void*>(kKernel), context, shape, config,
                       attributes[0])) {
    return;
  }
  if (blocks > 1) {
    cudaLaunchAttribute& size = attributes[config.numAttrs++];
    size.id = cudaLaunchAttributeClusterDimension;
    size.val.clusterDim.x = static_cast<unsigned>(blocks);
    size.val.clusterDim.y = size.val.clusterDim.z = 1;
    config.attrs = attributes;
  }
  check_launch(cudaLaunchKernelEx(&config, kKernel, args...));
}

// The grid's x is at most 8, and is one cluster.
template <auto kKernel, class... Args>
void launch_clusters(const Context& context, const LaunchShape& shape, const Args&... args) {
  launch_in_clusters<kKernel>(shape.grid.x, context, shape, args...);
}

}  // namespace dk::cuda
