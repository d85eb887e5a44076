// Prefill. The state is copied into panels of [depth, kPanel], whatever its layout and dtype. A
// panel stays in the first-level cache through both passes of a chunk.
#include "ops/delta_rule/cpu/chunk.h"
#include "platform/cpu/simd_math.h"

namespace dk::delta_rule::DK_ISA {
namespace {

// As many accumulators as leave registers for the operands.
constexpr int kReadTokens = kLanes == 16 ? 4 : 3;
constexpr int kUpdateRows = kLanes == 16 ? 8 : 4;
static_assert(kLanes % kUpdateRows == 0, "The depth is padded to whole vectors only.");

// The read pass for the tokens from `first`, at most kTokens of them.
template <int kTokens>
DK_INLINE void read_panel(const Chunk& chunk, const float* panel, int64_t column, int64_t first) {
  if constexpr (kTokens > 1) {
    if (chunk.tokens - first < kTokens) return read_panel<kTokens - 1>(chunk, panel, column, first);
  }
  const int64_t depth = chunk.depth;
  const float* readers = chunk.readers + 2 * first * depth;
  Floats sums[2 * kTokens][kPanelVectors] = {};
  _Pragma("GCC unroll 2") for (int64_t d = 0; d < depth; ++d) {
    Floats state[kPanelVectors];
    DK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      state[v] = load(panel + d * kPanel + v * kLanes);
    }
    DK_UNROLL for (int i = 0; i < 2 * kTokens; ++i) {
      const Floats reader = broadcast(readers[i * depth + d]);
      DK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[i][v] = multiply_add(reader, state[v], sums[i][v]);
      }
    }
  }
  DK_UNROLL for (int i = 0; i < 2 * kTokens; ++i) {
    DK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      store(chunk.sums + (2 * first + i) * chunk.width + column + v * kLanes, sums[i][v]);
    }
  }
}

DK_INLINE void update_panel(const Chunk& chunk, float* panel, int64_t column) {
  const int64_t tokens = chunk.tokens;
  const int64_t depth = chunk.depth;
  const int64_t width = chunk.width;
  for (int64_t d = 0; d < depth; d += kUpdateRows, panel += kUpdateRows * kPanel) {
    Floats state[kUpdateRows][kPanelVectors];
    DK_UNROLL for (int row = 0; row < kUpdateRows; ++row) {
      DK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        state[row][v] = load(panel + row * kPanel + v * kLanes) * chunk.decays[d + row];
      }
    }
    const float* keys = chunk.keys + d;
    const float* updates = chunk.values + column;
    _Pragma("GCC unroll 1") for (int64_t i = 0; i < tokens; ++i, keys += depth, updates += width) {
      Floats u[kPanelVectors];
      DK_UNROLL for (int v = 0; v < kPanelVectors; ++v) u[v] = load(updates + v * kLanes);
      DK_UNROLL for (int row = 0; row < kUpdateRows; ++row) {
        DK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          state[row][v] = multiply_add(broadcast(keys[row]), u[v], state[row][v]);
        }
      }
    }
    DK_UNROLL for (int row = 0; row < kUpdateRows; ++row) {
      DK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        store(panel + row * kPanel + v * kLanes, state[row][v]);
      }
    }
  }
}

// Not inlined, so that its loops have the registers to themselves.
__attribute__((noinline)) void advance_panel(const Chunk& chunk, float* panel, int64_t column) {
  for (int64_t i = 0; i < chunk.tokens; i += kReadTokens) {
    read_panel<kReadTokens>(chunk, panel, column, i);
  }
  chunk.solve(column);
  update_panel(chunk, panel, column);
}

void decay_columns(const Problem& p, const Slice& slice, int64_t token, const Chunk& chunk,
                   float* panels) {
  load_tile(slice.value_rows(p.value_decay, token, 1), chunk.sums, 0);
  for (int64_t column = 0; column < slice.columns; column += kLanes) {
    const Floats decay = exp(load(chunk.sums + column));
    float* state = panels + column / kPanel * kPanel * chunk.depth + column % kPanel;
    for (int64_t d = 0; d < chunk.depth; ++d, state += kPanel) store(state, load(state) * decay);
  }
}

// A head's rows lie pages apart, where no hardware prefetcher follows them.
DK_INLINE void prefetch_token(const Problem& p, const Slice& slice, int64_t token) {
  const auto row = [&](const View<4>& view, int64_t head, int64_t first, int64_t count) {
    if (!view) return;
    const int64_t element = size_of(view.dtype);
    const int64_t begin = view.offset(slice.sequence.batch, token, head, first) * element;
    const int64_t last = begin + (view.stride[3] == 1 ? count - 1 : 0) * element;
    for (int64_t at = begin; at < last; at += kCacheLine) prefetch(view.data, at);
    prefetch(view.data, last);
  };
  const int64_t key_head = p.key_head(slice.head);
  row(p.q, key_head, 0, p.key_dim);
  row(p.k, key_head, 0, p.key_dim);
  row(p.g, slice.head, 0, p.key_dim);
  row(p.erase, slice.head, 0, p.key_dim);
  row(p.v, slice.head, slice.first_column, slice.columns);
  row(p.beta, slice.head, slice.first_column, slice.columns);
  row(p.write, slice.head, slice.first_column, slice.columns);
  row(p.o, slice.head, slice.first_column, slice.columns);
}

// Calls `copy(part, floats, stride)` for parts of `state` in about their order in memory.
template <class Copy>
void copy_panels(const cpu::Tile& state, float* panels, int64_t depth, Copy copy) {
  const int64_t band = state.columns.stride == 1 ? 16 : state.rows.size;
  for (int64_t row = 0; row < state.rows.size; row += band) {
    for (int64_t column = 0; column < state.columns.size; column += kPanel) {
      copy(state.part(row, band, column, kPanel), panels + column * depth + row * kPanel, kPanel);
    }
  }
}

}  // namespace

void run_in_panels(const Problem& p, const Slice& slice, int64_t chunk_tokens, Chunk& chunk,
                   float* panels) {
  const Sequence& sequence = slice.sequence;
  if (sequence.read_slot == kNoSlot || p.key_dim < chunk.depth || slice.columns < chunk.width) {
    memset(panels, 0, chunk.depth * chunk.width * sizeof(float));
  }
  if (sequence.read_slot != kNoSlot) {
    copy_panels(slice.state(p, p.initial_state, sequence.read_slot), panels, chunk.depth,
                load_tile);
  }
  for (int64_t first = 0; first < sequence.length; first += chunk_tokens) {
    if (p.value_decay) decay_columns(p, slice, first, chunk, panels);
    chunk.prepare(p, slice, first, lesser(chunk_tokens, sequence.length - first));
    // The next chunk's prefetches are spread over the panels: in one burst they would stall.
    const int64_t next = first + chunk.tokens;
    const int64_t coming = lesser(chunk_tokens, sequence.length - next);
    int64_t fetched = 0;
    for (int64_t column = 0; column < chunk.width; column += kPanel) {
      for (; fetched * chunk.width < coming * (column + kPanel); ++fetched) {
        prefetch_token(p, slice, sequence.begin + next + fetched);
      }
      advance_panel(chunk, panels + column * chunk.depth, column);
    }
    chunk.store_outputs(p, slice, first);
  }
  if (sequence.write_slot != kNoSlot) {
    copy_panels(slice.state(p, p.final_state, sequence.write_slot), panels, chunk.depth,
                store_tile);
  }
}

}  // namespace dk::delta_rule::DK_ISA
