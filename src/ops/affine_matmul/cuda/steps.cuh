// Two ways to multiply 16 rows of 64 four-bit codes by x on tensor cores, rounding no weight.
//
// Each stages x as the columns of the right operand, with eight floats of `terms` for each step.
// `stage` takes eight elements of a token from each lane of a whole warp. `step` takes the words of
// the upper and lower rows for each half of the step, and those rows' scales and biases.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ops/affine_matmul/cuda/unpack.cuh"
#include "platform/cuda/ptx_mma.cuh"
#include "platform/cuda/tiles.cuh"

namespace dk::affine_matmul {

inline constexpr int kStepShift = 6;
inline constexpr int kStepColumns = 1 << kStepShift;
inline constexpr int kStepVectors = kStepColumns / 8;
inline constexpr int kStepTerms = 8;

template <class T>
__device__ __forceinline__ float sum_of_step(const cuda::Vector<T>& x) {
  return cuda::warp_sum<kStepVectors>(((x[0] + x[1]) + (x[2] + x[3])) +
                                      ((x[4] + x[5]) + (x[6] + x[7])));
}

// Codes become 16-bit floats. A token is a column, and its term is its sum.
template <class T>
struct FloatSteps {
  using Element = T;
  static constexpr int kTokenColumns = 1;
  static constexpr int kVectors = 2;  // That a lane reads of its column in a step.

  // A code set into the mantissa of this power of two gives that power plus the code. It is small,
  // as it must cancel in the sums.
  static constexpr float kOffset = std::is_same_v<T, BFloat16> ? 128 : 64;

  static __device__ __forceinline__ void stage(const cuda::Vector<T>& x, bool inside, unsigned i,
                                               int token, char* columns, int stride, float* terms) {
    const float sum = sum_of_step(x);
    if (!inside) return;
    reinterpret_cast<cuda::Vector<T>*>(columns + token * stride)[i] = interleave(x);
    if (i % kStepVectors == 0) terms[i / kStepVectors * kStepTerms + token] = sum;
  }

  __device__ __forceinline__ void step(const uint32_t (&words)[4],
                                       const cuda::Vector<T> (&x)[kVectors],
                                       const float2 (&factors)[2], float2 terms) {
    float sums[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t upper = words[j / 2 * 2];
      const uint32_t lower = words[j / 2 * 2 + 1];
      const int i = j % 2 * 2;
      cuda::mma<T>(sums, {pair(upper, i), pair(lower, i), pair(upper, i + 1), pair(lower, i + 1)},
                   x[j / 2].words[i], x[j / 2].words[i + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      totals_[i] = fmaf(factors[i / 2].y, i % 2 == 0 ? terms.x : terms.y, totals_[i]);
      totals_[i] = fmaf(factors[i / 2].x, sums[i], totals_[i]);
    }
  }

  // Calls `function(token, row, total)` for this lane's totals.
  template <class Function>
  __device__ __forceinline__ void finish(Function function) const {
    const cuda::FragmentPlace place;
#pragma unroll
    for (int i = 0; i < 4; ++i) function(place.column + i % 2, place.row + i / 2 * 8, totals_[i]);
  }

 private:
  // Codes i and i + 4 of a word, each plus kOffset.
  static __device__ __forceinline__ uint32_t pair(uint32_t word, int i) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return cuda::mask_and_set(word >> 4 * i, 0x000f000f, 0x43004300);
    } else {
      return cuda::mask_and_set(i == 0 ? word << 4U : word >> 4 * (i - 1), 0x00f000f0, 0x54005400);
    }
  }

  float totals_[4] = {};
};

// Unpacking takes most of the time above. This needs one instruction a word, as a byte of two codes
// is an operand as it is:
//
//     16 (low x0 + high x1) = low (16 x0 - x1) + byte x1
//
// x becomes integers that keep 22 bits of its step's largest element, and their four signed bytes
// take a column each. For each two columns, the terms are their unit and a part of the sum of x.
template <class T>
struct ByteSteps {
  using Element = T;
  static constexpr int kTokenColumns = 4;
  static constexpr int kVectors = 1;
  static constexpr float kOffset = 0;

  static __device__ __forceinline__ void stage(const cuda::Vector<T>& x, bool inside, unsigned i,
                                               int token, char* columns, int stride, float* terms) {
    float largest = 0x1p-101F;
#pragma unroll
    for (int k = 0; k < 8; ++k) largest = fmaxf(largest, fabsf(x[k]));
#pragma unroll
    for (int distance = 1; distance < kStepVectors; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(cuda::kAllLanes, largest, distance));
    }
    const float sum = fmaf(largest, 0, sum_of_step(x));  // The integers lose an infinity.
    if (!inside) return;

    // Adding kRounder leaves an integer in the low bits. kHalves makes its lower bytes signed.
    constexpr uint32_t kRounder = 0x4b400000;
    constexpr uint32_t kHalves = 0x00808080;
    const uint32_t power = __float_as_uint(largest) & 0x7f800000U;
    const float up = __uint_as_float((275U << 23U) - power);  // 2^21 / power
    const auto integer = [&](int k) {
      return __float_as_uint(fmaf(x[k], up, __uint_as_float(kRounder))) - kRounder;
    };
    uint32_t for_low[4];
    uint32_t for_byte[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      for_low[k] = (16 * integer(2 * k) - integer(2 * k + 1) + kHalves) ^ kHalves;
      for_byte[k] = (integer(2 * k + 1) + kHalves) ^ kHalves;
    }
    char* to = columns + token * kTokenColumns * stride + i / 8 * 64 + i % 4 * 16 + i % 8 / 4 * 4;
#pragma unroll
    for (int digit = 0; digit < kTokenColumns; ++digit, to += stride) {
      reinterpret_cast<uint32_t*>(to)[0] = gather(for_low, digit);
      reinterpret_cast<uint32_t*>(to)[2] = gather(for_byte, digit);
    }
    if (i % kStepVectors != 0) return;
    const float unit = __uint_as_float(power - (25U << 23U));
    reinterpret_cast<float4*>(terms + i / kStepVectors * kStepTerms)[token] =
        make_float4(unit, sum, unit * 0x1p16F, 0);
  }

  __device__ __forceinline__ void step(const uint32_t (&words)[4],
                                       const cuda::Vector<T> (&x)[kVectors],
                                       const float2 (&factors)[2], float2 terms) {
    constexpr uint32_t kLow = 0x0f0f0f0f;
    int32_t sums[4] = {};
    cuda::mma_bytes(sums, words, x[0].words[2], x[0].words[3]);
    cuda::mma_bytes(sums, {words[0] & kLow, words[1] & kLow, words[2] & kLow, words[3] & kLow},
                    x[0].words[0], x[0].words[1]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto sum = static_cast<float>(sums[2 * i] + 256 * sums[2 * i + 1]);
      totals_[i] = fmaf(factors[i].x, sum * terms.x, fmaf(factors[i].y, terms.y, totals_[i]));
    }
  }

  template <class Function>
  __device__ __forceinline__ void finish(Function function) const {
    const cuda::FragmentPlace place;
    const float upper = cuda::warp_sum<2>(totals_[0]);
    const float lower = cuda::warp_sum<2>(totals_[1]);
    const bool odd = place.lane % 2 != 0;
    function(place.column / kTokenColumns, odd ? place.row + 8 : place.row, odd ? lower : upper);
  }

 private:
  // One byte of each of four words.
  static __device__ __forceinline__ uint32_t gather(const uint32_t (&words)[4], int byte) {
    const uint32_t pairs = byte < 2 ? 0x5140 : 0x7362;
    return __byte_perm(__byte_perm(words[0], words[1], pairs),
                       __byte_perm(words[2], words[3], pairs), byte % 2 == 0 ? 0x5410 : 0x7632);
  }

  float totals_[2] = {};
};

}  // namespace dk::affine_matmul
