// One channel of one sequence. Time 0 is its first token, and the initial state lies before that.
#include "ops/causal_conv/webgpu/taps.wgsl"

var<private> ring_start: i32;  // The column of time 0; a plain state is a ring that starts at 0.

// (zeros, the initial state, x) at time t.
fn input_at(s: Sequence, channel: i32, t: i32) -> f32 {
  if t >= 0 { return x_load(x_at(s.batch, s.begin + t, channel)); }
  if s.read_slot == NO_SLOT || t < -params.initial_columns { return 0.0; }
  let column = ring_start + t + select(0, params.initial_columns, ring_start + t < 0);
  return initial_state_load(initial_state_at(s.read_slot, channel, column));
}

fn in_gap(token: i32) -> bool { return token < leading_gap_end() || token >= trailing_gap_begin(); }
