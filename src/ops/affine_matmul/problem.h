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
};

// The only validation of this op. Throws Error.
Problem validate(const dk_affine_matmul_args& args);

}  // namespace dk::affine_matmul
