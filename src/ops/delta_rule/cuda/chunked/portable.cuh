// The chunked kernels' platform for sm_80 and later: cp.async and mma.sync.
#pragma once

#include "ops/delta_rule/cuda/chunked/pipeline.cuh"

namespace dk::delta_rule::chunked {

template <class S>
class Portable {
 public:
  using Mma = cuda::WarpMma;

  explicit Portable(const Problem& /*p*/) {}

  static __device__ __forceinline__ void become_preparer() {}
  static __device__ __forceinline__ void become_scanner() {}
  static __device__ __forceinline__ void publish_tiles() {}

  static __device__ __forceinline__ void start_keys(const Problem& p, const Job& job, Chunk chunk,
                                                    Stage<S>& stage, cuda::Barrier& /*loaded*/) {
    const auto keys = static_cast<int>(p.key_dim);
    copy(stage.k(), job.k, chunk, keys);
    copy(stage.q, job.q, chunk, keys);
  }

  static __device__ __forceinline__ void start_values(const Problem& /*p*/, const Job& job,
                                                      Chunk chunk, Stage<S>& stage,
                                                      cuda::Barrier& /*loaded*/) {
    copy(stage.v, job.transition ? job.k : job.v, chunk, job.transition ? 0 : job.columns);
  }

  static __device__ __forceinline__ void finish_loads(const Job& /*job*/, Chunk /*chunk*/,
                                                      Stage<S>& /*stage*/,
                                                      cuda::Barrier& /*loaded*/,
                                                      uint32_t /*parity*/) {
    cuda::wait_for_copies();
  }

  static __device__ __forceinline__ void prefetch(const Problem& p, const Job& job, Chunk chunk) {
    const auto keys = static_cast<int>(p.key_dim);
    prefetch_rows<S::kTokens, 2 * S::kKeys>(job.k, chunk, keys);
    prefetch_rows<S::kTokens, 2 * S::kKeys>(job.q, chunk, keys);
    prefetch_rows<S::kTokens, 2 * S::kValues>(job.v, chunk, job.columns);
  }

 private:
  // Fills what lies past the chunk's rows or past `columns` with zeros.
  template <class Tile>
  static __device__ __forceinline__ void copy(Tile& tile, Rows from, Chunk chunk, int columns) {
    for_pieces(tile, from, chunk, columns, [](void* in_tile, const void* in_memory, bool valid) {
      cuda::copy_async(in_tile, in_memory, valid);
    });
  }
};

// A state of 256 key channels takes most of a thread's 255 registers, which allows 256 threads.
template <class T, Gates kGates, int kKeys>
using PortableShape = Shape<T, kGates, 16, kKeys, 64, (kKeys > 128 ? 4 : 8)>;

template <class T, Gates kGates>
void launch_portable(const Problem& p, const Context& context, const Schedule& schedule,
                     bool summarises) {
  const auto launch = [&]<class S>(S /*shape*/) {
    launch_pass<S, Portable<S>>(p, context, schedule, summarises);
  };
  if (p.key_dim <= 64) {
    launch(PortableShape<T, kGates, 64>{});
  } else if (p.key_dim <= 128) {
    launch(PortableShape<T, kGates, 128>{});
  } else {
    launch(PortableShape<T, kGates, 256>{});
  }
}

}  // namespace dk::delta_rule::chunked
