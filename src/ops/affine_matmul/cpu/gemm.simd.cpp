// The product for many tokens. Vectors run along tokens, so that W is never transposed.
#include "ops/affine_matmul/cpu/products.h"
#include "platform/cpu/threads.h"

namespace dk::affine_matmul::DK_ISA {
namespace {

constexpr int64_t kPanelTokens = 2 * kLanes;
constexpr int64_t kBlockTokens = 128;
constexpr int64_t kBlockRows = 216;
static_assert(kBlockTokens % kPanelTokens == 0 && kBlockRows % kStripRows == 0);

struct Scratch {
  float panels[kBlockTokens / kPanelTokens][kStripColumns][kPanelTokens];  // Of x, transposed.
  float sums[kBlockRows][kBlockTokens];
  float strip[kStripRows][kStripColumns];
};
static_assert(sizeof(Scratch) <= cpu::kMostStackBytes);

// Sums start from zero for each strip, which keeps their rounding errors small.
void add_products(const float* strip, const float* panel, int64_t width, float* sums) {
  Floats partial[kStripRows][2] = {};
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < width; ++k) {
    const Floats low = load(panel + k * kPanelTokens);
    const Floats high = load(panel + k * kPanelTokens + kLanes);
    DK_UNROLL for (int i = 0; i < kStripRows; ++i) {
      const Floats weight = broadcast(strip[i * kStripColumns + k]);
      partial[i][0] = multiply_add(weight, low, partial[i][0]);
      partial[i][1] = multiply_add(weight, high, partial[i][1]);
    }
  }
  DK_UNROLL for (int i = 0; i < kStripRows; ++i, sums += kBlockTokens) {
    store(sums, load(sums) + partial[i][0]);
    store(sums + kLanes, load(sums + kLanes) + partial[i][1]);
  }
}

// A strip is a short run in each of several rows, which processors do not foresee.
void prefetch_strip(const Problem& p, int64_t row, int64_t column) {
  const int64_t element_bytes = size_of(p.weight.dtype);
  const int64_t bits = p.bits == 0 ? 8 * element_bytes : p.bits;
  for (int64_t i = row; i < lesser(row + kStripRows, p.rows); ++i) {
    const int64_t start = p.weight.offset(i) * element_bytes + column / 8 * bits;
    for (int64_t at = 0; at <= kStripColumns / 8 * bits; at += kCacheLine) {
      prefetch(p.weight.data, start + at);
    }
  }
}

void multiply_block(const Problem& p, int64_t token, int64_t row, int64_t rows, Scratch& scratch) {
  const cpu::Tile x = matrix(p.x, p.tokens, p.depth).part(token, kBlockTokens, 0, p.depth);
  const int64_t panels = ceil_div(x.rows.size, kPanelTokens);
  // What lies past the last row or token is computed and dropped.
  memset(scratch.sums, 0, sizeof(scratch.sums));
  memset(scratch.strip, 0, sizeof(scratch.strip));
  memset(scratch.panels[panels - 1], 0, sizeof(scratch.panels[0]));
  for (int64_t column = 0; column < p.depth; column += kStripColumns) {
    const int64_t width = lesser(kStripColumns, p.depth - column);
    for (int64_t j = 0; j < panels; ++j) {
      load_tile(x.part(j * kPanelTokens, kPanelTokens, column, width).transposed(),
                scratch.panels[j][0], kPanelTokens);
    }
    for (int64_t i = 0; i < rows; i += kStripRows) {
      load_weights(p, row + i, lesser(kStripRows, rows - i), column, scratch.strip[0],
                   kStripColumns);
      prefetch_strip(p, row + i + kStripRows, column);
      for (int64_t j = 0; j < panels; ++j) {
        add_products(scratch.strip[0], scratch.panels[j][0], width,
                     &scratch.sums[i][j * kPanelTokens]);
      }
    }
  }
  store_tile(matrix(p.y, p.tokens, p.rows).part(token, kBlockTokens, row, rows).transposed(),
             scratch.sums[0], kBlockTokens);
}

}  // namespace

void gemm(const Problem& p, const Context& context) {
  // Blocks of rows shrink until each thread can have as many as the others.
  const int64_t wanted = round_up(ceil_div(p.rows, kBlockRows), cpu::thread_count(context));
  const int64_t block_rows = round_up(ceil_div(p.rows, wanted), kStripRows);
  const int64_t row_blocks = ceil_div(p.rows, block_rows);
  cpu::run_tasks(context, row_blocks * ceil_div(p.tokens, kBlockTokens), sizeof(Scratch),
                 [&](int64_t task, void* scratch) {
                   const int64_t row = task % row_blocks * block_rows;
                   multiply_block(p, task / row_blocks * kBlockTokens, row,
                                  lesser(block_rows, p.rows - row),
                                  *static_cast<Scratch*>(scratch));
                 });
}

}  // namespace dk::affine_matmul::DK_ISA
