// A few consecutive tokens of a slice, in the form that advances the state S in two passes:
//
//     read     r_i = S^T probe_i,   o_i = S^T query_i
//     solve    u_i = beta_i (value_i - r_i - sum_{j<i} erased_ij u_j)
//              o_i += sum_{j<=i} attended_ij u_j
//     update   S <- Diag(decay) S + sum_i key_i u_i^T
//
// Probes and queries carry the decay since the chunk's start, and keys the decay until its end.
// These are running products: nothing is divided, so any decay is safe, 0 included.
#pragma once

#include "ops/delta_rule/cpu/slice.h"
#include "platform/cpu/simd.h"
#include "platform/cpu/tasks.h"
#include "platform/cpu/upcoming.h"

namespace dk::delta_rule::DK_ISA {

using namespace cpu::DK_ISA;  // NOLINT(google-build-using-namespace)

// Longer chunks share a decay among more tokens, but the work within a chunk is quadratic.
inline constexpr int64_t kChunk = 8;

// The value channels that the inner loops keep in registers.
inline constexpr int kPanelVectors = kLanes == 4 && kRegisters == 32 ? 4 : 2;
inline constexpr int64_t kPanel = kPanelVectors * kLanes;

struct Chunk {
  int64_t depth;  // K, padded with zeros to whole vectors
  int64_t width;  // The slice's columns, padded to whole panels
  int64_t tokens = 0;

  float* readers;  // [kChunk, 2, depth]: each token's probe, then its query
  float* keys;     // [kChunk, depth]
  float* decays;   // [kChunk, depth]; once prepared, row 0 is the whole chunk's
  float* dt_bias;  // [depth]
  float* values;   // [kChunk, width]; once solved, u
  float* betas;    // [kChunk, width]
  float* sums;     // [kChunk, 2, width]: each token's r, then its o
  float erased[kChunk][kChunk] = {};
  float attended[kChunk][kChunk] = {};

  DK_INLINE Chunk(const Problem& p, int64_t columns, cpu::Arena<float>& arena)
      : depth(round_up(p.key_dim, kLanes)),
        width(round_up(columns, kPanel)),
        readers(arena.take(2 * kChunk * depth)),
        keys(arena.take(kChunk * depth)),
        decays(arena.take(kChunk * depth)),
        dt_bias(arena.take(depth)),
        values(arena.take(kChunk * width)),
        betas(arena.take(kChunk * width)),
        sums(arena.take(2 * kChunk * width)) {}

  // Loads and activates `count` tokens from the sequence's token `first`, all but value_decay.
  void prepare(const Problem& p, const Slice& slice, int64_t first, int64_t count);

  // For the panel that starts at `column`.
  DK_INLINE void solve(int64_t column) const {
    const int64_t stride = width;
    float* updates = values + column;
    for (int64_t i = 0; i < tokens; ++i) {
      float* sum = sums + 2 * i * stride + column;
      Floats r[kPanelVectors];
      Floats o[kPanelVectors];
      DK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        r[v] = load(sum + v * kLanes);
        o[v] = load(sum + stride + v * kLanes);
      }
      for (int64_t j = 0; j < i; ++j) {
        DK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const Floats u = load(updates + j * stride + v * kLanes);
          r[v] = multiply_add(broadcast(erased[i][j]), u, r[v]);
          o[v] = multiply_add(broadcast(attended[i][j]), u, o[v]);
        }
      }
      DK_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const int64_t at = i * stride + v * kLanes;
        const Floats u = load(betas + column + at) * (load(updates + at) - r[v]);
        store(updates + at, u);
        store(sum + stride + v * kLanes, multiply_add(broadcast(attended[i][i]), u, o[v]));
      }
    }
  }

  DK_INLINE void store_outputs(const Problem& p, const Slice& slice, int64_t first) const {
    if (p.o) store_tile(slice.value_rows(p.o, first, tokens), sums + width, 2 * width);
  }
};

// Sets `upcoming` to the lines of a chunk's inputs and outputs.
void list_tensors(const Source& next, Upcoming& upcoming);

// Copies between a [K, columns] state and `panels`, which holds depth x width floats.
inline constexpr cpu::Tile kZeroState = {.rows = {0}};
void load_panels(const cpu::Tile& state, const Chunk& chunk, float* panels);
void store_panels(const cpu::Tile& state, const Chunk& chunk, float* panels);

// Takes the state through a prepared chunk, and meanwhile prefetches `upcoming`.
void advance_panels(const Chunk& chunk, float* panels, Upcoming& upcoming);

// Runs a whole slice on a copy of its state in `panels`.
void run_in_panels(const Problem& p, const Slice& slice, int64_t chunk_tokens, Chunk& chunk,
                   float* panels);

// Runs a slice of one token straight on the state pools, and meanwhile prefetches the state of
// `next`. False, with nothing done, if the slice or the pools are not of that kind.
bool try_step(const Problem& p, const Slice& slice, const Slice& next, bool invariant,
              Chunk& chunk);

}  // namespace dk::delta_rule::DK_ISA
