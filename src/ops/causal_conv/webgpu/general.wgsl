// The convolution at any width, a thread to a channel. Its tasks are each sequence's start, then
// params.tiles tiles, then tiles of the tokens that may belong to no sequence.
//
// The thread of a start has the states, and the outputs that reach back into the history. It reads
// before it writes, so in-place states cannot race.
#include "ops/causal_conv/webgpu/channel.wgsl"

fn wrapped(position: i32) -> i32 {
  let size = params.ring_size;
  return select(position % size, size - 1 - ~position % size, position < 0);
}

fn find_ring_start(n: i32) -> i32 {
  let low = ring_positions_integer(ring_positions_at(n, 0));
  let high = ring_positions_integer(ring_positions_at(n, 1));
  if params.wide_positions == 0 || high == (low >> 31u) { return wrapped(low); }
  var rest = u32(wrapped(high));
  for (var bit = 32u; bit > 0u; bit--) {
    rest = (2u * rest + ((bitcast<u32>(low) >> (bit - 1u)) & 1u)) % u32(params.ring_size);
  }
  return i32(rest);
}

fn write_output(s: Sequence, channel: i32, t: i32) {
  let id = id_at(s, t);
  var sum = bias_load(bias_at(channel));
  for (var j = 0; j < params.width; j++) {
    let source = t - params.width + 1 + j;
    let more = fma(weight_load(weight_at(channel, j)), input_at(s, channel, source), sum);
    sum = select(sum, more, all(id_at(s, source) == id));
  }
  let y = activated(sum) + residual_load(residual_at(s.batch, s.begin + t, channel));
  y_store(y_at(s.batch, s.begin + t, channel), select(0.0, y, has_output(s, id)));
}

// Oldest first: in place, no column is then overwritten before it has been read.
fn write_state(s: Sequence, channel: i32) {
  let last_id = id_at(s, s.length - 1);
  let first = s.length - params.final_columns;
  for (var t = first; t < s.length; t++) {
    let column = select(t - first, wrapped(ring_start + t), ring_positions_present());
    final_state_store(final_state_at(s.write_slot, channel, column),
                      select(0.0, input_at(s, channel, t), all(id_at(s, t) == last_id)));
  }
}

fn run(group: i32, thread: i32) {
  let index = group * THREADS + thread;
  if index >= params.threads { return; }
  let channel = index % params.channels;
  let task = index / params.channels;
  let tile = task - params.sequence_count;
  if tile >= params.tiles {
    let first = (tile - params.tiles) * TILE;
    for (var token = first; token < min(first + TILE, params.sequence_tokens); token++) {
      if in_gap(token) { y_store(y_at(0, token, channel), 0.0); }
    }
    return;
  }
  var n = task;
  var times = vec2i(0, params.width - 1);
  if tile >= 0 {
    n = sequence_of_tile(tile, TILE);
    let first = (tile - first_tile(n, TILE)) * TILE;
    times = vec2i(max(first, params.width - 1), first + TILE);
  } else if ring_positions_present() {
    ring_start = find_ring_start(n);
  }
  let s = fetch_sequence(n);
  for (var t = times.x; t < min(times.y, s.length); t++) { write_output(s, channel, t); }
  if tile >= 0 { return; }
  if channel == 0 { report_faults(s); }
  if s.write_slot != NO_SLOT { write_state(s, channel); }
}
