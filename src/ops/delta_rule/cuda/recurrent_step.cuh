// One token of the recurrence on a state held in registers, for cuda_recurrent and cuda_decode.
//
// With a = exp(g), one pass over S serves both of its reads:
//
//     u = beta (write v - S^T (a erase k))      o = S^T (a q) + (q . k) u      S <- a S + k u^T
//
// Normalisation and the scale are single factors, applied to the sums.
#pragma once

#include <cstdint>

#include "ops/delta_rule/cuda/gate_factor.cuh"
#include "ops/delta_rule/gates.h"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/math.cuh"

namespace dk::delta_rule {

// What the arithmetic needs of a problem. An absent tensor has dtype 0.
struct StepOptions {
  explicit StepOptions(const Problem& p)
      : qkv(p.q.dtype),
        g(p.g.dtype),
        a_log(p.a_log.dtype),
        dt_bias(p.dt_bias.dtype),
        beta(p.beta.dtype),
        erase(p.erase.dtype),
        write(p.write.dtype),
        value_decay(p.value_decay.dtype),
        decay_form(p.decay_form),
        gate_form(p.gate_form),
        scale(static_cast<float>(p.scale)),
        qk_eps(static_cast<float>(p.qk_eps)),
        lower_bound(static_cast<float>(p.lower_bound)),
        normalize_qk(p.normalize_qk) {}

  dk_dtype qkv, g, a_log, dt_bias, beta, erase, write, value_decay;
  dk_decay_form decay_form;
  dk_gate_form gate_form;
  float scale, qk_eps, lower_bound;
  bool normalize_qk;
};

// ---- Inputs: fetched as bits, and turned into terms later ---------------------------------------

// The bits of absent tensors are ignored.
struct KeyBits {
  uint32_t q = 0, k = 0, g = 0, dt_bias = 0, erase = 0;
};

struct ValueBits {
  uint32_t v = 0, beta = 0, write = 0, decay = 0;
};

__device__ __forceinline__ float decay_factor(const StepOptions& options, const KeyBits& bits,
                                              uint32_t a_log) {
  float g = options.g != 0 ? cuda::widen(options.g, bits.g) : 0;
  if (options.decay_form != DK_DECAY_LOG && options.g != 0) {
    const Problem form = {.lower_bound = options.lower_bound, .decay_form = options.decay_form};
    if (options.dt_bias != 0) g += cuda::widen(options.dt_bias, bits.dt_bias);
    g = activate_decay(form, g, options.a_log != 0 ? cuda::widen(options.a_log, a_log) : 0);
  }
  return expf(g);
}

// Sums over the key channels.
struct alignas(16) KeySums {
  float qq, kk, qk;

  __device__ __forceinline__ void add(const KeySums& other) {
    qq += other.qq;
    kk += other.kk;
    qk += other.qk;
  }
  __device__ __forceinline__ KeySums over_warp() const {
    float sums[] = {qq, kk, qk};
    cuda::warp_sums<cuda::kWarpSize>(sums);
    return {sums[0], sums[1], sums[2]};
  }
};

// What the sums with the raw q and k are multiplied by.
struct alignas(16) Factors {
  float q, k;
  float qk;  // The raw q . k

  static __device__ __forceinline__ Factors of(const StepOptions& options, const KeySums& sums) {
    if (!options.normalize_qk) return {options.scale, 1, sums.qk};
    return normalising(options, sums);
  }

  static __device__ __forceinline__ Factors normalising(const StepOptions& options,
                                                        const KeySums& sums) {
    return {options.scale * rsqrtf(sums.qq + options.qk_eps), rsqrtf(sums.kk + options.qk_eps),
            sums.qk};
  }
};

struct alignas(16) ValueTerms {
  float written;  // write v
  float beta;
  float decay;

  static __device__ __forceinline__ ValueTerms of(const StepOptions& options,
                                                  const ValueBits& bits) {
    return {gate_factor(options.gate_form, options.write, bits.write, false) *
                cuda::widen(options.qkv, bits.v),
            gate_factor(options.gate_form, options.beta, bits.beta, true),
            options.value_decay != 0 ? expf(cuda::widen(options.value_decay, bits.decay)) : 1};
  }
};

// A token's terms in shared memory. Channels past the problem's hold zeros for q and k.
template <int kKeys, int kColumns>
struct alignas(16) TokenTerms {
  float decay[kKeys];
  float key[kKeys];
  float decayed_erase[kKeys];
  float decayed_query[kKeys];
  ValueTerms values[kColumns];

  // Returns the channel's part of the sums.
  __device__ __forceinline__ KeySums set_key(const StepOptions& options, int channel,
                                             const KeyBits& bits, float factor) {
    const float q = cuda::widen(options.qkv, bits.q);
    const float k = cuda::widen(options.qkv, bits.k);
    decay[channel] = factor;
    key[channel] = k;
    decayed_erase[channel] =
        factor * gate_factor(options.gate_form, options.erase, bits.erase, true) * k;
    decayed_query[channel] = factor * q;
    return {q * q, k * k, q * k};
  }
};

// ---- The state ----------------------------------------------------------------------------------

// A thread's share of the state: kValues adjacent columns, and every kKeyLanes-th run of four keys.
template <int kKeys, int kKeyLanes, int kValues>
struct StateShare {
  static constexpr int kRuns = kKeys / kKeyLanes / 4;
  static_assert(kRuns * kKeyLanes * 4 == kKeys);
  using Run = cuda::Vector<float, 4>;

  int key_lane;
  int first_column;  // In the block's slice.
  float s[kRuns][4][kValues] = {};

  __device__ __forceinline__ int first_key(int run) const {
    return (run * kKeyLanes + key_lane) * 4;
  }

  // Calls `visit(key, column, element)` for each element.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kRuns * 4; ++i) {
#pragma unroll
      for (int j = 0; j < kValues; ++j) {
        visit(first_key(i / 4) + i % 4, first_column + j, s[i / 4][i % 4][j]);
      }
    }
  }

  // Applies the value decay, and gives this thread's part of S^T (a erase k) and S^T (a q).
  template <class Terms>
  __device__ __forceinline__ void read(const StepOptions& options, const Terms& terms,
                                       float (&erased)[kValues], float (&recalled)[kValues]) {
    if (options.value_decay != 0) {
      for_each([&](int, int column, float& element) { element *= terms.values[column].decay; });
    }
#pragma unroll
    for (int j = 0; j < kValues; ++j) erased[j] = recalled[j] = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Run erase = Run::load(terms.decayed_erase + first_key(run));
      const Run query = Run::load(terms.decayed_query + first_key(run));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < kValues; ++j) {
          erased[j] += s[run][i][j] * erase[i];
          recalled[j] += s[run][i][j] * query[i];
        }
      }
    }
  }

  // Given the whole sums, advances the state. Returns the output of column `key_lane`, if the
  // thread has that many.
  template <class Terms>
  __device__ __forceinline__ float advance(const Terms& terms, const Factors& factors,
                                           const float (&erased)[kValues],
                                           const float (&recalled)[kValues]) {
    static_assert(kValues <= kKeyLanes);
    float update[kValues];
    float output = 0;
#pragma unroll
    for (int j = 0; j < kValues; ++j) {
      const ValueTerms value = terms.values[first_column + j];
      update[j] = factors.k * value.beta * (value.written - factors.k * erased[j]);
      const float sum = recalled[j] + factors.qk * update[j];
      output = j == key_lane ? sum : output;
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Run decay = Run::load(terms.decay + first_key(run));
      const Run key = Run::load(terms.key + first_key(run));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < kValues; ++j) {
          s[run][i][j] = s[run][i][j] * decay[i] + key[i] * update[j];
        }
      }
    }
    return factors.q * output;
  }
};

// Zeroes a padding sequence's outputs in a block's slice of columns.
__device__ __forceinline__ void zero_slice(const View<4>& o, const Sequence& sequence,
                                           uint32_t head, int64_t first_column, int columns) {
  const int64_t column = first_column + threadIdx.x;
  if (static_cast<int>(threadIdx.x) >= columns) return;
#pragma unroll 1
  for (int64_t t = 0; t < sequence.length; ++t) {
    o.store(o.offset(sequence.batch, sequence.begin + t, head, column), 0.0F);
  }
}

}  // namespace dk::delta_rule
