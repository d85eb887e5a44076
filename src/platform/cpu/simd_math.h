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

// exp(x) = power * exp(rest), with |rest| <= ln 2 / 2. The power of two is 0 below -87.7 and
// infinity above 88.4, both a little early.
struct Reduced {
  Floats power;
  Floats rest;
};

// With kSign -1, this reduces -x, and gives -rest.
template <int kSign>
DK_INLINE Reduced reduce_exponent(Floats x) {
  // Adding this rounds to an integer n, and leaves n + 127 in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kLog2E = kSign * 1.442695F;
  constexpr float kLn2High = kSign * 0.693359375F;  // n times it is exact.
  constexpr float kLn2Low = kSign * -2.1219444e-4F;
  x = at_most(at_least(x, kSign > 0 ? -88 : -89), kSign > 0 ? 89 : 88);
  const Floats rounded = multiply_add(x, broadcast(kLog2E), broadcast(kRounder));
  const Floats n = rounded - kRounder;
  return {bit_cast<Floats>(bit_cast<Words>(rounded) << 23U),
          multiply_add(n, broadcast(-kLn2Low), multiply_add(n, broadcast(-kLn2High), x))};
}

// Exactly 1 at 0. One vector is a long chain of dependent steps, so several advance side by side.
template <int kCount>
DK_INLINE void exp_each(Floats (&x)[kCount]) {
  // A minimax fit on [-ln 2 / 2, ln 2 / 2], within 4e-9.
  constexpr float kFit[] = {
      0.00138145598F, 0.0083687357F, 0.0416683899F, 0.166665205F, 0.499999934F, 1, 1};
  Reduced parts[kCount];
  DK_UNROLL for (int i = 0; i < kCount; ++i) {
    parts[i] = reduce_exponent<1>(x[i]);
    x[i] = broadcast(kFit[0]);
  }
  DK_UNROLL for (int term = 1; term < 7; ++term) {
    DK_UNROLL for (int i = 0; i < kCount; ++i) {
      x[i] = multiply_add(x[i], parts[i].rest, broadcast(kFit[term]));
    }
  }
  DK_UNROLL for (int i = 0; i < kCount; ++i) x[i] *= parts[i].power;
}

DK_INLINE Floats exp(Floats x) {
  Floats one[] = {x};
  exp_each(one);
  return one[0];
}

// exp(-r) is (even - odd) / (even + odd) within 6e-9, by its [3/3] Pade approximant. That is
// shorter than a polynomial, and its division merges with the sigmoid's own.
DK_INLINE Floats sigmoid_of_reduced(const Reduced& negated) {
  const Floats square = negated.rest * negated.rest;
  const Floats even = polynomial(square, 1.0F / 10, 1.0F);
  const Floats odd = negated.rest * polynomial(square, 1.0F / 120, 0.5F);
  return (even + odd) / multiply_add(even - odd, negated.power, even + odd);
}

DK_INLINE Floats sigmoid(Floats x) { return sigmoid_of_reduced(reduce_exponent<-1>(x)); }

template <int kCount>
DK_INLINE void silu_each(Floats (&x)[kCount]) {
  Reduced parts[kCount];
  DK_UNROLL for (int i = 0; i < kCount; ++i) parts[i] = reduce_exponent<-1>(x[i]);
  DK_UNROLL for (int i = 0; i < kCount; ++i) x[i] *= sigmoid_of_reduced(parts[i]);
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
