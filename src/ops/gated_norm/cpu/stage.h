// Brings a few rows at a time into the first-level cache as floats, whatever their dtype and
// strides. Only *.simd.cpp files may include this.
#pragma once

#include <cstdint>

#include "ops/gated_norm/problem.h"
#include "platform/cpu/simd_math.h"
#include "platform/cpu/tasks.h"
#include "platform/cpu/tile.h"

namespace dk::gated_norm::DK_ISA {

namespace simd = cpu::DK_ISA;
using simd::Floats;
using simd::kLanes;

// Vectors whose gates are computed side by side.
inline constexpr int kGateVectors = 4;

// Arrays hold the staged rows `stride` floats apart, with zeros after each row's last channel.
class Stage {
 public:
  static constexpr int64_t kMostRows = 16;

  DK_INLINE Stage(const Problem& p, cpu::Arena<float>& arena)
      : stride(round_up(p.channels, kLanes)),
        p_(p),
        capacity_(lesser(greater<int64_t>(kArrayFloats / stride, 1), kMostRows)) {
    scale = arena.take(stride);
    offset = arena.take(stride);
    sum = take_array(arena);
    z = take_array(arena);
    spare = take_array(arena);
  }

  DK_INLINE float* take_array(cpu::Arena<float>& arena) const {
    return arena.take(round_up(capacity_ * stride, kGateVectors * kLanes));
  }

  DK_INLINE void load_affine() const {
    load_channels(p_.weight, p_.weight ? static_cast<float>(p_.weight_shift) : 1.0F, scale);
    load_channels(p_.bias, 0, offset);
  }

  // Moves to the rows from `begin`, as many as fit and share a token, and loads `sum` and `z`.
  DK_INLINE void load_inputs(int64_t begin, int64_t end) {
    first_ = p_.locate(begin);
    rows = lesser(lesser(capacity_, end - begin), p_.heads - first_.head);
    next_ = p_.locate(begin + rows);
    load(p_.x, sum);
    add(p_.residual, sum);
    load(p_.z, z);
    for (int64_t i = size(); i % (kGateVectors * kLanes) != 0; i += kLanes) {
      simd::store(z + i, Floats{});
    }
  }

  DK_INLINE void load(const View<4>& view, float* array) const {
    simd::load_tile(tile(view), array, stride);
  }

  // These two skip an absent tensor. Adding overwrites `spare`.
  DK_INLINE void add(const View<4>& view, float* array) const {
    if (!view) return;
    load(view, spare);
    for (int64_t i = 0; i < size(); i += kLanes) {
      simd::store(array + i, simd::load(array + i) + simd::load(spare + i));
    }
  }
  DK_INLINE void store(const View<4>& view, const float* array) const {
    if (view) simd::store_tile(tile(view), array, stride);
  }

  // Asks for the row that the next stage has in the place of `row`. Staging alone would leave
  // memory idle during the arithmetic.
  DK_INLINE void prefetch(const View<4>& view, int64_t row) const {
    if (view.stride[3] != 1) return;
    const int64_t element = size_of(view.dtype);
    const int64_t first = (next_.offset(view) + row * view.stride[2]) * element;
    for (int64_t byte = 0; byte < p_.channels * element; byte += simd::kCacheLine) {
      simd::prefetch(view.data, first + byte);
    }
  }

  [[nodiscard]] DK_INLINE int64_t size() const { return rows * stride; }

  [[nodiscard]] DK_INLINE float inverse_rms(float squares) const {
    return 1 /
           __builtin_sqrtf(squares / static_cast<float>(p_.channels) + static_cast<float>(p_.eps));
  }

  int64_t stride;
  int64_t rows = 0;
  float *scale, *offset;  // weight + weight_shift, and the bias
  float *sum, *z, *spare;

 private:
  static constexpr int64_t kArrayFloats = 1024;

  DK_INLINE cpu::Tile tile(const View<4>& view) const {
    return cpu::tile_at(view, first_.offset(view), {rows, view.stride[2]},
                        {p_.channels, view.stride[3]});
  }

  DK_INLINE void load_channels(const View<1>& view, float shift, float* to) const {
    if (view) simd::load_tile(cpu::tile_at(view, 0, {}, {p_.channels, view.stride[0]}), to, stride);
    for (int64_t d = 0; d < stride; d += kLanes) {
      simd::store(to + d, (view ? simd::load(to + d) : Floats{}) + shift);
    }
  }

  const Problem& p_;
  int64_t capacity_;
  RowIndex first_ = {};
  RowIndex next_ = {};
};

}  // namespace dk::gated_norm::DK_ISA
