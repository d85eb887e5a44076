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

DK_INLINE void update_panel(const Chunk& chunk, float* panel, int64_t column, Upcoming& upcoming) {
  const int64_t tokens = chunk.tokens;
  const int64_t depth = chunk.depth;
  const int64_t width = chunk.width;
  for (int64_t d = 0; d < depth; d += kUpdateRows, panel += kUpdateRows * kPanel) {
    upcoming.step();
    Floats state[kUpdateRows][kPanelVectors];
    DK_UNROLL for (int row = 0; row < kUpdateRows; ++row) {
      DK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        state[row][v] = load(panel + row * kPanel + v * kLanes) * chunk.decays[d + row];
      }
    }
    const float* keys = chunk.keys + d;
    const float* updates = chunk.values + column;
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < tokens; ++i, keys += depth, updates += width) {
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
__attribute__((noinline)) void advance_panel(const Chunk& chunk, float* panel, int64_t column,
                                             Upcoming& upcoming) {
  for (int64_t i = 0; i < chunk.tokens; i += kReadTokens) {
    read_panel<kReadTokens>(chunk, panel, column, i);
  }
  chunk.solve(column);
  update_panel(chunk, panel, column, upcoming);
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

void list_tensors(const Source& next, Upcoming& upcoming) {
  const Problem& p = next.p;
  const int64_t head = next.slice.head;
  upcoming.clear();
  if (next.count == 0) return;
  upcoming.add(next.value_rows(p.o));
  upcoming.add(next.key_rows(p.q, p.key_head(head)));
  upcoming.add(next.key_rows(p.k, p.key_head(head)));
  upcoming.add(next.value_rows(p.v));
  upcoming.add(next.key_rows(p.g, head));
  upcoming.add(next.value_rows(p.beta));
  upcoming.add(next.key_rows(p.erase, head));
  upcoming.add(next.value_rows(p.write));
}

void load_panels(const cpu::Tile& state, const Chunk& chunk, float* panels) {
  if (state.rows.size < chunk.depth || state.columns.size < chunk.width) {
    memset(panels, 0, chunk.depth * chunk.width * sizeof(float));
  }
  copy_panels(state, panels, chunk.depth, load_tile);
}

void store_panels(const cpu::Tile& state, const Chunk& chunk, float* panels) {
  copy_panels(state, panels, chunk.depth, store_tile);
}

void advance_panels(const Chunk& chunk, float* panels, Upcoming& upcoming) {
  upcoming.spread_over(chunk.width / kPanel * chunk.depth / kUpdateRows);
  for (int64_t column = 0; column < chunk.width; column += kPanel) {
    advance_panel(chunk, panels + column * chunk.depth, column, upcoming);
  }
}

void run_in_panels(const Problem& p, const Slice& slice, int64_t chunk_tokens, Chunk& chunk,
                   float* panels) {
  const Sequence& sequence = slice.sequence;
  const bool fresh = sequence.read_slot == kNoSlot;
  load_panels(fresh ? kZeroState : slice.state(p, p.initial_state, sequence.read_slot), chunk,
              panels);
  Upcoming upcoming;
  for (int64_t first = 0; first < sequence.length; first += chunk_tokens) {
    if (p.value_decay) decay_columns(p, slice, first, chunk, panels);
    chunk.prepare(p, slice, first, lesser(chunk_tokens, sequence.length - first));
    const int64_t next = first + chunk.tokens;
    list_tensors({p, slice, next, lesser(chunk_tokens, sequence.length - next)}, upcoming);
    advance_panels(chunk, panels, upcoming);
    chunk.store_outputs(p, slice, first);
  }
  if (sequence.write_slot != kNoSlot) {
    store_panels(slice.state(p, p.final_state, sequence.write_slot), chunk, panels);
  }
}

}  // namespace dk::delta_rule::DK_ISA
