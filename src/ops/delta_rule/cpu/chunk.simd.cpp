// Prepares a chunk. Every dtype, stride, gate shape and gate form ends here, as rows of floats.
#include "ops/delta_rule/cpu/chunk.h"

#include "ops/delta_rule/cpu/coupling.h"
#include "ops/delta_rule/cpu/gate_rows.h"

namespace dk::delta_rule::DK_ISA {
namespace {

// One float for each token, with room for whole vectors.
using PerToken = float[round_up(kChunk, kLanes)];

// A decay per head goes to `per_token`, and one per channel to the chunk's rows.
void load_decays(const Source& from, const Chunk& chunk, PerToken& per_token) {
  const Problem& p = from.p;
  const int64_t head = from.slice.head;
  const float a_log = p.a_log ? p.a_log.load<float>(p.a_log.offset(head)) : 0;
  if (!p.g) {
    fill(per_token, from.count, 1);
  } else if (!p.g_per_channel) {
    PerToken bias;
    fill(bias, from.count, p.dt_bias ? p.dt_bias.load<float>(p.dt_bias.offset(head)) : 0);
    load_tile(from.token_row(p.g), per_token, 0);
    activate_decays(p, a_log, bias, per_token, from.count);
  } else {
    if (from.first == 0) load_dt_bias(p, head, chunk.dt_bias);
    load_tile(from.key_rows(p.g, head), chunk.decays, chunk.depth);
    for (int64_t i = 0; i < from.count; ++i) {
      activate_decays(p, a_log, chunk.dt_bias, chunk.decays + i * chunk.depth, chunk.depth);
    }
  }
}

void load_head_gate(const Source& from, const View<4>& gate, bool may_double, PerToken& out) {
  if (gate) {
    load_gate(from.p, from.token_row(gate), may_double, out, 0);
  } else {
    fill(out, from.count, 1);
  }
}

void load_value_gate(const Source& from, const View<4>& gate, bool per_channel, bool may_double,
                     const Chunk& chunk) {
  if (per_channel) {
    load_gate(from.p, from.value_rows(gate), may_double, chunk.betas, chunk.width);
    return;
  }
  PerToken values;
  load_head_gate(from, gate, may_double, values);
  for (int64_t i = 0; i < from.count; ++i) {
    fill(chunk.betas + i * chunk.width, chunk.width, values[i]);
  }
}

void load_values(const Source& from, const Chunk& chunk) {
  const Problem& p = from.p;
  if (p.v) {
    load_tile(from.value_rows(p.v), chunk.values, chunk.width);
  } else {
    fill(chunk.values, from.count * chunk.width, 0);
  }
  if (p.write) {
    load_value_gate(from, p.write, p.write_per_channel, false, chunk);
    for (int64_t i = 0; i < from.count * chunk.width; i += kLanes) {
      store(chunk.values + i, load(chunk.values + i) * load(chunk.betas + i));
    }
  }
  load_value_gate(from, p.beta, p.beta_per_channel, true, chunk);
}

// The factors that normalise and scale each token's k and q. In a loop of their own, so that the
// square roots overlap.
void find_scales(const Problem& p, const Chunk& chunk, PerToken& key_scales,
                 PerToken& query_scales) {
  fill(key_scales, chunk.tokens, 1);
  fill(query_scales, chunk.tokens, static_cast<float>(p.scale));
  if (!p.normalize_qk) return;
  const int64_t depth = chunk.depth;
  for (int64_t i = 0; i < chunk.tokens; ++i) {
    Floats key_squares{};
    Floats query_squares{};
    for (int64_t d = 0; d < depth; d += kLanes) {
      const Floats key = load(chunk.keys + i * depth + d);
      const Floats query = load(chunk.readers + (2 * i + 1) * depth + d);
      key_squares = multiply_add(key, key, key_squares);
      query_squares = multiply_add(query, query, query_squares);
    }
    const Sums squares = sum_lanes(key_squares, query_squares);
    key_scales[i] = static_cast<float>(1 / __builtin_sqrt(squares.first + p.qk_eps));
    query_scales[i] = static_cast<float>(p.scale / __builtin_sqrt(squares.second + p.qk_eps));
  }
}

DK_INLINE Coupling coupling(Chunk& chunk, int64_t i) {
  const int64_t depth = chunk.depth;
  return {.depth = depth,
          .probe = chunk.readers + 2 * i * depth,
          .decays = chunk.decays + i * depth,
          .keys = chunk.keys,
          .erased = chunk.erased[i],
          .attended = chunk.attended[i]};
}

// For a decay per channel, or an erase gate that is already in the probes' rows.
void couple_per_channel(const Problem& p, Chunk& chunk, const PerToken& key_scales,
                        const PerToken& query_scales, const PerToken& erase) {
  const int64_t depth = chunk.depth;
  float* total = chunk.decays;
  for (int64_t i = 0; i < chunk.tokens; ++i) {
    float* probe = chunk.readers + 2 * i * depth;
    float* query = probe + depth;
    float* key = chunk.keys + i * depth;
    const float* decay = chunk.decays + i * depth;
    const bool gated = p.erase_per_channel;
    const Floats key_scale = broadcast(key_scales[i]);
    const Floats query_scale = broadcast(query_scales[i]);
    const Floats head_erase = broadcast(erase[i]);
    Floats own{};
    for (int64_t d = 0; d < depth; d += kLanes) {
      const Floats k = load(key + d) * key_scale;
      const Floats q = load(query + d) * query_scale;
      own = multiply_add(q, k, own);
      store(key + d, k);
      store(query + d, q);
      store(probe + d, k * (gated ? load(probe + d) : head_erase));
    }
    chunk.attended[i][i] = sum_lanes(own, own).first;
    coupling(chunk, i).with_keys<true>(i);
    for (int64_t d = 0; d < depth; d += kLanes) {
      const Floats so_far = i == 0 ? load(total + d) : load(total + d) * load(decay + d);
      store(total + d, so_far);
      store(probe + d, load(probe + d) * so_far);
      store(query + d, load(query + d) * so_far);
    }
  }
}

// With every gate per head, the products need only raw q and k, and scalars do the rest.
void couple_per_head(Chunk& chunk, const PerToken& key_scales, const PerToken& query_scales,
                     const PerToken& erase, const PerToken& decays) {
  const int64_t depth = chunk.depth;
  PerToken key_factors;
  float total = 1;
  for (int64_t i = 0; i < chunk.tokens; ++i) {
    float* probe = chunk.readers + 2 * i * depth;
    float* query = probe + depth;
    const float* key = chunk.keys + i * depth;
    const float probe_scale = key_scales[i] * erase[i];
    const float query_scale = query_scales[i];
    for (int64_t d = 0; d < depth; d += kLanes) store(probe + d, load(key + d));
    coupling(chunk, i).with_keys<false>(i + 1);
    key_factors[i] = key_scales[i];
    for (int64_t j = 0; j <= i; ++j) {
      if (j < i) key_factors[j] *= decays[i];
      chunk.erased[i][j] *= probe_scale * key_factors[j];
      chunk.attended[i][j] *= query_scale * key_factors[j];
    }
    total *= decays[i];
    for (int64_t d = 0; d < depth; d += kLanes) {
      store(probe + d, load(key + d) * (probe_scale * total));
      store(query + d, load(query + d) * (query_scale * total));
    }
  }
  for (int64_t i = 0; i < chunk.tokens; ++i) {
    float* key = chunk.keys + i * depth;
    const float factor = key_factors[i];
    for (int64_t d = 0; d < depth; d += kLanes) store(key + d, load(key + d) * factor);
  }
  fill(chunk.decays, depth, total);
}

}  // namespace

void Chunk::prepare(const Problem& p, const Slice& slice, int64_t first, int64_t count) {
  tokens = count;
  const Source from{p, slice, first, count};
  const int64_t key_head = p.key_head(slice.head);
  load_tile(from.key_rows(p.q, key_head), readers + depth, 2 * depth);
  load_tile(from.key_rows(p.k, key_head), keys, depth);
  load_values(from, *this);

  PerToken erase = {};
  PerToken head_decays;
  PerToken key_scales;
  PerToken query_scales;
  if (p.erase_per_channel) {
    load_gate(p, from.key_rows(p.erase, slice.head), true, readers, 2 * depth);
  } else {
    load_head_gate(from, p.erase, true, erase);
  }
  load_decays(from, *this, head_decays);
  find_scales(p, *this, key_scales, query_scales);

  if (!p.g_per_channel && !p.erase_per_channel) {
    couple_per_head(*this, key_scales, query_scales, erase, head_decays);
    return;
  }
  for (int64_t i = 0; !p.g_per_channel && i < count; ++i) {
    fill(decays + i * depth, depth, head_decays[i]);
  }
  couple_per_channel(p, *this, key_scales, query_scales, erase);
}

}  // namespace dk::delta_rule::DK_ISA
