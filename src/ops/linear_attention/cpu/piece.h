// The unit of work of the CPU kernels: some tokens of a sequence, and some key channels of a head.
// A state's rows never mix, so such a slice of the keys is a head of its own, except that its
// outputs are terms of a sum.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/linear_attention/problem.h"
#include "platform/cpu/tile.h"

namespace dk::linear_attention {

using cpu::Tile;

inline constexpr int64_t kMostChunkTokens = 512;

struct Extent {
  int64_t tokens = 0;
  int64_t keys = 0;
  int64_t values = 0;
};

// An absent tensor gives an absent tile, whose dtype is 0.
struct Piece : Extent {
  const Problem& p;
  bool invariant = false;
  int64_t sequence = 0;
  int64_t batch = 0;
  int64_t head = 0;
  int64_t first_token = 0;
  int64_t first_key = 0;
  int64_t next_token = 0;         // The `first_token` of the task's next piece, if there is one,
  int64_t next_tokens = 0;        // and its `tokens`, else 0. They serve to prefetch.
  const double* gamma = nullptr;  // [tokens]

  DK_INLINE Tile key_rows(const View<4>& view) const {
    return cut(view, view.offset(batch, first_token, head, first_key), {tokens, view.stride[1]},
               {keys, view.stride[3]});
  }
  DK_INLINE Tile value_rows(const View<4>& view) const {
    return cut(view, view.offset(batch, first_token, head), {tokens, view.stride[1]},
               {values, view.stride[3]});
  }
  DK_INLINE Tile state(const View<4>& view) const {
    return cut(view, view.offset(sequence, head, first_key), {keys, view.stride[2]},
               {values, view.stride[3]});
  }
  DK_INLINE Tile history(const View<5>& view, int64_t token) const {
    return cut(view, view.offset(batch, first_token + token, head, first_key),
               {keys, view.stride[3]}, {values, view.stride[4]});
  }

  DK_INLINE Piece next() const {
    Piece piece = *this;
    piece.first_token = next_token;
    piece.tokens = next_tokens;
    return piece;
  }

 private:
  template <int kRank>
  DK_INLINE static Tile cut(const View<kRank>& view, int64_t offset, cpu::Axis rows,
                            cpu::Axis columns) {
    return view.data != nullptr ? cpu::tile_at(view, offset, rows, columns) : Tile{};
  }
};

DK_INLINE bool is_present(const Tile& tile) { return tile.dtype != 0; }

// Up to `count` rows, or columns, from `first`.
DK_INLINE Tile some_rows(const Tile& tile, int64_t first, int64_t count) {
  return is_present(tile) ? tile.part(first, count, 0, tile.columns.size) : tile;
}
DK_INLINE Tile some_columns(const Tile& tile, int64_t first, int64_t count) {
  return is_present(tile) ? tile.part(0, tile.rows.size, first, count) : tile;
}

// Whether a tile can stand for rows of whole vectors of `lanes` elements of `dtype`.
DK_INLINE bool has_whole_vectors(const Tile& tile, dk_dtype dtype, int64_t lanes) {
  return tile.dtype == dtype && tile.columns.stride == 1 && tile.columns.size % lanes == 0;
}

// The stride of staged rows: an odd number of cache lines of floats, so that a column spreads over
// all of a cache's sets.
DK_INLINE int64_t padded(int64_t size) { return (ceil_div<int64_t>(size, 16) | 1) * 16; }

// gamma x, as whole x + part x. A float near 1 is off by up to 3e-8, and the same error at each of
// thousands of tokens would add up.
template <class Real>
struct Multiplier {
  DK_INLINE explicit Multiplier(double gamma)
      : whole(gamma > 0.5 ? 1 : 0), part(static_cast<Real>(gamma - whole)) {}

  Real whole;
  Real part;
};

// What a forward kernel supplies.
struct Steps {
  dk_dtype real;  // What it computes in.
  size_t (*scratch_bytes)(const Extent& most);
  // Takes the state `from`, which is zeros if absent, through one or more tokens. The state `to`
  // may be the same tile. It and the outputs `out` are not computed if absent.
  void (*advance)(const Piece& piece, const Tile& from, const Tile& to, const Tile& out,
                  void* scratch);
  // As in tile.h, with rows of `real`.
  void (*load)(const Tile& from, void* to, int64_t stride);
  void (*store)(const Tile& to, const void* from, int64_t stride);
};

}  // namespace dk::linear_attention
