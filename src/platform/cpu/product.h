// Products of matrices of floats: small ones, and large ones that are cut to fit the caches.
#pragma once

#include "platform/cpu/simd.h"
#include "platform/cpu/tile_queue.h"
#include "platform/cpu/upcoming.h"

namespace dk::cpu::DK_ISA {

struct Rows {
  float* data;
  int64_t stride;

  DK_INLINE float* operator[](int64_t row) const { return data + row * stride; }
  DK_INLINE Rows from(int64_t row) const { return {data + row * stride, stride}; }
};

// A left factor is read one element at a time, so it may lie either way.
struct Left {
  const float* data;
  int64_t row_stride;
  int64_t inner_stride;
};

DK_INLINE Left plain(Rows rows) { return {rows.data, rows.stride, 1}; }
DK_INLINE Left transposed(Rows rows) { return {rows.data, 1, rows.stride}; }

// out = start Diag(scales) + left right
struct Product {
  int64_t rows;
  int64_t inner;
  int64_t columns;  // Whole vectors.
  Left left;
  Rows right;
  Rows out;
  const float* start = nullptr;   // Laid out like `out`, which it may be. nullptr: zeros.
  const float* scales = nullptr;  // nullptr: ones.
};

// Memory to prefetch during products: the rows of tensors, and one dense range.
struct Ahead {
  Upcoming rows;
  const void* range = nullptr;
  int64_t fetched = 0;
  int64_t bytes = 0;
  int64_t per_step = 0;

  DK_INLINE void spread_over(int64_t steps) {
    rows.spread_over(steps);
    per_step = ceil_div(bytes, steps);
  }

  DK_INLINE void step() {
    rows.step();
    const int64_t end = lesser(fetched + per_step, bytes);
    int64_t at = fetched;
    for (; at < end; at += kCacheLine) prefetch(range, at);
    fetched = at;
  }
};

// The block of `out` that stays in registers.
inline constexpr int kBlockRows = kRegisters == 32 && kLanes == 16 ? 8 : 6;
inline constexpr int kBlockVectors = kRegisters == 32 && kLanes == 4 ? 4 : 2;

// Takes a step of `ahead` for each block.
void multiply(const Product& product, Ahead& ahead);

DK_INLINE int64_t block_count(int64_t rows, int64_t columns) {
  return ceil_div<int64_t>(rows, kBlockRows) * ceil_div(columns, kBlockVectors * kLanes);
}

// Which part of a product counts. A triangular left factor must hold kBlockRows zeros beside its
// diagonal, and anything past them.
enum class Triangle {
  kNone,
  kLowerOut,  // Each row of `out` is computed at least through the vector that holds its diagonal.
  kLowerLeft,
  kUpperLeft,
};

// out = left right, or out += left right
struct LargeProduct {
  int64_t rows;
  int64_t inner;    // At least 1.
  int64_t columns;  // Whole vectors.
  Left left;
  Rows right;
  Rows out;
  bool adds = false;
  Triangle triangle = Triangle::kNone;
  bool right_transposed = false;  // `right` then has `columns` rows, each of whole vectors.
};

// Prefetches some of `queue` for each block.
void multiply(const LargeProduct& product, TileQueue& queue);

// out += the sum of weights[i * weight_stride] * rows[i] over i < count.
void add_rows(const float* weights, int64_t weight_stride, Rows rows, int64_t count,
              int64_t columns, float* out);

// Both sizes are whole vectors.
void transpose_rows(Rows from, int64_t rows, int64_t columns, Rows to);

}  // namespace dk::cpu::DK_ISA
