// A validated call of the delta rule. deltakern/delta_rule.h has the formula.
#pragma once

#include <cstdint>

#include "core/sequences.h"
#include "core/view.h"
#include "deltakern/delta_rule.h"

namespace dk::delta_rule {

// Plain data, so it can be a CUDA kernel argument.
struct Problem {
  dk_device device = {};
  Sequences sequences;
  int64_t key_heads = 0;    // Hk >= 1
  int64_t value_heads = 0;  // Hv >= 1
  int64_t key_dim = 0;      // K >= 1
  int64_t value_dim = 0;    // V >= 1

  // Indexed [batch, token, head, channel]. A gate given per head has channel stride 0.
  // The segment summary leaves out o, and may leave out v, which then is zeros.
  View<4> q, k, v, o;
  View<4> g, beta, erase, write, value_decay;
  View<1> a_log;    // [head]
  View<2> dt_bias;  // [head, channel]
  // Indexed [slot, head, key channel, value channel], whichever layout the caller chose.
  View<4> initial_state, final_state;

  double scale = 1;
  double qk_eps = 0;
  double lower_bound = 0;
  dk_decay_form decay_form = DK_DECAY_LOG;
  dk_gate_form gate_form = DK_GATE_ACTIVATED;
  bool normalize_qk = false;
  bool tiled_heads = false;
  // Whether the gate was given with a channel axis.
  bool g_per_channel = false;
  bool beta_per_channel = false;
  bool erase_per_channel = false;
  bool write_per_channel = false;

  template <class Int>
  DK_INLINE Int key_head(Int value_head) const {
    const auto keys = static_cast<Int>(key_heads);
    return tiled_heads ? value_head % keys : value_head / (static_cast<Int>(value_heads) / keys);
  }
};

// The only validation of this op. Throws Error.
Problem validate(const dk_delta_rule_args& args);

}  // namespace dk::delta_rule
