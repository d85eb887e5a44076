#include "ops/delta_rule_backward/cpu/product.h"

namespace dk::delta_rule::backward::DK_ISA {
namespace {

template <int kRows, int kVectors>
DK_INLINE void multiply_block(const Product& p, int64_t row, int64_t column) {
  const int64_t out_stride = p.out.stride;
  const int64_t corner = row * out_stride + column;
  Floats sums[kRows][kVectors] = {};
  if (p.start != nullptr) {
    DK_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats scale =
          p.scales != nullptr ? load(p.scales + column + v * kLanes) : broadcast(1);
      DK_UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r][v] = load(p.start + corner + r * out_stride + v * kLanes) * scale;
      }
    }
  }
  const float* left = p.left.data + row * p.left.row_stride;
  const float* right = p.right.data + column;
  for (int64_t i = 0; i < p.inner; ++i, left += p.left.inner_stride, right += p.right.stride) {
    Floats terms[kVectors];
    DK_UNROLL for (int v = 0; v < kVectors; ++v) terms[v] = load(right + v * kLanes);
    DK_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats weight = broadcast(left[r * p.left.row_stride]);
      DK_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = multiply_add(weight, terms[v], sums[r][v]);
      }
    }
  }
  DK_UNROLL for (int r = 0; r < kRows; ++r) {
    DK_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(p.out.data + corner + r * out_stride + v * kLanes, sums[r][v]);
    }
  }
}

// Not inlined, so that its loops have the registers to themselves.
template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_strip(const Product& p, int64_t row, Ahead* ahead) {
  int64_t column = 0;
  for (; column + kVectors * kLanes <= p.columns; column += kVectors * kLanes) {
    if (ahead != nullptr) ahead->step();
    multiply_block<kRows, kVectors>(p, row, column);
  }
  for (; column < p.columns; column += kLanes) multiply_block<kRows, 1>(p, row, column);
}

// A lone row needs this many sums in flight to hide their latency.
constexpr int kRowVectors = 8;

}  // namespace

void multiply(const Product& product, Ahead& ahead) {
  int64_t row = 0;
  // Two strips of 4 rows are faster than one of 6 and one of 2.
  const auto left = [&] { return product.rows - row; };
  for (; left() >= kBlockRows && left() != kBlockRows + 2; row += kBlockRows) {
    multiply_strip<kBlockRows, kBlockVectors>(product, row, &ahead);
  }
  for (; left() >= 4; row += 4) multiply_strip<4, kBlockVectors>(product, row, &ahead);
  for (; left() > 0; ++row) multiply_strip<1, kRowVectors>(product, row, &ahead);
}

void add_rows(const float* weights, int64_t weight_stride, Rows rows, int64_t count,
              int64_t columns, float* out) {
  const Product product{1, count, columns, {weights, 0, weight_stride}, rows, {out, 0}, out};
  multiply_strip<1, kRowVectors>(product, 0, nullptr);
}

void transpose_rows(Rows from, int64_t rows, int64_t columns, Rows to) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats block[kLanes];
      DK_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = load(from[row + i] + column);
      transpose(block);
      DK_UNROLL for (int i = 0; i < kLanes; ++i) store(to[column + i] + row, block[i]);
    }
  }
}

}  // namespace dk::delta_rule::backward::DK_ISA
