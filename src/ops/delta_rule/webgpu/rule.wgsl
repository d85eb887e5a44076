// The delta rule. The workgroups past params.state_groups zero the tokens of no sequence.
#include "ops/delta_rule/webgpu/tokens.wgsl"

fn store_in_pool(pool: i32, slot: i32, place: vec2i, values: vec4f) {
  store_final(slot, place, values);
}

fn zero_gaps(tile: i32, thread: i32) {
  let gaps = vec2i(leading_gap_end(), trailing_gap_begin());
  for (var t = tile * GAP_TILE; t < min((tile + 1) * GAP_TILE, params.sequence_tokens); t++) {
    if t >= gaps.x && t < gaps.y { continue; }
    for (var e = thread; e < params.value_heads * params.value_dim; e += THREADS) {
      o_store(o_at(0, t, e / params.value_dim, e % params.value_dim), 0.0);
    }
  }
}

fn run(group: i32, thread: i32) {
  if group >= params.state_groups {
    zero_gaps(group - params.state_groups, thread);
    return;
  }
  var s: Sequence;
  if !find_slice(group, thread, &s) { return; }
  let end = span_end(s);
  if s.padding {
    if thread == 0 { report_faults(s); }
    for (var t = span_begin(); t < end; t++) { store_output(s, t, vec4f()); }
    return;
  }
  fetch_round(s, span_begin());
  if params.span > 0 {
    resume_state();
  } else if s.read_slot != NO_SLOT {
    load_state(s.read_slot);
  }
  for (var first = span_begin(); first < end; first += ROUND) {
    start_round(s, first);
    for (var t = first; t < min(first + ROUND, end); t++) { take_token(s, t); }
  }
  if end < s.length {
    suspend_state();
  } else if s.write_slot != NO_SLOT {
    store_state(0, s.write_slot);
  }
}
