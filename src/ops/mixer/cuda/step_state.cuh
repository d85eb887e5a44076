// One thread's part of a state in the step kernels. A warp holds whole columns, so it runs its
// tokens without waiting for any other.
#pragma once

#include <cstdint>

#include "ops/mixer/cuda/step_args.cuh"
#include "platform/cuda/ptx_global.cuh"
#include "platform/cuda/ptx_wgmma.cuh"

namespace dk::mixer::step {

// Four adjacent columns, and every kKeyLanes-th run of four keys. T is the pool's element.
// kKeysDense: the pool is [V, K], not [K, V]. Neighbouring lanes lie along the dense axis.
// kHolders threads hold a slice of the columns.
template <class T, bool kKeysDense, int kHolders = kThreads>
class StateTile {
 public:
  using Element = T;
  static constexpr bool kKeysAreDense = kKeysDense;
  static constexpr int kKeyLanes = 8;
  static constexpr int kColumnLanes = cuda::kWarpSize / kKeyLanes;
  static constexpr int kBlockColumns = kHolders / kKeyLanes * 4;

  // The first of the four, in the block's slice.
  static __device__ __forceinline__ int column() {
    return 4 * (kKeysDense ? thread() / kKeyLanes
                           : thread() / cuda::kWarpSize * kColumnLanes + thread() % kColumnLanes);
  }

  // Lanes with the same column_lane() hold the same columns. `first_lane` finds one of them.
  static __device__ __forceinline__ int column_lane() { return column() / 4 % kColumnLanes; }
  static __device__ __forceinline__ int first_lane(int column_lane) {
    return kKeysDense ? column_lane * kKeyLanes : column_lane;
  }

  // A block's slice of one head in a pool, of which the problem has `keys` x `columns`.
  struct Place {
    char* first;
    int row_bytes;
    int keys, columns;
  };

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
      cuda::store_once(at, Quad::pack(values).words);
    });
  }

  // Local memory, to free the registers for a while.
  using Parking = volatile float[kKeys / kKeyLanes * 4];

  __device__ __forceinline__ void park(Parking& to) {
#pragma unroll
    for (int i = 0; i < kQuads * 4; ++i) to[i] = element(i / 4, i % 4);
  }
  __device__ __forceinline__ void resume(const Parking& from) {
#pragma unroll
    for (int i = 0; i < kQuads * 4; ++i) element(i / 4, i % 4) = from[i];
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

  static __device__ __forceinline__ float dot(const float* a, const float* b) {
    float sum = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Floats left = Floats::load(a + first_key(run));
      const Floats right = Floats::load(b + first_key(run));
#pragma unroll
      for (int i = 0; i < 4; ++i) sum += left[i] * right[i];
    }
    return cuda::warp_sum<kKeyLanes, kLaneStride>(sum);
  }

  // For a state that has decayed: u = beta (v - S^T k) and o = S^T q + (q . k) u.
  __device__ __forceinline__ Result read(const float* q, const float* k,
                                         const delta_rule::Factors& factors, const Floats& v,
                                         float beta) const {
    float reads[8] = {};  // S^T k, then S^T q
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Floats query = Floats::load(q + first_key(run));
      const Floats key = Floats::load(k + first_key(run));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          reads[j] += s_[run][i][j] * key[i];
          reads[4 + j] += s_[run][i][j] * query[i];
        }
      }
    }
    const float total = sum_one(reads);
    float update[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float erased = __shfl_sync(cuda::kAllLanes, total,
                                       thread() % cuda::kWarpSize + (j - key_lane()) * kLaneStride);
      update[j] = factors.k * beta * (v[j] - factors.k * erased);
    }
    // Written as a loop, this choice becomes an index into local memory.
    const bool odd = (key_lane() & 1) != 0;
    const float lower = odd ? update[1] : update[0];
    const float upper = odd ? update[3] : update[2];
    const float own = (key_lane() & 2) != 0 ? upper : lower;
    return {Floats::pack(update), factors.q * (total + factors.qk * own)};
  }

 private:
  using Quad = cuda::Vector<T, 4>;  // A run along the pool's dense axis
  static constexpr int kRuns = kKeys / kKeyLanes / 4;
  static constexpr int kQuads = kRuns * 4;
  static constexpr int kLaneStride = kKeysDense ? 1 : kColumnLanes;

  // Pinned, so that what follows from it is not kept in registers across the caller's loops.
  static __device__ __forceinline__ int thread() {
    uint32_t index = threadIdx.x;
    if (kHolders == kThreads) cuda::pin(index);
    return static_cast<int>(index % kHolders);
  }
  static __device__ __forceinline__ int key_lane() { return thread() / kLaneStride % kKeyLanes; }
  static __device__ __forceinline__ int first_key(int run) {
    return (run * kKeyLanes + key_lane()) * 4;
  }

  // The sum over all key lanes of `parts[key lane]`. Each exchange halves what a lane carries,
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
    return parts[0];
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
