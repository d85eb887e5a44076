// A chunk's gates and their gradients. Every dtype, gate shape and gate form ends here.
#include "ops/delta_rule_backward/cpu/chunk.h"

namespace dk::delta_rule::backward::DK_ISA {
namespace {

namespace forward = delta_rule::DK_ISA;

// A row for each token if the gate has channels, else one row of tokens.
cpu::Tile tile_of(const Source& tokens, const View<4>& view, const Gate& gate, int64_t channels) {
  if (gate.channel_mask == 0) return tokens.token_row(view);
  cpu::Tile tile = tokens.value_rows(view);
  tile.columns.size = channels;
  return tile;
}

// Turns a row of tokens, at the start of the gate, into a vector for each.
void spread_tokens(const Gate& gate, int64_t tokens) {
  if (gate.channel_mask != 0) return;
  for (int64_t i = tokens - 1; i >= 0; --i) store(gate.rows[i], broadcast(gate.rows.data[i]));
}

// The converse, for gradients: the sum of each token's row.
Rows gather_tokens(const Gate& gate, Rows rows, int64_t tokens, int64_t channels,
                   float (&sums)[kChunk]) {
  if (gate.channel_mask != 0) return rows;
  fill(sums, kChunk, 0);
  for (int64_t i = 0; i < tokens; ++i) {
    Floats sum{};
    for (int64_t c = 0; c < channels; c += kLanes) sum += load(rows[i] + c);
    sums[i] = sum_lanes(sum, sum).first;
  }
  return {sums, 0};
}

void load_gate(const Source& tokens, const View<4>& view, const Gate& gate, int64_t channels,
               bool may_double) {
  if (!view) return fill(gate.rows.data, tokens.count * kLanes, 1);
  forward::load_gate(tokens.p, tile_of(tokens, view, gate, channels), may_double, gate.rows.data,
                     gate.rows.stride);
  spread_tokens(gate, tokens.count);
}

// Loads g into `rows`, and a row of dt_bias to go with each. Returns a_log.
float load_raw_decays(const Source& tokens, const Chunk& chunk, const cpu::Tile& g, Rows rows) {
  const delta_rule::Problem& f = chunk.f;
  const int64_t head = tokens.slice.head;
  load_tile(g, rows.data, rows.stride);
  if (f.g_per_channel) {
    forward::load_dt_bias(f, head, chunk.dt_bias);
  } else {
    fill(chunk.dt_bias, kChunk, f.dt_bias ? f.dt_bias.load<float>(f.dt_bias.offset(head)) : 0);
  }
  return f.a_log ? f.a_log.load<float>(f.a_log.offset(head)) : 0;
}

DK_INLINE Floats sigmoid_slope(Floats x) {
  const Floats tail = exp(x < 0 ? x : -x);
  return tail / ((1.0F + tail) * (1.0F + tail));
}

struct DecayGradients {
  Floats raw;
  Floats a_log;
};

// As decay_gradient in derivatives.h. A decay of 0 has left a gradient of exactly 0, which must
// stay so though its slope overflows.
DK_INLINE DecayGradients to_raw_decay(const delta_rule::Problem& f, Floats raw, float a_log,
                                      Floats rate, Floats gradient) {
  DecayGradients slopes;
  if (f.decay_form == DK_DECAY_BOUNDED) {
    slopes = {rate, raw == 0 ? raw : rate * raw};
    gradient *= static_cast<float>(f.lower_bound) * sigmoid_slope(slopes.a_log);
  } else {
    slopes = {forward::times_negative_rate(sigmoid(raw), raw, a_log, rate),
              forward::times_negative_rate(softplus(raw), raw, a_log, rate)};
  }
  return {gradient == 0 ? gradient : gradient * slopes.raw,
          gradient == 0 ? gradient : gradient * slopes.a_log};
}

// Takes the rows from the log decay to raw g, and adds to the parameters' gradients.
void undo_decay_activation(const Step<float>& step, const Chunk& chunk, Rows rows,
                           double* parameters) {
  const delta_rule::Problem& f = chunk.f;
  const cpu::Tile g = tile_of(step.tokens, f.g, chunk.decay, f.key_dim);
  const float a_log = load_raw_decays(step.tokens, chunk, g, chunk.raw);
  const Floats rate = exp(broadcast(a_log));
  for (int64_t c = 0; c < g.columns.size; c += kLanes) {
    DecayGradients sums{};
    for (int64_t i = 0; i < g.rows.size; ++i) {
      const Floats raw = load(chunk.raw[i] + c) + load(chunk.dt_bias + c);
      const DecayGradients gradients = to_raw_decay(f, raw, a_log, rate, load(rows[i] + c));
      store(rows[i] + c, gradients.raw);
      sums.raw += gradients.raw;
      sums.a_log += gradients.a_log;
    }
    if (parameters == nullptr) continue;
    double a_log_sum = 0;
    for (int64_t lane = 0; lane < lesser(kLanes, g.columns.size - c); ++lane) {
      a_log_sum += sums.a_log[lane];
      parameters[step.p.dt_bias_per_channel ? 1 + c + lane : 1] += sums.raw[lane];
    }
    parameters[0] += a_log_sum;
  }
}

}  // namespace

void load_gates(const Source& tokens, const Chunk& chunk) {
  const delta_rule::Problem& f = chunk.f;
  load_gate(tokens, f.erase, chunk.erase, f.key_dim, true);
  load_gate(tokens, f.beta, chunk.beta, f.value_dim, true);
  load_gate(tokens, f.write, chunk.write, f.value_dim, false);
  if (!f.g) return fill(chunk.decay.rows.data, tokens.count * kLanes, 1);
  const cpu::Tile g = tile_of(tokens, f.g, chunk.decay, f.key_dim);
  const float a_log = load_raw_decays(tokens, chunk, g, chunk.decay.rows);
  for (int64_t i = 0; i < g.rows.size; ++i) {
    forward::activate_decays(f, a_log, chunk.dt_bias, chunk.decay.rows[i], g.columns.size);
  }
  spread_tokens(chunk.decay, tokens.count);
}

void store_gate_gradient(const Source& tokens, const Chunk& chunk, const View<4>& input,
                         const View<4>& output, const Gate& gate, Rows rows, int64_t channels,
                         bool may_double) {
  if (!output) return;
  float sums[kChunk];
  rows = gather_tokens(gate, rows, tokens.count, channels, sums);
  const cpu::Tile tile = tile_of(tokens, output, gate, channels);
  if (chunk.f.gate_form != DK_GATE_ACTIVATED) {
    const float top = forward::gate_top(chunk.f, may_double);
    load_tile(tile_of(tokens, input, gate, channels), chunk.raw.data, chunk.raw.stride);
    for (int64_t i = 0; i < tile.rows.size; ++i) {
      for (int64_t c = 0; c < tile.columns.size; c += kLanes) {
        store(rows[i] + c, top * sigmoid_slope(load(chunk.raw[i] + c)) * load(rows[i] + c));
      }
    }
  }
  store_tile(tile, rows.data, rows.stride);
}

void store_decay_gradient(const Step<float>& step, const Chunk& chunk, double* parameters) {
  const View<4>& output = step.p.grad_g;
  if (!output && parameters == nullptr) return;
  const int64_t channels = chunk.f.key_dim;
  float sums[kChunk];
  const Rows rows =
      gather_tokens(chunk.decay, chunk.grad_decays, step.tokens.count, channels, sums);
  if (chunk.f.decay_form != DK_DECAY_LOG) undo_decay_activation(step, chunk, rows, parameters);
  if (!output) return;
  store_tile(tile_of(step.tokens, output, chunk.decay, channels), rows.data, rows.stride);
}

}  // namespace dk::delta_rule::backward::DK_ISA
