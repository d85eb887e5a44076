// Two ways to multiply a vector of words of codes by x. Each code stays in its word's lane, and it
// is x that is rearranged, into kVectors vectors for each such step.
//
// `arrange` takes in x[j] the elements for code j of each word, and each lane's unit, a power of
// two that `unit` chose for its group. `multiply` gives, for two rows, each lane's sum of
// (code - kMiddle) * x / unit.
#pragma once

#include "ops/affine_matmul/cpu/products.h"

namespace dk::affine_matmul::DK_ISA {

// On x86, GCC would load the vector again in each instruction that uses it.
template <class Vector>
DK_INLINE Vector load_once(const void* from) {
  auto x = load_bits<Vector>(from);
#if defined(DK_ISA_AVX512) || defined(DK_ISA_AVX2)
  asm("" : "+v"(x));
#endif
  return x;
}

// Three instructions for each code of a word: mask, convert, multiply-add. A code keeps its place
// in the word, and x is divided by that place's power of two.
template <int kBits>
struct FloatSteps {
  static constexpr int kPerWord = kWordBits / kBits;
  static constexpr int kVectors = kPerWord + 1;  // The last is -kMiddle times each lane's sum.
  static constexpr float kMiddle = 1 << (kBits - 1);

  static DK_INLINE float unit(const float* /*x*/, int64_t /*size*/) { return 1; }

  static DK_INLINE void arrange(const Floats (&x)[kPerWord], Floats /*units*/, float* to) {
    Floats sum = {};
    DK_UNROLL for (int j = 0; j < kPerWord; ++j) {
      sum += x[j];
      store(to + j * kLanes, is_last(j) ? x[j] : x[j] / static_cast<float>(1U << j * kBits));
    }
    store(to + kPerWord * kLanes, sum * -kMiddle);
  }

  static DK_INLINE void multiply(const Words (&words)[2], const float* x, Floats (&products)[2]) {
    const auto start = load_once<Floats>(x + kPerWord * kLanes);
    Floats partial[2][2] = {{start}, {start}};
    DK_UNROLL for (int j = 0; j < kPerWord; ++j) {
      const auto factor = load_once<Floats>(x + j * kLanes);
      DK_UNROLL for (int i = 0; i < 2; ++i) {
        const Floats code = to_floats(field(words[i], j));
        partial[i][j % 2] = j == 1 ? code * factor : multiply_add(code, factor, partial[i][j % 2]);
      }
    }
    DK_UNROLL for (int i = 0; i < 2; ++i) products[i] = partial[i][0] + partial[i][1];
  }

 private:
  // The last code would be taken for a sign, so it alone is shifted down.
  static constexpr bool is_last(int j) { return j == kPerWord - 1; }

  static DK_INLINE Words field(Words words, int j) {
    return is_last(j) ? words >> j * kBits : words & ((1U << kBits) - 1) << j * kBits;
  }
};

// For 4 bits, in 19 instructions where floats take 25. x / unit is rounded to an integer of 23
// bits and cut into three signed bytes, so the products and their sums are exact.
struct ByteSteps {
  static constexpr int kPerWord = 8;
  static constexpr int kDigits = 3;
  // Each digit for the even codes and for the odd ones, then -kMiddle times each lane's sum.
  static constexpr int kVectors = 2 * kDigits + 1;
  static constexpr float kMiddle = 8;

  // The least with which |x| / unit <= 2^22 - 2^15, where the top digit is within 127. An x that is
  // not finite gets digits that mean nothing, and reaches the result through its group's sum.
  static DK_INLINE float unit(const float* x, int64_t size) {
    Words lanes = {};
    for (int64_t k = 0; k < size; k += kLanes) {
      const Words magnitudes = load_bits<Words>(x + k) & 0x7fffffffU;
      lanes = magnitudes > lanes ? magnitudes : lanes;
    }
    uint32_t largest = 0;
    for (int lane = 0; lane < kLanes; ++lane) largest = greater<uint32_t>(largest, lanes[lane]);
    const uint32_t exponent = (largest + (1U << 17U)) >> 23U;
    return bit_cast<float>((greater(exponent, 22U) - 21) << 23U);
  }

  static DK_INLINE void arrange(const Floats (&x)[kPerWord], Floats units, float* to) {
    constexpr float kRounder = 0x1.8p23F;  // Adding it leaves an integer in the lowest bits.
    const Floats inverses = 1.0F / units;
    Words vectors[kVectors] = {};
    DK_UNROLL for (unsigned j = 0; j < kPerWord; ++j) {
      const Words n = bit_cast<Words>(x[j] * inverses + kRounder) - bit_cast<uint32_t>(kRounder);
      const Words digits[] = {n & 127U, n >> 7U, -((n + (1U << 14U)) >> 15U)};
      DK_UNROLL for (int d = 0; d < kDigits; ++d) {
        vectors[2 * d + j % 2] |= (digits[d] & 255U) << j / 2 * 8;
      }
      vectors[kVectors - 1] -= n * 8U;
    }
    memcpy(to, vectors, sizeof(vectors));
  }

  static DK_INLINE void multiply(const Words (&words)[2], const float* x, Floats (&products)[2]) {
    constexpr int16_t kPlaces[] = {1, 128, -32768};  // 32768 would not fit.
    constexpr uint32_t kLowCodes = 0x0f0f0f0f;
    const auto start = load_bits<Words>(x + 2 * kDigits * kLanes);
    Words sums[] = {start, start};
    DK_UNROLL for (int d = 0; d < kDigits; ++d) {
      const auto even = load_once<Words>(x + 2 * d * kLanes);
      const auto odd = load_once<Words>(x + (2 * d + 1) * kLanes);
      DK_UNROLL for (int i = 0; i < 2; ++i) {
        const Shorts pairs =
            dot_bytes(words[i] & kLowCodes, even) + dot_bytes(words[i] >> 4U & kLowCodes, odd);
        sums[i] += dot_shorts(pairs, kPlaces[d]);
      }
    }
    DK_UNROLL for (int i = 0; i < 2; ++i) {
      products[i] = __builtin_convertvector(bit_cast<Ints>(sums[i]), Floats);
    }
  }

 private:
  using Shorts = int16_t __attribute__((vector_size(sizeof(Words))));

  // Adds the products of each two neighbouring bytes. Codes are below 128, and digits are signed.
  static DK_INLINE Shorts dot_bytes(Words codes, Words digits) {
#if defined(DK_ISA_AVX512)
    return bit_cast<Shorts>(
        _mm512_maddubs_epi16(bit_cast<__m512i>(codes), bit_cast<__m512i>(digits)));
#elif defined(DK_ISA_AVX2)
    return bit_cast<Shorts>(
        _mm256_maddubs_epi16(bit_cast<__m256i>(codes), bit_cast<__m256i>(digits)));
#else
    const auto high = [](Words x) { return bit_cast<Shorts>(x) >> 8; };
    return high(codes) * high(digits) + high(codes << 8U) * high(digits << 8U);
#endif
  }

  // `factor` times the sum of each two neighbours.
  static DK_INLINE Words dot_shorts(Shorts x, int16_t factor) {
#if defined(DK_ISA_AVX512)
    return bit_cast<Words>(_mm512_madd_epi16(bit_cast<__m512i>(x), _mm512_set1_epi16(factor)));
#elif defined(DK_ISA_AVX2)
    return bit_cast<Words>(_mm256_madd_epi16(bit_cast<__m256i>(x), _mm256_set1_epi16(factor)));
#else
    const auto high = [](Words words) { return bit_cast<Ints>(words) >> 16; };
    return bit_cast<Words>((high(bit_cast<Words>(x)) + high(bit_cast<Words>(x) << 16U)) * factor);
#endif
  }
};

}  // namespace dk::affine_matmul::DK_ISA
