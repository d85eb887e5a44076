// One thread's part of a state in cuda_step. A warp holds whole columns, so it runs its tokens
// without waiting for any other.
#pragma once

#include <cstdint>

#include "ops/mixer/cuda/step_args.cuh"
#include "platform/cuda/ptx_cluster.cuh"

namespace dk::mixer::step {

using Floats = cuda::Vector<float, 4>;

// Four adjacent columns, and every kKeyLanes-th run of four keys. T is the pool's element.
// kKeysDense: the pool is [V, K], not [K, V]. Neighbouring lanes lie along the dense axis.
template <class T, bool kKeysDense, int kKeyLanes>
class StateTile {
 public:
  using Element = T;
  static constexpr bool kKeysAreDense = kKeysDense;
  static constexpr int kColumnLanes = cuda::kWarpSize / kKeyLanes;
  static constexpr int kBlockColumns = kThreads / kKeyLanes * 4;

  // The first of the four, in the block's slice.
  static __device__ __forceinline__ int column() {
    return 4 * (kKeysDense ? thread() / kKeyLanes
                           : thread() / cuda::kWarpSize * kColumnLanes + thread() % kColumnLanes);
  }

  // A block's slice of one head in a pool, of which the problem has `keys` x `columns`.
  struct Place {
    char* first;
    int row_bytes;
    int keys, columns;
  };

  static __device__ __forceinline__ Place place(const cuda::Operand<4>& pool, int64_t slot,
                                                int head, int first_column, const Args& a) {
    return {pool.at(slot, head, 0, first_column), pool.stride[kKeysDense ? 3 : 2], a.keys,
            slot == kNoSlot ? 0 : a.values - first_column};
  }

  static __device__ __forceinline__ void prefetch(const Place& from) {
    for_each_quad(from, [](int, T* at) { cuda::prefetch_to_l2(at); });
  }

  __device__ __forceinline__ void fetch(const Place& from) {
#pragma unroll
    for (Quad& quad : fetched_) quad = {};
    for_each_quad(from, [&](int quad, T* at) { fetched_[quad] = Quad::load(at); });
  }

  __device__ __forceinline__ void unpack() {
#pragma unroll
    for (int i = 0; i < kQuads * 4; ++i) element(i / 4, i % 4) = fetched_[i / 4][i % 4];
  }

  __device__ __forceinline__ void store(const Place& to) {
    for_each_quad(to, [&](int quad, T* at) {
      const float values[4] = {element(quad, 0), element(quad, 1), element(quad, 2),
                               element(quad, 3)};
      Quad::pack(values).store_global(at);
    });
  }

  // S <- Diag(decay) S. Without `per_key`, the first four factors are the same and stand for all.
  __device__ __forceinline__ void decay(const float* factors, bool per_key) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Floats factor = Floats::load(factors + (per_key ? first_key(run) : 0));
#pragma unroll
      for (int i = 0; i < 16; ++i) s_[run][i / 4][i % 4] *= factor[i / 4];
    }
  }

  // S <- S + key update^T
  __device__ __forceinline__ void add(const float* keys, const Floats& update) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Floats key = Floats::load(keys + first_key(run));
#pragma unroll
      for (int i = 0; i < 16; ++i) s_[run][i / 4][i % 4] += key[i / 4] * update[i % 4];
    }
  }

  struct Result {
    Floats update;  // For the key as it is, not normalised
    float output;   // Of the column output_column(), where that is not negative
  };

  static __device__ __forceinline__ int output_column() {
    return key_lane() / 4 == 1 ? key_lane() % 4 : -1;
  }

  // For a state that has decayed: u = beta (v - S^T k) and o = S^T q + (q . k) u.
  __device__ __forceinline__ Result read(const delta_rule::StepOptions& options, const float* q,
                                         const float* k, const Floats& v, float beta) const {
    float reads[8] = {};  // S^T k, then S^T q
    float sums[3] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Floats query = Floats::load(q + first_key(run));
      const Floats key = Floats::load(k + first_key(run));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[0] += query[i] * query[i];
        sums[1] += key[i] * key[i];
        sums[2] += query[i] * key[i];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          reads[j] += s_[run][i][j] * key[i];
          reads[4 + j] += s_[run][i][j] * query[i];
        }
      }
    }
    cuda::warp_sums<kKeyLanes, kLaneStride>(sums);
    const float total = sum_one(reads);
    const auto factors = delta_rule::Factors::of(options, {sums[0], sums[1], sums[2]});
    float update[4];
    float own = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float erased = __shfl_sync(cuda::kAllLanes, total,
                                       thread() % cuda::kWarpSize + (j - key_lane()) * kLaneStride);
      update[j] = factors.k * beta * (v[j] - factors.k * erased);
      own = key_lane() % 4 == j ? update[j] : own;
    }
    return {Floats::pack(update), factors.q * (total + factors.qk * own)};
  }

 private:
  using Quad = cuda::Vector<T, 4>;  // A run along the pool's dense axis
  static constexpr int kRuns = kKeys / kKeyLanes / 4;
  static constexpr int kQuads = kRuns * 4;
  static constexpr int kLaneStride = kKeysDense ? 1 : kColumnLanes;

  static __device__ __forceinline__ int thread() {
    return cuda::Cluster<kThreads, false>::thread();
  }
  static __device__ __forceinline__ int key_lane() { return thread() / kLaneStride % kKeyLanes; }
  static __device__ __forceinline__ int first_key(int run) {
    return (run * kKeyLanes + key_lane()) * 4;
  }

  // The sum over all key lanes of `parts[key lane % 8]`. Each exchange halves what a lane carries,
  // which takes a third of the shuffles that summing all eight would.
  static __device__ __forceinline__ float sum_one(float (&parts)[8]) {
#pragma unroll
    for (int half = 4; half > 0; half /= 2) {
      const bool upper = (key_lane() & half) != 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i >= half) continue;
        const float kept = upper ? parts[half + i] : parts[i];
        const float sent = upper ? parts[i] : parts[half + i];
        parts[i] = kept + __shfl_xor_sync(cuda::kAllLanes, sent, half * kLaneStride);
      }
    }
    return cuda::warp_sum<kKeyLanes / 8, 8 * kLaneStride>(parts[0]);
  }

  __device__ __forceinline__ float& element(int quad, int i) {
    return kKeysDense ? s_[quad / 4][i][quad % 4] : s_[quad / 4][quad % 4][i];
  }

  // Calls `visit(quad, address)` for each of the thread's quads that the problem has.
  template <class Visit>
  static __device__ __forceinline__ void for_each_quad(const Place& at, const Visit& visit) {
    if (column() >= at.columns) return;
    T* first = reinterpret_cast<T*>(at.first +
                                    int64_t{kKeysDense ? column() : first_key(0)} * at.row_bytes) +
               (kKeysDense ? first_key(0) : column());
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (first_key(run) >= at.keys) continue;
      const int keys_on = run * kKeyLanes * 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t rows_on = kKeysDense ? i : keys_on + i;
        visit(run * 4 + i,
              reinterpret_cast<T*>(reinterpret_cast<char*>(first) + rows_on * at.row_bytes) +
                  (kKeysDense ? keys_on : 0));
      }
    }
  }

  Quad fetched_[kQuads];
  float s_[kRuns][4][4];  // [run, key, column]
};

}  // namespace dk::mixer::step
