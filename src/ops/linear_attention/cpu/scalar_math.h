// What the recurrent steps compute with in the general kernels: single doubles.
#pragma once

#include "ops/linear_attention/cpu/piece.h"
#include "platform/cpu/doubles.h"

namespace dk::linear_attention {

struct ScalarMath {
  using Real = double;
  using Vector = double;
  static constexpr dk_dtype kReal = DK_FLOAT64;
  static constexpr int64_t kWidth = 1;

  static double broadcast(double x) { return x; }
  static double load(const double* from) { return *from; }
  static void store(double* to, double x) { *to = x; }
  static double multiply_add(double a, double b, double c) { return a * b + c; }
  static double sum(double x) { return x; }
  static double to_float32(double x) { return static_cast<float>(x); }

  static void load_rows(const Tile& from, void* to, int64_t stride) {
    cpu::load_doubles(from, static_cast<double*>(to), stride);
  }
  static void store_rows(const Tile& to, const void* from, int64_t stride) {
    cpu::store_doubles(to, static_cast<const double*>(from), stride);
  }
};

}  // namespace dk::linear_attention
