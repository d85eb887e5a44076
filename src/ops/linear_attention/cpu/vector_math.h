// What the recurrent steps compute with in the vector kernels.
#pragma once

#include "ops/linear_attention/cpu/piece.h"
#include "platform/cpu/simd.h"

namespace dk::linear_attention::DK_ISA {

struct VectorMath {
  using Real = float;
  using Vector = cpu::DK_ISA::Floats;
  static constexpr dk_dtype kReal = DK_FLOAT32;
  static constexpr int64_t kWidth = cpu::DK_ISA::kLanes;

  DK_INLINE static Vector broadcast(float x) { return cpu::DK_ISA::broadcast(x); }
  DK_INLINE static Vector load(const float* from) { return cpu::DK_ISA::load(from); }
  DK_INLINE static void store(float* to, Vector x) { cpu::DK_ISA::store(to, x); }
  DK_INLINE static Vector multiply_add(Vector a, Vector b, Vector c) {
    return cpu::DK_ISA::multiply_add(a, b, c);
  }
  DK_INLINE static float sum(Vector x) { return cpu::DK_ISA::sum_lanes(x, x).first; }
  DK_INLINE static Vector to_float32(Vector x) { return x; }

  static void load_rows(const Tile& from, void* to, int64_t stride) {
    cpu::DK_ISA::load_tile(from, static_cast<float*>(to), stride);
  }
  static void store_rows(const Tile& to, const void* from, int64_t stride) {
    cpu::DK_ISA::store_tile(to, static_cast<const float*>(from), stride);
  }
};

}  // namespace dk::linear_attention::DK_ISA
