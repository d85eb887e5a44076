// A validated call of the causal convolution. deltakern/causal_conv.h has the formula.
#pragma once

#include <cstdint>

#include "core/sequences.h"
#include "core/view.h"
#include "deltakern/causal_conv.h"

namespace dk::causal_conv {

// Plain data, so it can be a CUDA kernel argument.
struct Problem {
  dk_device device = {};
  Sequences sequences;
  int64_t channels = 0;         // D >= 1
  int64_t width = 0;            // W >= 1; 1 in a call that only computes the final state
  int64_t initial_columns = 0;  // S of the initial state, at least W - 1; 0 without one
  int64_t final_columns = 0;    // S of the final state, at least W - 1; 0 without one

  View<3> x, residual, y;              // [batch, token, channel]
  View<2> weight;                      // [channel, tap]
  View<1> bias;                        // [channel]
  View<2> seq_idx;                     // [batch, token]
  View<1> ring_positions;              // [sequence]; any value is valid, taken modulo S
  View<3> initial_state, final_state;  // [slot, channel, column]
  dk_activation activation = DK_ACTIVATION_IDENTITY;
};

// The only validation of this op. Throws Error.
Problem validate(const dk_causal_conv_args& args);

}  // namespace dk::causal_conv
