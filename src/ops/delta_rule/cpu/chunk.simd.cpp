// Prepares a chunk. Every dtype, stride, gate shape and gate form ends here, as rows of floats.
#include "ops/delta_rule/cpu/chunk.h"

#include "platform/cpu/simd_math.h"

namespace dk::delta_rule::DK_ISA {
namespace {

// One float for each token, with room for whole vectors.
using PerToken = float[round_up(kChunk, kLanes)];

// The tokens of a chunk in the call's tensors.
struct Source {
  const Problem& p;
  const Slice& slice;
  int64_t first;
  int64_t count;

  cpu::Tile key_rows(const View<4>& view, int64_t head) const {
    const Sequence& sequence = slice.sequence;
    return cpu::tile_at(view, view.offset(sequence.batch, sequence.begin + first, head),
                        {count, view.stride[1]}, {p.key_dim, view.stride[3]});
  }

  // A gate given per head, as one row.
  cpu::Tile token_row(const View<4>& view) const {
    cpu::Tile tile = key_rows(view, slice.head);
    tile.columns = {};
    return tile.transposed();
  }
};

void fill(float* row, int64_t size, float value) {
  for (int64_t i = 0; i < size; i += kLanes) store(row + i, broadcast(value));
}

// Turns raw g, with dt_bias added, into the decay itself. gates.h explains the special cases.
void activate_decays(const Problem& p, float a_log, const float* bias, float* row, int64_t size) {
  if (p.decay_form != DK_DECAY_LOG) {
    const Floats rate = exp(broadcast(a_log));
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats raw = load(row + i) + load(bias + i);
      if (p.decay_form == DK_DECAY_BOUNDED) {
        store(row + i, static_cast<float>(p.lower_bound) * sigmoid(raw == 0 ? raw : rate * raw));
      } else if (a_log < 40) {
        store(row + i, -rate * softplus(raw));
      } else {
        store(row + i, -(raw < -20 ? exp(a_log + raw) : rate * softplus(raw)));
      }
    }
  }
  for (int64_t i = 0; i < size; i += kLanes) store(row + i, exp(load(row + i)));
}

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
    if (from.first == 0 && p.dt_bias) {
      const cpu::Axis channels{p.key_dim, p.dt_bias.stride[1]};
      load_tile(cpu::tile_at(p.dt_bias, p.dt_bias.offset(head), {}, channels), chunk.dt_bias, 0);
    } else if (from.first == 0) {
      fill(chunk.dt_bias, chunk.depth, 0);
    }
    load_tile(from.key_rows(p.g, head), chunk.decays, chunk.depth);
    for (int64_t i = 0; i < from.count; ++i) {
      activate_decays(p, a_log, chunk.dt_bias, chunk.decays + i * chunk.depth, chunk.depth);
    }
  }
}

// Loads and activates the rows of `tile`. `may_double` holds for beta and erase.
void load_gate(const Problem& p, const cpu::Tile& tile, bool may_double, float* rows,
               int64_t stride) {
  load_tile(tile, rows, stride);
  if (p.gate_form == DK_GATE_ACTIVATED) return;
  const float top = may_double && p.gate_form == DK_GATE_TWICE_SIGMOID ? 2 : 1;
  for (int64_t i = 0; i < tile.rows.size; ++i) {
    float* row = rows + i * stride;
    for (int64_t j = 0; j < tile.columns.size; j += kLanes) {
      store(row + j, top * sigmoid(load(row + j)));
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
    load_gate(from.p, from.slice.value_rows(gate, from.first, from.count), may_double, chunk.betas,
              chunk.width);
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
    load_tile(from.slice.value_rows(p.v, from.first, from.count), chunk.values, chunk.width);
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
    key_scales[i] = static_cast<float>(1 / __builtin_sqrt(squares.first + p.norm_eps));
    query_scales[i] = static_cast<float>(p.scale / __builtin_sqrt(squares.second + p.norm_eps));
  }
}

// The products of token i's probe and query with the kKeys keys from `first`. With kDecays, the
// keys, all earlier ones, first take token i's decay.
template <int kKeys, bool kDecays>
void couple(Chunk& chunk, int64_t i, int64_t first) {
  const int64_t depth = chunk.depth;
  const float* probe = chunk.readers + 2 * i * depth;
  const float* decays = chunk.decays + i * depth;
  float* keys = chunk.keys + first * depth;
  Floats erased[kKeys] = {};
  Floats attended[kKeys] = {};
  for (int64_t d = 0; d < depth; d += kLanes) {
    const Floats e = load(probe + d);
    const Floats q = load(probe + depth + d);
    const Floats decay = kDecays ? load(decays + d) : Floats{};
    DK_UNROLL for (int j = 0; j < kKeys; ++j) {
      Floats key = load(keys + j * depth + d);
      if constexpr (kDecays) store(keys + j * depth + d, key *= decay);
      erased[j] = multiply_add(e, key, erased[j]);
      attended[j] = multiply_add(q, key, attended[j]);
    }
  }
  DK_UNROLL for (int j = 0; j < kKeys; ++j) {
    const Sums sums = sum_lanes(erased[j], attended[j]);
    chunk.erased[i][first + j] = sums.first;
    chunk.attended[i][first + j] = sums.second;
  }
}

template <bool kDecays>
void couple_with_keys(Chunk& chunk, int64_t i, int64_t keys) {
  int64_t j = 0;
  for (; j + 4 <= keys; j += 4) couple<4, kDecays>(chunk, i, j);
  if (keys - j == 3) couple<3, kDecays>(chunk, i, j);
  if (keys - j == 2) couple<2, kDecays>(chunk, i, j);
  if (keys - j == 1) couple<1, kDecays>(chunk, i, j);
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
    couple_with_keys<true>(chunk, i, i);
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
    couple_with_keys<false>(chunk, i, i + 1);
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
