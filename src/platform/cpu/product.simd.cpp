#include "platform/cpu/product.h"

namespace dk::cpu::DK_ISA {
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

// Two strips of 4 rows are faster than one of 6 and one of 2.
DK_INLINE bool takes_whole_block(int64_t rows_left) {
  return rows_left >= kBlockRows && rows_left != kBlockRows + 2;
}

// A lone row needs this many sums in flight to hide their latency.
constexpr int kRowVectors = 8;

// A panel of the right factor stays in the first-level cache while a band of the left one, which
// stays in the second, passes by. On a Xeon, blocks of 6 x 4 and 12 x 2 vectors were no faster.
constexpr int64_t kPanelColumns = kBlockVectors * kLanes;
constexpr int64_t kPanelDepth = kLanes == 16 ? 128 : 256;
constexpr int64_t kBandRows = kLanes == 16 ? 512 : 192;
constexpr int64_t kLeastRowsToCopy = kLanes == 16 ? 32 : 96;

// The rows [first_row, end_row) of `out`, and the part of the inner axis from `first_inner`.
struct Band {
  int64_t first_row;
  int64_t end_row;
  int64_t first_inner;
  int64_t depth;
  bool adds;
};

template <int kRows, int kVectors>
DK_INLINE void multiply_band_block(const LargeProduct& p, const Band& band, int64_t row,
                                   int64_t column, Rows panel, TileQueue& queue) {
  const int64_t diagonal = row - band.first_inner;
  const int64_t first = p.triangle == Triangle::kUpperLeft ? greater(diagonal, int64_t{0}) : 0;
  const int64_t end =
      p.triangle == Triangle::kLowerLeft ? lesser(diagonal + kRows, band.depth) : band.depth;
  Left left = p.left;
  left.data += (band.first_inner + first) * left.inner_stride;
  const Rows out = {p.out.data + column, p.out.stride};
  queue.fetch((end - first) * kVectors / 16);
  if (band.adds) {  // The next block starts from these.
    DK_UNROLL for (int r = 0; r < kRows; ++r) {
      for (int64_t byte = 0; byte < kVectors * kLanes * 4; byte += kCacheLine) {
        prefetch_near(out.data, (row + kRows + r) * out.stride * 4 + byte);
      }
    }
  }
  multiply_block<kRows, kVectors>(
      {kRows, end - first, 0, left, panel.from(first), out, band.adds ? out.data : nullptr}, row,
      0);
}

template <int kVectors>
__attribute__((noinline)) void multiply_panel(const LargeProduct& p, const Band& band,
                                              int64_t column, Rows panel, TileQueue& queue) {
  int64_t row = band.first_row;
  for (; takes_whole_block(band.end_row - row); row += kBlockRows) {
    multiply_band_block<kBlockRows, kVectors>(p, band, row, column, panel, queue);
  }
  for (; band.end_row - row >= 4; row += 4) {
    multiply_band_block<4, kVectors>(p, band, row, column, panel, queue);
  }
  for (; row < band.end_row; ++row) {
    multiply_band_block<1, kVectors>(p, band, row, column, panel, queue);
  }
}

// Returns the band's part of these columns of the right factor, in `copy` if that pays.
Rows panel_of(const LargeProduct& p, const Band& band, int64_t column, int64_t width, Rows copy) {
  if (p.right_transposed) {
    transpose_rows({p.right[column] + band.first_inner, p.right.stride}, width,
                   round_up(band.depth, kLanes), copy);
    return copy;
  }
  const Rows panel = {p.right[band.first_inner] + column, p.right.stride};
  if (width < kPanelColumns || band.end_row - band.first_row < kLeastRowsToCopy) return panel;
  for (int64_t i = 0, depth = band.depth; i < depth; ++i) {
    DK_UNROLL for (int64_t at = 0; at < kPanelColumns; at += kLanes) {
      store(copy[i] + at, load(panel[i] + at));
    }
  }
  return copy;
}

void multiply_band(const LargeProduct& p, Band band, TileQueue& queue) {
  alignas(kCacheLine) float copy[kPanelDepth * kPanelColumns];
  for (int64_t column = 0; column < p.columns;) {
    if (p.triangle == Triangle::kLowerOut) band.first_row = greater(band.first_row, column);
    if (band.first_row >= band.end_row) return;
    const int64_t width = p.columns - column >= kPanelColumns ? kPanelColumns : kLanes;
    const Rows panel = panel_of(p, band, column, width, {copy, kPanelColumns});
    if (width == kPanelColumns) {
      // The first rows meet the diagonal in the panel's first vector, and need no other. With
      // shorter vectors, too few sums would be in flight for that to pay.
      Band rest = band;
      if (kLanes == 16 && p.triangle == Triangle::kLowerOut && band.first_row == column) {
        Band top = band;
        top.end_row = rest.first_row = lesser(column + kLanes, band.end_row);
        multiply_panel<1>(p, top, column, panel, queue);
      }
      multiply_panel<kBlockVectors>(p, rest, column, panel, queue);
    } else {
      multiply_panel<1>(p, band, column, panel, queue);
    }
    column += width;
  }
}

}  // namespace

void multiply(const LargeProduct& product, TileQueue& queue) {
  const bool upper = product.triangle == Triangle::kUpperLeft;
  const int64_t steps = ceil_div(product.inner, kPanelDepth);
  for (int64_t step = 0; step < steps; ++step) {
    // The first step is the one that reaches every row.
    const int64_t inner = (upper ? steps - 1 - step : step) * kPanelDepth;
    const int64_t depth = lesser(kPanelDepth, product.inner - inner);
    const int64_t end = upper ? inner + depth : product.rows;
    for (int64_t row = product.triangle == Triangle::kLowerLeft ? inner : 0; row < end;) {
      const int64_t rows = end - row < kBandRows * 3 / 2 ? end - row : kBandRows;
      multiply_band(product, {row, row + rows, inner, depth, product.adds || step > 0}, queue);
      row += rows;
    }
  }
}

void multiply(const Product& product, Ahead& ahead) {
  int64_t row = 0;
  const auto left = [&] { return product.rows - row; };
  for (; takes_whole_block(left()); row += kBlockRows) {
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

}  // namespace dk::cpu::DK_ISA
