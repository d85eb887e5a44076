// How the tuned backward kernels divide a call.
//
// They know nothing of sequences or states, and walk the B rows of x in tiles of equal length.
// Where a row is not simply one sequence, an earlier launch writes each token's TapMask to the
// workspace. A later one does the ends of each sequence, where states take part.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/causal_conv_backward/cuda/parts.cuh"

namespace dk::causal_conv::backward {

// The tokens [begin, end) of one row.
struct RowTile {
  int64_t batch;
  int64_t begin;
  int64_t end;
};

// A tile and its halo are a whole number of steps. Starting one costs as much as `overhead` tokens.
struct TileShape {
  int64_t step;
  int64_t halo;
  int64_t overhead;
};

// Part i takes the tiles i, i + parts, and so on.
struct RowTiles {
  // The division that ends soonest if `workers` parts run at a time.
  RowTiles(const Problem& p, TileShape shape, int64_t workers);

  [[nodiscard]] __device__ __forceinline__ RowTile at(const Problem& p, int64_t number) const {
    const int64_t begin = number % per_row * tokens;
    return {number / per_row, begin, lesser(begin + tokens, p.forward.sequences.tokens)};
  }

  int64_t tokens = 0;  // Of a tile
  int64_t per_row = 0;
  int64_t count = 0;
  int64_t parts = 0;
};

// A byte for each token, and kMargin zeros on either side of each row.
struct MaskTable {
  static constexpr int kMargin = 16;

  static bool is_needed(const Problem& p) {
    const Sequences& sequences = p.forward.sequences;
    return sequences.cu_seqlens || sequences.read_slots || p.forward.seq_idx || p.grad_residual;
  }
  static DK_INLINE int64_t pitch(const Problem& p) {
    return p.forward.sequences.tokens + 2 * kMargin;
  }

  [[nodiscard]] __device__ __forceinline__ const uint8_t* row(const Problem& p,
                                                              int64_t batch) const {
    return data + batch * pitch(p) + kMargin;
  }

  uint8_t* data = nullptr;  // Null unless it is needed.
};

size_t tuned_workspace_bytes(const Problem& p, const Context& context, const RowTiles& tiles);

// Launches what must precede a tuned kernel.
MaskTable start_tuned(const Problem& p, const Context& context, const RowTiles& tiles);

}  // namespace dk::causal_conv::backward
