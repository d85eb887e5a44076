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

// Exactly 1 at 0. Gives 0 below -87.7 and infinity above 88.4, both a little early.
DK_INLINE Floats exp(Floats x) {
  // Adding this rounds to an integer n, and leaves n + 127 in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kLog2E = 1.442695F;  // NOLINT(modernize-use-std-numbers)
  constexpr float kLn2High =
      0.693359375F;  // NOLINT(modernize-use-std-numbers): n times it is exact.
  constexpr float kLn2Low = -2.1219444e-4F;
  x = at_most(at_least(x, -88), 89);
  const Floats rounded = multiply_add(x, broadcast(kLog2E), broadcast(kRounder));
  const Floats n = rounded - kRounder;
  const Floats rest =
      multiply_add(n, broadcast(-kLn2Low), multiply_add(n, broadcast(-kLn2High), x));
  // A minimax fit on [-ln 2 / 2, ln 2 / 2], within 4e-9.
  return polynomial(rest, 0.00138145598F, 0.0083687357F, 0.0416683899F, 0.166665205F, 0.499999934F,
                    1.0F, 1.0F) *
         bit_cast<Floats>(bit_cast<Words>(rounded) << 23U);
}

DK_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp(-x)); }

DK_INLINE Floats silu(Floats x) { return x / (1.0F + exp(-x)); }

// max(x, 0) + ln(1 + z) with z = exp(-|x|), and ln(1 + z) = 2 atanh(z / (2 + z)).
DK_INLINE Floats softplus(Floats x) {
  const Floats z = exp(bit_cast<Floats>(bit_cast<Words>(x) | 0x80000000U));
  const Floats s = z / (2.0F + z);
  const Floats series =
      polynomial(s * s, 2.0F / 13, 2.0F / 11, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F);
  return multiply_add(s, series, at_least(x, 0));
}

}  // namespace dk::cpu::DK_ISA
