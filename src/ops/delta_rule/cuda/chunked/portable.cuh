// The chunked kernels' platform for sm_80 and later: cp.async and mma.sync.
#pragma once

#include "ops/delta_rule/cuda/chunked/pipeline.cuh"

namespace dk::delta_rule::chunked {

template <class S>
class Portable {
 public:
  using Mma = cuda::WarpMma;

  using GateSource = StreamedGates<S>;

  static constexpr bool kSkipsUnusedQueries = false;  // It would double the time to compile.

  struct Maps {
    explicit Maps(const Problem& /*p*/) {}
    __device__ __forceinline__ void prefetch(const Problem& /*p*/) const {}
  };

  static __device__ __forceinline__ void become_preparer() {}
  static __device__ __forceinline__ void become_scanner() {}

  __device__ __forceinline__ Portable(const Problem& p, const Maps& /*maps*/, Stage<S>& stage,
                                      Control<S>& control, int /*slot*/, bool /*queries*/)
      : p_(p), job_(control.job), stage_(stage) {}

  __device__ __forceinline__ void start_keys(Chunk chunk) const {
    copy(stage_.k(), job_.k, chunk, keys());
    copy(stage_.q(), job_.q, chunk, keys());
  }

  __device__ __forceinline__ void store_outputs(Chunk chunk) const {
    store_rows<S::kTokens>(job_, chunk, stage_);
  }

  __device__ __forceinline__ void start_values(Chunk chunk) const {
    copy(stage_.v, job_.v ? job_.v : job_.k, chunk, job_.v ? job_.columns : 0);
  }

  static __device__ __forceinline__ void await_keys(Chunk /*chunk*/, uint32_t /*parity*/) {
    cuda::wait_for_copies();
  }
  static __device__ __forceinline__ void await_values(Chunk /*chunk*/, uint32_t /*parity*/) {}
  static __device__ __forceinline__ void finish_stores() {}

  // These kernels take no part in relays.
  static __device__ __forceinline__ void await_inputs(const cuda::Relay& /*relay*/, Chunk /*chunk*/,
                                                      int /*round*/) {}
  static __device__ __forceinline__ void report_outputs(const cuda::Relay& /*relay*/,
                                                        int /*token*/) {}

  __device__ __forceinline__ void prefetch(Chunk chunk) const {
    constexpr int kTokens = S::kTokens;
    prefetch_rows<kTokens, 2 * S::kKeys>(job_.k, chunk, keys());
    prefetch_rows<kTokens, 2 * S::kKeys>(job_.q, chunk, keys());
    prefetch_rows<kTokens, 2 * S::kValues>(job_.v, chunk, job_.columns);
    prefetch_rows<kTokens, S::kPerChannel ? 4 * S::kKeys : 4>(job_.g, chunk,
                                                              p_.g_per_channel ? keys() : 1);
    if (!S::kPerChannel || (!p_.erase && !p_.write)) return;
    prefetch_rows<kTokens, 4 * S::kKeys>(job_.erase, chunk, p_.erase_per_channel ? keys() : 1);
    prefetch_rows<kTokens, 4 * S::kValues>(job_.write, chunk,
                                           p_.write_per_channel ? job_.columns : 1);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int keys() const { return static_cast<int>(p_.key_dim); }

  // Fills what lies past the chunk's rows or past `columns` with zeros.
  template <class Tile>
  static __device__ __forceinline__ void copy(Tile& tile, Rows from, Chunk chunk, int columns) {
    for_pieces<S::kTokens>(tile, from, chunk, columns,
                           [](void* in_tile, const void* in_memory, bool valid) {
                             cuda::copy_async(in_tile, in_memory, valid);
                           });
  }

  const Problem& p_;
  const Job& job_;
  Stage<S>& stage_;
};

// A state of 256 key channels takes most of a thread's 255 registers, which allows 256 threads.
template <class T, Gates kGates, int kKeys>
using PortableShape = Shape<T, kGates, 16, kKeys, 64, (kKeys > 128 ? 4 : 8)>;

template <class T, Gates kGates>
void launch_portable(Scans scans, const Context& context, const Schedule& schedule,
                     bool summarises) {
  const Problem& p = scans.front();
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
