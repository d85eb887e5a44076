// Decode. One token advances a state where it lies, so it travels to and from memory once.
#include "ops/delta_rule/cpu/chunk.h"
#include "platform/cpu/lookahead.h"

namespace dk::delta_rule::DK_ISA {
namespace {

constexpr int kRows = 4;

// The first pass for rows that are key channels. Each sum runs in the order of the panels' passes,
// for the same bits.
template <class T>
__attribute__((noinline)) Lookahead read_key_major(const Chunk& chunk, cpu::Tile from,
                                                   Lookahead ahead) {
  constexpr int64_t kBlockBytes = kRows * kPanel * sizeof(T);
  const int64_t depth = chunk.depth;
  const int64_t width = chunk.width;
  const int64_t stride = from.rows.stride;
  float* sums = chunk.sums;
  memset(sums, 0, 2 * width * sizeof(float));
  for (int64_t d = 0; d < depth; d += kRows) {
    const T* state = from.pointer<T>(d, 0);
    const void* next_rows = address_at(state, kRows * stride * int64_t{sizeof(T)});
    Floats probe[kRows];
    Floats query[kRows];
    DK_UNROLL for (int row = 0; row < kRows; ++row) {
      probe[row] = broadcast(chunk.readers[d + row]);
      query[row] = broadcast(chunk.readers[depth + d + row]);
    }
    for (int64_t first = 0; first < width; first += kPanel) {
      DK_UNROLL for (int64_t v = 0; v < kPanel; v += kLanes) {
        const int64_t column = first + v;
        Floats r = load(sums + column);
        Floats o = load(sums + width + column);
        DK_UNROLL for (int row = 0; row < kRows; ++row) {
          const Floats entry = load(state + row * stride + column);
          r = multiply_add(probe[row], entry, r);
          o = multiply_add(query[row], entry, o);
        }
        store(sums + column, r);
        store(sums + width + column, o);
      }
      // The processor does not foresee reads that hop between rows. This assumes adjacent rows.
      DK_UNROLL for (int64_t i = 0; i < kBlockBytes; i += kCacheLine) prefetch_near(next_rows, i);
      next_rows = address_at(next_rows, kBlockBytes);
      ahead.advance<kBlockBytes>();
    }
  }
  return ahead;
}

template <int64_t kColumns, class T>
DK_INLINE void update(const T* before, Floats decay, Floats key, const float* updates, T* after) {
  DK_UNROLL for (int64_t v = 0; v < kColumns; v += kLanes) {
    store(after + v, multiply_add(key, load(updates + v), load(before + v) * decay));
  }
}

// The second pass goes in the order of memory: backwards, or several rows at once, it is slower.
template <class T>
__attribute__((noinline)) void step_key_major(const Chunk& chunk, cpu::Tile from, cpu::Tile to,
                                              Lookahead ahead) {
  constexpr int64_t kSpan = 4 * kPanel;  // Long enough to hide the lookahead's bookkeeping.
  const int64_t width = chunk.width;
  const float* updates = chunk.values;
  ahead = read_key_major<T>(chunk, from, ahead);
  for (int64_t column = 0; column < width; column += kPanel) chunk.solve(column);
  for (int64_t d = 0; d < chunk.depth; ++d) {
    const T* before = from.pointer<T>(d, 0);
    T* after = to.pointer<T>(d, 0);
    const Floats decay = broadcast(chunk.decays[d]);
    const Floats key = broadcast(chunk.keys[d]);
    int64_t column = 0;
    for (; column + kSpan <= width; column += kSpan) {
      update<kSpan>(before + column, decay, key, updates + column, after + column);
      ahead.advance<kSpan * sizeof(T)>();
    }
    for (; column < width; column += kPanel) {
      update<kPanel>(before + column, decay, key, updates + column, after + column);
      ahead.advance<kPanel * sizeof(T)>();
    }
  }
}

// Rows are value channels, so a panel of them is read, solved and updated before the next.
template <class T>
__attribute__((noinline)) void step_value_major(const Chunk& chunk, cpu::Tile from, cpu::Tile to,
                                                Lookahead ahead) {
  const int64_t depth = chunk.depth;
  for (int64_t first = 0; first < chunk.width; first += kPanel) {
    for (int64_t column = first; column < first + kPanel; column += kRows) {
      const T* state = from.pointer<T>(0, column);
      Floats r[kRows] = {};
      Floats o[kRows] = {};
      for (int64_t d = 0; d < depth; d += kLanes) {
        const Floats probe = load(chunk.readers + d);
        const Floats query = load(chunk.readers + depth + d);
        DK_UNROLL for (int row = 0; row < kRows; ++row) {
          const Floats entry = load(state + row * from.columns.stride + d);
          r[row] = multiply_add(probe, entry, r[row]);
          o[row] = multiply_add(query, entry, o[row]);
        }
        ahead.advance<kRows * kLanes * sizeof(T)>();
      }
      DK_UNROLL for (int row = 0; row < kRows; ++row) {
        const Sums sums = sum_lanes(r[row], o[row]);
        chunk.sums[column + row] = sums.first;
        chunk.sums[chunk.width + column + row] = sums.second;
      }
    }
    chunk.solve(first);
    for (int64_t column = first; column < first + kPanel; column += kRows) {
      const T* before = from.pointer<T>(0, column);
      T* after = to.pointer<T>(0, column);
      Floats u[kRows];
      DK_UNROLL for (int row = 0; row < kRows; ++row) u[row] =
          broadcast(chunk.values[column + row]);
      for (int64_t d = 0; d < depth; d += kLanes) {
        const Floats decay = load(chunk.decays + d);
        const Floats key = load(chunk.keys + d);
        DK_UNROLL for (int row = 0; row < kRows; ++row) {
          const Floats kept = load(before + row * from.columns.stride + d) * decay;
          store(after + row * to.columns.stride + d, multiply_add(key, u[row], kept));
        }
        ahead.advance<kRows * kLanes * sizeof(T)>();
      }
    }
  }
}

template <class T>
void step(const Chunk& chunk, const cpu::Tile& from, const cpu::Tile& to,
          const cpu::Tile& next_state) {
  if (from.columns.stride == 1) {
    step_key_major<T>(chunk, from, to, Lookahead(next_state));
  } else {
    step_value_major<T>(chunk, from, to, Lookahead(next_state.transposed()));
  }
}

}  // namespace

bool try_step(const Problem& p, const Slice& slice, const Slice& next, bool invariant,
              Chunk& chunk) {
  const Sequence& sequence = slice.sequence;
  if (sequence.length != 1 || sequence.read_slot == kNoSlot || sequence.write_slot == kNoSlot ||
      p.value_decay || p.key_dim != chunk.depth || slice.columns != chunk.width) {
    return false;
  }
  const cpu::Tile from = slice.state(p, p.initial_state, sequence.read_slot);
  const cpu::Tile to = slice.state(p, p.final_state, sequence.write_slot);
  const bool key_major = from.columns.stride == 1 && to.columns.stride == 1;
  // This one sums across lanes, which rounds differently from the panels.
  const bool value_major =
      from.rows.stride == 1 && to.rows.stride == 1 && from.columns.stride != 1 && !invariant;
  if (!(key_major || value_major) || from.dtype != to.dtype || from.dtype == DK_FLOAT64) {
    return false;
  }

  const bool next_reads = next.sequence.read_slot != kNoSlot;
  const cpu::Tile next_state =
      next_reads ? next.state(p, p.initial_state, next.sequence.read_slot) : from;
  chunk.prepare(p, slice, 0, 1);
  Upcoming upcoming;
  list_tensors({p, next, 0, lesser(next.sequence.length, int64_t{1})}, upcoming);
  upcoming.spread_over(1);
  upcoming.step();
  if (from.dtype == DK_FLOAT32) step<float>(chunk, from, to, next_state);
  if (from.dtype == DK_BFLOAT16) step<BFloat16>(chunk, from, to, next_state);
  if (from.dtype == DK_FLOAT16) step<Float16>(chunk, from, to, next_state);
  chunk.store_outputs(p, slice, 0);
  return true;
}

}  // namespace dk::delta_rule::DK_ISA
