// A matrix product for each chunk and head: the one thing that the wide kernels ask of tensor
// cores.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "ops/linear_attention/cuda/wide/chunks.h"
#include "platform/cuda/box.h"

namespace dk::linear_attention::wide {

inline constexpr int kTileRows = 128;
inline constexpr int kNarrowTile = 128;
inline constexpr int kBroadTile = 256;  // Only on Hopper, with one plane, and not into fp16.

// Operands are bf16. A finer number is the sum of up to three planes, which lie `batches` apart, as
// do the parts of an unfinished sum. With one head, the tensor serves all of them.
struct Matrix {
  cuda::BoxedTensor tensor = {};
  Rows rows = Rows::kTokens;
  int batches = 0;

  DK_INLINE explicit operator bool() const { return static_cast<bool>(tensor.view); }

  [[nodiscard]] DK_INLINE cuda::BoxOrigin origin(const Chunk& chunk, int head, int row = 0,
                                                 int channel = 0, int plane = 0) const {
    return {batch_of(chunk, rows) + plane * batches, first_row_of(chunk, rows) + row,
            tensor.size[2] == 1 ? 0 : head, channel};
  }

  template <class T>
  [[nodiscard]] DK_INLINE T* pointer(cuda::BoxOrigin at) const {
    return tensor.view.pointer<T>(at.batch, at.token, at.head) + at.channel;
  }
};

// As in the formula, with a chunk's tokens or a state's keys as a matrix's rows.
enum class Form : uint8_t { kABt, kAB, kAtB };

// Whether the sum runs down the rows of a (side 0) or b (side 1), and not along them.
DK_INLINE constexpr bool sums_rows(Form form, int side) {
  return side == 0 ? form == Form::kAtB : form != Form::kABt;
}

// What a term sums over. The last two leave out the zeros of a triangular a.
enum class Depth : uint8_t { kChannels, kTokens, kEarlierTokens, kLaterTokens };

struct Term {
  Matrix a;  // Absent: no term.
  Matrix b;
  Form form = Form::kAB;
  Depth depth = Depth::kChannels;
  Ends skipped = {};
};

// out = the sum of the terms. Where all are skipped, it is not written.
struct Product {
  static constexpr int kMostTerms = 3;

  Chunks chunks;
  Term terms[kMostTerms];
  int term_count = 0;
  Matrix out;
  int planes = 1;
  bool triangular = false;  // Its columns are tokens, and tiles above the diagonal are left out.

  int tile_columns = kNarrowTile;
  int row_tiles = 0;
  int tiles = 0;
  // With few tiles, one term over channels is cut into parts, each with its own copy of `out`.
  int parts = 1;
  int part_depth = 0;
  int jobs = 0;  // One for each slot, head, part and tile.
};

// How a card multiplies.
struct Multiplier {
  void (*run)(const Product&, const Context&);
  int widest_tile;
};

extern const Multiplier kPortable;
extern const Multiplier kHopper;

}  // namespace dk::linear_attention::wide
