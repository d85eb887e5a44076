// Vectors of floats for the instruction set DK_ISA. Only *.simd.cpp files may include this.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "core/dtype.h"

#if defined(DK_ISA_AVX512) || defined(DK_ISA_AVX2)
#include <immintrin.h>
#elif defined(DK_ISA_NEON)
#include <arm_neon.h>
#endif

#define DK_UNROLL _Pragma("GCC unroll 16")

namespace dk::cpu::DK_ISA {

#if defined(DK_ISA_AVX512) || defined(DK_ISA_LANES16)
inline constexpr int64_t kLanes = 16;
inline constexpr int kRegisters = 32;
#elif defined(DK_ISA_AVX2)
inline constexpr int64_t kLanes = 8;
inline constexpr int kRegisters = 16;
#elif defined(DK_ISA_NEON)
inline constexpr int64_t kLanes = 4;
inline constexpr int kRegisters = 32;
#else
inline constexpr int64_t kLanes = 4;
inline constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using HalfWords = uint16_t __attribute__((vector_size(kLanes * 2)));

// ---- Arithmetic ---------------------------------------------------------------------------------

DK_INLINE Floats broadcast(float x) { return x - Floats{}; }  // Adding would lose the sign of -0.

// a * b + c, rounded once where the processor can.
DK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(DK_ISA_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(DK_ISA_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(DK_ISA_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both keep a NaN in x. The all-ones masks here and below avoid false warnings from GCC 12.
DK_INLINE Floats at_least(Floats x, float bound) {
#if defined(DK_ISA_AVX512)
  return _mm512_maskz_max_ps(0xffff, broadcast(bound), x);
#elif defined(DK_ISA_AVX2)
  return _mm256_max_ps(broadcast(bound), x);
#else
  return x < bound ? broadcast(bound) : x;
#endif
}

DK_INLINE Floats at_most(Floats x, float bound) {
#if defined(DK_ISA_AVX512)
  return _mm512_maskz_min_ps(0xffff, broadcast(bound), x);
#elif defined(DK_ISA_AVX2)
  return _mm256_min_ps(broadcast(bound), x);
#else
  return x > bound ? broadcast(bound) : x;
#endif
}

// ---- Across lanes -------------------------------------------------------------------------------

template <int... kIndex>
DK_INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Ints{kIndex...});
#endif
}

using EachLane = std::make_integer_sequence<int, kLanes>;

// Swaps the odd blocks of `a` with the even blocks of `b`.
template <int kBlock, int... kLane>
DK_INLINE void swap_blocks(Floats& a, Floats& b, std::integer_sequence<int, kLane...> /*lanes*/) {
  const Floats even = shuffle<((kLane & kBlock) != 0 ? kLane - kBlock + kLanes : kLane)...>(a, b);
  b = shuffle<((kLane & kBlock) != 0 ? kLane + kLanes : kLane + kBlock)...>(a, b);
  a = even;
}

template <int kBlock = kLanes / 2>
DK_INLINE void transpose(Floats (&rows)[kLanes]) {
  DK_UNROLL for (int i = 0; i < kLanes; ++i) {
    if ((i & kBlock) == 0) swap_blocks<kBlock>(rows[i], rows[i + kBlock], EachLane{});
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
}

// Adds to each lane those at a multiple of 2 from it.
template <int kBlock, int... kLane>
DK_INLINE Floats sum_alternate_lanes(Floats x, std::integer_sequence<int, kLane...> lanes) {
  x += shuffle<(kLane ^ kBlock)...>(x, x);
  if constexpr (kBlock > 2) return sum_alternate_lanes<kBlock / 2>(x, lanes);
  return x;
}

struct Sums {
  float first;
  float second;
};

// Two sums over lanes cost little more than one.
DK_INLINE Sums sum_lanes(Floats first, Floats second) {
  swap_blocks<1>(first, second, EachLane{});
  const Floats sums = sum_alternate_lanes<kLanes / 2>(first + second, EachLane{});
  return {sums[0], sums[1]};
}

// ---- Memory: any alignment; conversions round to nearest, ties to even --------------------------

template <class Vector>
DK_INLINE Vector load_bits(const void* from) {
  Vector x;
  memcpy(&x, from, sizeof(x));
  return x;
}

DK_INLINE Words load_widened(const void* from) {
#if defined(DK_ISA_AVX512)
  return bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, load_bits<__m256i>(from)));
#elif defined(DK_ISA_AVX2)
  return bit_cast<Words>(_mm256_cvtepu16_epi32(load_bits<__m128i>(from)));
#else
  return __builtin_convertvector(load_bits<HalfWords>(from), Words);
#endif
}

// Each lane must fit 16 bits.
DK_INLINE void store_narrowed(void* to, Words x) {
#if defined(DK_ISA_AVX2)
  const auto wide = bit_cast<__m256i>(x);
  const __m128i narrow =
      _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
#else
  const auto narrow = __builtin_convertvector(x, HalfWords);
#endif
  memcpy(to, &narrow, sizeof(narrow));
}

// Unlike memcpy, a store through this type cannot alias pointers and counters.
// A typedef, as Clang ignores `aligned` in an alias.
typedef float UnalignedFloats __attribute__((vector_size(kLanes * 4), aligned(4)));

DK_INLINE Floats load(const float* from) { return *reinterpret_cast<const UnalignedFloats*>(from); }

DK_INLINE Floats load(const BFloat16* from) { return bit_cast<Floats>(load_widened(from) << 16U); }

DK_INLINE Floats load(const Float16* from) {
#if defined(DK_ISA_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, load_bits<__m256i>(from));
#elif defined(DK_ISA_AVX2)
  return _mm256_cvtph_ps(load_bits<__m128i>(from));
#elif defined(DK_ISA_NEON)
  return vcvt_f32_f16(load_bits<float16x4_t>(from));
#else
  const Words bits = load_widened(from);
  const auto rest = bit_cast<Ints>(bits & 0x7fffU);
  const auto subnormal = bit_cast<Ints>(__builtin_convertvector(rest, Floats) * 0x1p-24F);
  const Ints normal = (rest << 13) + (112 << 23) + ((rest >= 0x7c00) & (112 << 23));
  return bit_cast<Floats>(bit_cast<Words>(rest < 0x0400 ? subnormal : normal) | (bits & 0x8000U)
                                                                                    << 16U);
#endif
}

DK_INLINE void store(float* to, Floats x) { *reinterpret_cast<UnalignedFloats*>(to) = x; }

DK_INLINE void store(BFloat16* to, Floats x) {
  const auto bits = bit_cast<Words>(x);
  const Words rounded = (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
  // NOLINTNEXTLINE(misc-redundant-expression): false for NaN.
  store_narrowed(to, x == x ? rounded : Words{} + 0x7fffU);
}

DK_INLINE void store(Float16* to, Floats x) {
#if defined(DK_ISA_AVX512)
  const __m256i narrow = _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(DK_ISA_AVX2)
  const __m128i narrow = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(DK_ISA_NEON)
  const float16x4_t narrow = vcvt_f16_f32(x);
#else
  // The cases of from_float<Float16>.
  const auto rest = bit_cast<Words>(x) & 0x7fffffffU;
  Words half = bit_cast<Words>(bit_cast<Floats>(rest) + 0.5F) - 0x3f000000U;
  half = rest >= 0x38800000U ? (rest - (112U << 23U) + 0xfffU + (rest >> 13U & 1U)) >> 13U : half;
  half = rest >= 0x477ff000U ? Words{} + 0x7c00U : half;
  half = rest > 0x7f800000U ? Words{} + 0x7fffU : half;
  const auto narrow =
      __builtin_convertvector(half | (bit_cast<Words>(x) >> 16U & 0x8000U), HalfWords);
#endif
  memcpy(to, &narrow, sizeof(narrow));
}

// Past the caches where the processor can, so a line that is written whole is not first read. `to`
// must be aligned to a vector, and a thread must call `finish_streaming` before it hands over.
DK_INLINE void stream(float* to, Floats x) {
#if defined(DK_ISA_AVX512)
  _mm512_stream_ps(to, x);
#elif defined(DK_ISA_AVX2)
  _mm256_stream_ps(to, x);
#else
  store(to, x);
#endif
}

DK_INLINE void finish_streaming() {
#if defined(DK_ISA_AVX512) || defined(DK_ISA_AVX2)
  _mm_sfence();
#endif
}

// These touch only `count` <= kLanes elements. The other lanes load as zero.
template <class T>
DK_INLINE Floats load_first(const T* from, int64_t count) {
  T padded[kLanes] = {};
  memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
DK_INLINE void store_first(T* to, Floats x, int64_t count) {
  T padded[kLanes];
  store(padded, x);
  memcpy(to, padded, count * sizeof(T));
}

inline constexpr int64_t kCacheLine = 64;

// For prefetches: unlike pointer arithmetic, it may leave the object.
DK_INLINE const void* address_at(const void* base, int64_t bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes);
}

// Into the second-level cache. Never faults, whatever the address.
DK_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(address_at(base, bytes), 0, 2);
  asm volatile("");  // Else GCC takes a function that only prefetches for dead code.
}

// Likewise, into the first-level cache.
DK_INLINE void prefetch_near(const void* base, int64_t bytes) {
  __builtin_prefetch(address_at(base, bytes), 0, 3);
  asm volatile("");
}

}  // namespace dk::cpu::DK_ISA
