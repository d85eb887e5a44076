// Elementary functions on vectors, good to a few units in the last place. NaN gives NaN.
#pragma once

#include "platform/cpu/simd.h"

namespace dk::cpu::DK_ISA {

// Coefficients from the highest power down.
template <class... Rest>
DK_INLINE Floats polynomial(Floats x, float highest, Rest... rest) {
  Floats sum = broadcast(highest);
  ((sum = multiply_add(sum, x, broadcast(rest))), ...);
  return sum;
}

// Exactly 1 at 0. Gives 0 below -87.7 and infinity above 88.4, both a little early. One vector is
// a long chain of dependent steps, so several advance side by side.
template <int kCount>
DK_INLINE void exp_each(Floats (&x)[kCount]) {
  // Adding this rounds to an integer n, and leaves n + 127 in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kLog2E = 1.442695F;
  constexpr float kLn2High = 0.693359375F;  // n times it is exact.
  constexpr float kLn2Low = -2.1219444e-4F;
  // A minimax fit on [-ln 2 / 2, ln 2 / 2], within 4e-9.
  constexpr float kFit[] = {
      0.00138145598F, 0.0083687357F, 0.0416683899F, 0.166665205F, 0.499999934F, 1, 1};
  Floats rounded[kCount];
  Floats sum[kCount];
  DK_UNROLL for (int i = 0; i < kCount; ++i) {
    x[i] = at_most(at_least(x[i], -88), 89);
    rounded[i] = multiply_add(x[i], broadcast(kLog2E), broadcast(kRounder));
  }
  DK_UNROLL for (int i = 0; i < kCount; ++i) {
    const Floats n = rounded[i] - kRounder;
    x[i] = multiply_add(n, broadcast(-kLn2Low), multiply_add(n, broadcast(-kLn2High), x[i]));
    sum[i] = broadcast(kFit[0]);
  }
  DK_UNROLL for (int power = 1; power < 7; ++power) {
    DK_UNROLL for (int i = 0; i < kCount; ++i) {
      sum[i] = multiply_add(sum[i], x[i], broadcast(kFit[power]));
    }
  }
  DK_UNROLL for (int i = 0; i < kCount; ++i) {
    x[i] = sum[i] * bit_cast<Floats>(bit_cast<Words>(rounded[i]) << 23U);
  }
}

DK_INLINE Floats exp(Floats x) {
  Floats one[] = {x};
  exp_each(one);
  return one[0];
}

DK_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp(-x)); }

template <int kCount>
DK_INLINE void silu_each(Floats (&x)[kCount]) {
  Floats powers[kCount];
  DK_UNROLL for (int i = 0; i < kCount; ++i) powers[i] = -x[i];
  exp_each(powers);
  DK_UNROLL for (int i = 0; i < kCount; ++i) x[i] /= 1.0F + powers[i];
}

// max(x, 0) + ln(1 + z) with z = exp(-|x|), and ln(1 + z) = 2 atanh(z / (2 + z)).
DK_INLINE Floats softplus(Floats x) {
  const Floats z = exp(bit_cast<Floats>(bit_cast<Words>(x) | 0x80000000U));
  const Floats s = z / (2.0F + z);
  const Floats series =
      polynomial(s * s, 2.0F / 13, 2.0F / 11, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F);
  return multiply_add(s, series, at_least(x, 0));
}

}  // namespace dk::cpu::DK_ISA
