// Element types, and scalar conversion between them on the host and the device.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/portable.h"
#include "deltakern/base.h"

namespace dk {

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

template <class To, class From>
DK_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

DK_INLINE constexpr int64_t size_of(dk_dtype dtype) {
  if (dtype == DK_BFLOAT16 || dtype == DK_FLOAT16) return 2;
  if (dtype == DK_FLOAT64 || dtype == DK_INT64) return 8;
  return dtype == DK_BOOL ? 1 : 4;
}

DK_INLINE float to_float(float x) { return x; }

DK_INLINE float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16U); }

DK_INLINE float to_float(Float16 x) {
#ifdef __CUDA_ARCH__
  float out;
  asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(x.bits));
  return out;
#else
  const uint32_t sign = (x.bits & 0x8000U) << 16U;
  const uint32_t rest = x.bits & 0x7fffU;
  if (rest >= 0x7c00U) return bit_cast<float>(sign | 0x7f800000U | rest << 13U);
  if (rest >= 0x0400U) return bit_cast<float>(sign | ((rest << 13U) + (112U << 23U)));
  return bit_cast<float>(sign | bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F));
#endif
}

// Rounds to nearest, ties to even.
template <class T>
DK_INLINE T from_float(float x);

template <>
DK_INLINE float from_float<float>(float x) {
  return x;
}

template <>
DK_INLINE BFloat16 from_float<BFloat16>(float x) {
#ifdef __CUDA_ARCH__
  BFloat16 out;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(x));
  return out;
#else
  const auto bits = bit_cast<uint32_t>(x);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return {0x7fffU};
  return {static_cast<uint16_t>((bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U)};
#endif
}

template <>
DK_INLINE Float16 from_float<Float16>(float x) {
#ifdef __CUDA_ARCH__
  Float16 out;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x));
  return out;
#else
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16U & 0x8000U;
  const uint32_t rest = bit_cast<uint32_t>(x) & 0x7fffffffU;
  uint32_t half = 0;
  if (rest > 0x7f800000U) {
    half = 0x7fffU;
  } else if (rest >= 0x477ff000U) {  // 65520 and above round to infinity
    half = 0x7c00U;
  } else if (rest >= 0x38800000U) {
    half = (rest - (112U << 23U) + 0xfffU + (rest >> 13U & 1U)) >> 13U;
  } else {  // Adding 0.5 rounds to a multiple of 2^-24, the subnormal step.
    half = bit_cast<uint32_t>(bit_cast<float>(rest) + 0.5F) - 0x3f000000U;
  }
  return {static_cast<uint16_t>(sign | half)};
#endif
}

}  // namespace dk
