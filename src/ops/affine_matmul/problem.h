// A validated call of the affine matrix product. deltakern/affine_matmul.h has the formula.
#pragma once

#include <cstdint>

#include "core/view.h"
#include "deltakern/affine_matmul.h"

namespace dk::affine_matmul {

inline constexpr int kWordBits = 32;

// Plain data, so it can be a CUDA kernel argument.
struct Problem {
  dk_device device = {};
  int64_t tokens = 0;   // M
  int64_t rows = 0;     // N >= 1
  int64_t depth = 0;    // K >= 1
  int bits = 0;         // 0: dense
  int group_shift = 0;  // log2(group_size)
  bool constant_weights = false;

  View<2> x;               // [token, column]
  View<2> weight;          // [row, column or word]
  View<2> scales, biases;  // [row, group]
  View<2> y;               // [token, row]

  DK_INLINE int64_t groups() const { return bits == 0 ? 0 : depth >> group_shift; }

  // The elements in a row of `weight`.
  DK_INLINE int64_t row_length() const { return bits == 0 ? depth : depth / kWordBits * bits; }

  DK_INLINE uint32_t code(int64_t row, int64_t column) const {
    const int64_t word = column * bits / kWordBits;
    const auto shift = static_cast<int>(column * bits % kWordBits);
    uint32_t field = *weight.pointer<uint32_t>(row, word) >> shift;
    if (shift + bits > kWordBits) {
      field |= *weight.pointer<uint32_t>(row, word + 1) << (kWordBits - shift);
    }
    return field & ((1U << bits) - 1);
  }

  // W[row, column]
  template <class Real>
  DK_INLINE Real element(int64_t row, int64_t column) const {
    if (bits == 0) return weight.load<Real>(weight.offset(row, column));
    const int64_t group = column >> group_shift;
    return scales.load<Real>(scales.offset(row, group)) * static_cast<Real>(code(row, column)) +
           biases.load<Real>(biases.offset(row, group));
  }
};

// The only validation of this op. Throws Error.
Problem validate(const dk_affine_matmul_args& args);

}  // namespace dk::affine_matmul
