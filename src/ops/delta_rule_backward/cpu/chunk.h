// A chunk of the vector rows. It is advanced as in delta_rule/cpu/chunk.h, and undone as follows.
// D_ij is the decay after token j up to token i, D_i that from the chunk's start, and D that of the
// whole chunk. With e = erase * k, a token's probe is D_i e_i, and its reader D_i q_i:
//
//     du_j = dS'^T key_j + sum_{i>=j} attended_ij do_i + sum_{i>j} erased_ij dr_i
//     dr_j = -beta_j du_j
//     dS   = Diag(D) dS' + sum_i probe_i dr_i^T + reader_i do_i^T
//
// The products S dr_i, S do_i, dS' u_j, dr_i . u_j and do_i . u_j then give the gradients of q, k
// and the decay, one key channel at a time.
#pragma once

#include "ops/delta_rule/cpu/gate_rows.h"
#include "ops/delta_rule_backward/cpu/schedule.h"
#include "platform/cpu/product.h"
#include "platform/cpu/tasks.h"

namespace dk::delta_rule::backward::DK_ISA {

using namespace cpu::DK_ISA;  // NOLINT(google-build-using-namespace)
using delta_rule::DK_ISA::fill;

// Some products run their vectors along the tokens, so this is at least the longest vector.
inline constexpr int64_t kChunk = 16;

// An activated gate. One given per head, or absent, has one vector of equal lanes for each token.
struct Gate {
  Rows rows;
  int64_t channel_mask;

  DK_INLINE Gate(bool per_channel, int64_t channels, cpu::Arena<float>& arena)
      : rows{nullptr, per_channel ? channels : kLanes}, channel_mask(per_channel ? -1 : 0) {
    rows.data = arena.take(kChunk * rows.stride);
  }

  DK_INLINE Floats at(int64_t token, int64_t channel) const {
    return load(rows[token] + (channel & channel_mask));
  }
};

// The arrays of a step. Without memory, it only adds up their sizes.
struct Chunk {
  const delta_rule::Problem& f;
  cpu::Arena<float> record;
  cpu::Arena<float> work;
  int64_t depth = round_up(f.key_dim, kLanes);    // K, padded with zeros
  int64_t width = round_up(f.value_dim, kLanes);  // V, likewise

  // Rows lie an odd number of cache lines apart, so that a column of them fits the cache.
  static DK_INLINE int64_t spread(int64_t floats) { return round_up<int64_t>(floats, 16) | 16; }
  static DK_INLINE Rows take(cpu::Arena<float>& arena, int64_t rows, int64_t stride) {
    return {arena.take(rows * stride), stride};
  }
  int64_t state_stride = spread(depth);

  // Where there are two rows for each token, the first belongs to k or e, and the second to q.
  Rows normalized = take(record, 2 * kChunk, depth);
  float* inverse_norms = record.take(2 * kChunk);
  Rows couplings = take(record, 2 * kChunk, kChunk);  // erased, then attended
  Rows errors = take(record, kChunk, width);          // u before beta
  Gate decay{f.g_per_channel, depth, record};
  Gate erase{f.erase_per_channel, depth, record};
  Gate beta{f.beta_per_channel, width, record};
  Gate write{f.write_per_channel, width, record};

  Rows readers = take(work, 2 * kChunk, spread(depth));  // The probe, then the reader.
  Rows keys = take(work, kChunk, depth);                 // With the decay until the chunk's end.
  float* whole_decay = work.take(depth);
  float* dt_bias = work.take(greater(depth, kChunk));
  Rows updates = take(work, kChunk, spread(width));
  Rows by_token = take(work, greater(depth, width), kChunk);  // Transposes: a factor,
  Rows sums_by_token = take(work, width, kChunk);             // and a product.
  Rows spare = take(work, kChunk, spread(greater(depth, width)));
  Rows raw = take(work, kChunk, greater(depth, width));

  Rows grad_reads = take(work, 2 * kChunk, spread(width));  // dr, then do
  Rows grad_updates = take(work, kChunk, width);
  Rows grad_readers = take(work, 2 * kChunk, spread(depth));
  Rows grad_keys = take(work, kChunk, spread(depth));
  Rows grad_couplings = take(work, 2 * kChunk, kChunk);
  Rows grad_decays = take(work, kChunk, spread(depth));
  float* grad_whole_decay = work.take(depth);

  DK_INLINE Rows state(const float* data) const { return {const_cast<float*>(data), state_stride}; }
};

// gates.simd.cpp

// Fills the chunk's four gates.
void load_gates(const Source& tokens, const Chunk& chunk);

// Takes the gradient of an activated gate, with a row of `channels` for each token, to that of
// `input`, and stores it. The rows are overwritten.
void store_gate_gradient(const Source& tokens, const Chunk& chunk, const View<4>& input,
                         const View<4>& output, const Gate& gate, Rows rows, int64_t channels,
                         bool may_double);

// Likewise for grad_decays, which belong to the log decay.
void store_decay_gradient(const Step<float>& step, const Chunk& chunk, double* parameters);

// keys.simd.cpp

// Fills normalized and inverse_norms.
void load_keys(const Source& tokens, const Chunk& chunk);

// Fills the couplings.
void couple(const Chunk& chunk, int64_t tokens);

// Fills readers, keys and whole_decay.
void carry_decays(const Chunk& chunk, int64_t tokens);

// Turns grad_readers into the gradients of k and q, normalised, and grad_keys into that of erase.
// Fills grad_decays.
void undo_decays(const Chunk& chunk, int64_t tokens);

// Takes grad_readers through the normalisation, into the sums over a group of heads.
void add_key_gradients(const Chunk& chunk, int64_t tokens, const StepGradients<float>& gradients);

}  // namespace dk::delta_rule::backward::DK_ISA
