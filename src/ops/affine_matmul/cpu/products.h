// The two ways in which a CPU multiplies, and what they share.
#pragma once

#include "core/kernel.h"
#include "ops/affine_matmul/problem.h"
#include "platform/cpu/simd.h"
#include "platform/cpu/tasks.h"
#include "platform/cpu/tile.h"

namespace dk::affine_matmul::DK_ISA {

using namespace cpu::DK_ISA;  // NOLINT(google-build-using-namespace)

// Streams W past a few tokens. A token's bits do not depend on the others.
size_t gemv_scratch_bytes(const Problem& p);
void gemv(const Problem& p, const Context& context);

// Unpacks each piece of W once for many tokens. It needs no workspace.
void gemm(const Problem& p, const Context& context);

// The most that load_weights takes at once.
inline constexpr int64_t kStripRows = kRegisters == 32 ? 12 : 6;
inline constexpr int64_t kStripColumns = 256;

// Writes `count` rows of W from `row` as floats that are `stride` apart, like load_tile. They run
// from `column`, a multiple of kStripColumns, for that many columns or to the end.
void load_weights(const Problem& p, int64_t row, int64_t count, int64_t column, float* to,
                  int64_t stride);

DK_INLINE cpu::Tile matrix(const View<2>& view, int64_t rows, int64_t columns) {
  return cpu::tile_at(view, 0, {rows, view.stride[0]}, {columns, view.stride[1]});
}

DK_INLINE Ints lane_numbers() {
  Ints numbers;
  DK_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// x[index[lane]] in each lane.
template <class Vector>
DK_INLINE Vector permute(Vector x, Ints index) {
#ifdef __clang__
  Vector result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = x[index[lane]];
  return result;
#else
  return __builtin_shuffle(x, index);
#endif
}

// Each lane must be below 2^31.
DK_INLINE Floats to_floats(Words x) { return __builtin_convertvector(bit_cast<Ints>(x), Floats); }

}  // namespace dk::affine_matmul::DK_ISA
