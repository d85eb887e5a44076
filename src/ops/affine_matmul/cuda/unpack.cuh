// Turns packed codes into the 16-bit operands of tensor cores. Each weight is rounded once.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/kernel.h"
#include "ops/affine_matmul/problem.h"
#include "platform/cuda/vector.cuh"

namespace dk::affine_matmul {

// A group's scale and bias, each in the low half of a word. Zeros give weights of zero.
struct Affine {
  uint32_t scale = 0;
  uint32_t bias = 0;
};

// Codes of 4 bits come out of their word in the order 0 4 1 5 2 6 3 7, at no cost. These two
// functions put eight elements into that order, and back.
template <class T>
__device__ __forceinline__ cuda::Vector<T> interleave(const cuda::Vector<T>& eight) {
  const auto& w = eight.words;
  return {{__byte_perm(w[0], w[2], 0x5410), __byte_perm(w[0], w[2], 0x7632),
           __byte_perm(w[1], w[3], 0x5410), __byte_perm(w[1], w[3], 0x7632)}};
}

template <class T>
__device__ __forceinline__ cuda::Vector<T> deinterleave(const cuda::Vector<T>& eight) {
  const auto& w = eight.words;
  return {{__byte_perm(w[0], w[1], 0x5410), __byte_perm(w[2], w[3], 0x5410),
           __byte_perm(w[0], w[1], 0x7632), __byte_perm(w[2], w[3], 0x7632)}};
}

// A code set into the low bits of a power of two whose last place is worth 1 gives that power plus
// the code. This is several times faster than a conversion.
template <class T>
__device__ __forceinline__ cuda::Vector<T> unpack_nibbles(uint32_t word, Affine affine) {
  constexpr uint32_t kBoth = 0x10001;
  constexpr bool kBrain = std::is_same_v<T, BFloat16>;
  constexpr uint32_t kPower = (kBrain ? 0x4300 : 0x6400) * kBoth;  // 128 or 1024
  constexpr uint32_t kOne = (kBrain ? 0x3f80 : 0x3c00) * kBoth;
  const uint32_t scale = __byte_perm(affine.scale, 0, 0x1010);
  const uint32_t bias = __byte_perm(affine.bias, 0, 0x1010);
  cuda::Vector<T> eight;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t raised = cuda::mask_and_set(word >> 4 * i, 0xf * kBoth, kPower);
    const uint32_t codes = cuda::multiply_add_pairs<T>(raised, kOne, kPower | 0x8000 * kBoth);
    eight.words[i] = cuda::multiply_add_pairs<T>(codes, scale, bias);
  }
  return eight;
}

// The same by way of float, for code `index` of `words`.
template <int kBits>
__device__ __forceinline__ float unpack_code(const uint32_t* words, int index) {
  constexpr uint32_t kPower = 0x4b000000;  // 2^23
  const int word = index * kBits / kWordBits;
  const int shift = index * kBits % kWordBits;
  if (kBits == 8)
    return __uint_as_float(__byte_perm(words[word], kPower, 0x7650 + shift / 8)) - 0x1p23F;
  const uint32_t field = shift + kBits > kWordBits
                             ? __funnelshift_r(words[word], words[word + 1], shift)
                             : words[word] >> shift;
  return __uint_as_float(cuda::mask_and_set(field, (1U << kBits) - 1, kPower)) - 0x1p23F;
}

// Weights 8 j to 8 j + 7 of `words`, interleaved if kBits is 4. j must fold to a constant.
template <class T, int kBits>
__device__ __forceinline__ cuda::Vector<T> unpack_eight(const uint32_t* words, int j,
                                                        Affine affine) {
  if constexpr (kBits == 0) {
    return {{words[4 * j], words[4 * j + 1], words[4 * j + 2], words[4 * j + 3]}};
  } else if constexpr (kBits == 4) {
    return unpack_nibbles<T>(words[j], affine);
  } else {
    const float scale = cuda::unpack_half<T>(affine.scale, 0);
    const float bias = cuda::unpack_half<T>(affine.bias, 0);
    float weights[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) weights[i] = unpack_code<kBits>(words, 8 * j + i) * scale + bias;
    return cuda::Vector<T>::pack(weights);
  }
}

// Reads kCount words, in accesses of 16 bytes if they fill those.
template <int kCount>
__device__ __forceinline__ void load_words(uint32_t* words, const uint32_t* from) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kCount % 4 != 0) {
      words[i] = from[i];
    } else if (i % 4 == 0) {
      const uint4 four = *reinterpret_cast<const uint4*>(from + i);
      words[i] = four.x;
      words[i + 1] = four.y;
      words[i + 2] = four.z;
      words[i + 3] = four.w;
    }
  }
}

// Calls `function` with a valid, nonzero `bits` as a std::integral_constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `function` exists on one side only.
#endif
template <class Function>
DK_INLINE void with_bits(int bits, const Function& function) {
  if (bits == 4) return function(std::integral_constant<int, 4>());
  if (bits == 8) return function(std::integral_constant<int, 8>());
  if (bits == 2) return function(std::integral_constant<int, 2>());
  if (bits == 3) return function(std::integral_constant<int, 3>());
  if (bits == 5) return function(std::integral_constant<int, 5>());
  function(std::integral_constant<int, 6>());
}

// What both tensor-core kernels need of a call.
inline Verdict fits_tensor_cores(const Problem& p) {
  if (p.x.dtype == DK_FLOAT32) return declines("tensor cores would round a float32 x");
  if ((p.bits == 0 ? p.weight : p.scales).dtype != p.x.dtype) {
    return declines("the weights or scales do not have the dtype of x");
  }
  // The error of a lone sum of rounded weights can be large beside that sum.
  if (p.bits != 0 && p.rows < 8) return declines("it rounds weights, and N is below 8");
  if (p.depth % 8 != 0 || p.depth > 1 << 30) return misses("K is not a multiple of 8 up to 2^30");
  if (p.tokens > 0 && !p.x.has_aligned_rows(1, 16)) {
    return misses("the rows of x are not dense and aligned to 16 bytes");
  }
  if (!p.weight.has_aligned_rows(1, p.bits % 4 == 0 ? 16 : 4)) {
    return misses("the rows of weight are not dense and aligned to 16 bytes");
  }
  if (p.groups() > 1 && (p.scales.stride[1] != 1 || p.biases.stride[1] != 1)) {
    return misses("the rows of scales and biases are not dense");
  }
  return accepts();
}

}  // namespace dk::affine_matmul
