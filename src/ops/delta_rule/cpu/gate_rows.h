// Loads and activates the delta rule's gates as rows of floats, for both passes.
#pragma once

#include "ops/delta_rule/cpu/slice.h"
#include "platform/cpu/simd_math.h"

namespace dk::delta_rule::DK_ISA {

using namespace cpu::DK_ISA;  // NOLINT(google-build-using-namespace)

inline void fill(float* row, int64_t size, float value) {
  for (int64_t i = 0; i < size; i += kLanes) store(row + i, broadcast(value));
}

// The K entries of a head, or zeros without a dt_bias.
inline void load_dt_bias(const Problem& p, int64_t head, float* row) {
  if (!p.dt_bias) return fill(row, p.key_dim, 0);
  const cpu::Axis channels{p.key_dim, p.dt_bias.stride[1]};
  load_tile(cpu::tile_at(p.dt_bias, p.dt_bias.offset(head), {}, channels), row, 0);
}

// -exp(a_log) * factor, for a factor that is exp(raw) far below 0. exp(a_log) is `rate`, and may
// have overflowed.
DK_INLINE Floats times_negative_rate(Floats factor, Floats raw, float a_log, Floats rate) {
  if (a_log < 40) return -rate * factor;
  return -(raw < -20 ? exp(a_log + raw) : rate * factor);
}

// Turns raw g, with dt_bias added, into the decay itself. gates.h explains the special cases.
inline void activate_decays(const Problem& p, float a_log, const float* bias, float* row,
                            int64_t size) {
  if (p.decay_form != DK_DECAY_LOG) {
    const Floats rate = exp(broadcast(a_log));
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats raw = load(row + i) + load(bias + i);
      if (p.decay_form == DK_DECAY_BOUNDED) {
        store(row + i, static_cast<float>(p.lower_bound) * sigmoid(raw == 0 ? raw : rate * raw));
      } else {
        store(row + i, times_negative_rate(softplus(raw), raw, a_log, rate));
      }
    }
  }
  for (int64_t i = 0; i < size; i += kLanes) store(row + i, exp(load(row + i)));
}

// The factor of a raw gate's sigmoid. `may_double` holds for beta and erase.
DK_INLINE float gate_top(const Problem& p, bool may_double) {
  return may_double && p.gate_form == DK_GATE_TWICE_SIGMOID ? 2 : 1;
}

// Loads and activates the rows of `tile`.
inline void load_gate(const Problem& p, const cpu::Tile& tile, bool may_double, float* rows,
                      int64_t stride) {
  load_tile(tile, rows, stride);
  if (p.gate_form == DK_GATE_ACTIVATED) return;
  const float top = gate_top(p, may_double);
  for (int64_t i = 0; i < tile.rows.size; ++i) {
    float* row = rows + i * stride;
    for (int64_t j = 0; j < tile.columns.size; j += kLanes) {
      store(row + j, top * sigmoid(load(row + j)));
    }
  }
}

}  // namespace dk::delta_rule::DK_ISA
