// The mixer's first launch, a thread to a channel of qkv: the convolution, and all that is kept of
// its inputs. The tasks are each sequence's start, then tiles.
//
// The thread of a start copies its history before it writes anything, as a turn may overwrite what
// it starts from. It also copies the journal's count, which the last launch replaces.
#include "ops/mixer/webgpu/turn.wgsl"

// A channel's group, and its number there.
fn place_of_channel(channel: i32) -> vec2i {
  let keys = params.key_heads * params.key_dim;
  if channel < 2 * keys {
    return vec2i(channel % keys / params.key_dim,
                 channel / keys * params.key_dim + channel % params.key_dim);
  }
  let value = channel - 2 * keys;
  let head = place_of_head(value / params.value_dim);
  return vec2i(head.x, 2 * params.key_dim + head.y * params.value_dim + value % params.value_dim);
}

fn copy_history(turn: Turn, channel: i32, place: vec2i) {
  let slot = turn.s.read_slot;
  for (var column = 0; column < params.columns; column++) {
    let e = turn.pending + column - params.columns;
    var value = 0.0;
    if e >= 0 {
      value = journal_load(journal_at(slot, place.x, e, params.entry_inputs + place.y));
    } else if slot != NO_SLOT {
      value = conv_state_load(conv_state_at(slot, channel, params.columns + e));
    }
    histories_store(histories_at(turn.n, column, channel), value);
  }
}

fn input_at(turn: Turn, channel: i32, time: i32) -> f32 {
  if time < 0 { return histories_load(histories_at(turn.n, params.columns + time, channel)); }
  return qkv_load(qkv_at(turn.s.batch, turn.s.begin + time, channel));
}

// The result is rounded to qkv's dtype, as it is between separate ops.
fn convolve(turn: Turn, channel: i32, t: i32) {
  var sum = conv_bias_load(conv_bias_at(channel));
  for (var j = 0; j < params.width; j++) {
    sum = fma(conv_weight_load(conv_weight_at(channel, j)),
              input_at(turn, channel, t - params.width + 1 + j), sum);
  }
  var value = sum * sigmoid(sum);
  if qkv_dtype() != FLOAT32 { value = widen(qkv_dtype(), narrow(qkv_dtype(), value)).x; }
  mixed_store(mixed_at(turn.s.batch, turn.s.begin + t, channel), value);
}

// The history after `time` tokens.
fn store_history(turn: Turn, channel: i32, pool: i32, slot: i32, time: i32) {
  for (var column = 0; column < params.columns; column++) {
    let value = input_at(turn, channel, time - params.columns + column);
    if pool == OWN_POOL {
      conv_state_store(conv_state_at(slot, channel, column), value);
    } else {
      checkpoint_history_store(checkpoint_history_at(slot, channel, column), value);
    }
  }
}

// Returns the faults of the token slots and the checkpoints.
fn store_histories(turn: Turn, channel: i32) -> u32 {
  var faults = 0u;
  let times = select(vec2i(storing_time(turn)), vec2i(1, turn.s.length), turn.spreads);
  for (var time = times.x; time <= times.y; time++) {
    let slot = own_slot(turn, time);
    if slot != NO_SLOT {
      store_history(turn, channel, OWN_POOL, slot, time);
    } else if turn.spreads && token_slot(turn.n, time - 1) >= params.first_valid_slot {
      faults = FLAG_BAD_SLOT;
    }
  }
  var next = checkpoint_of(turn, 0, 0);
  for (var j = 1; next.slot != NO_SLOT; j++) {
    store_history(turn, channel, CHECKPOINT_POOL, next.slot, next.position);
    next = checkpoint_of(turn, j, next.position);
  }
  return faults | next.faults;
}

fn log_inputs(turn: Turn, channel: i32, place: vec2i) {
  for (var t = 0; t < turn.s.length; t++) {
    let at = journal_at(turn.s.write_slot, place.x, first_entry(turn) + t,
                        params.entry_inputs + place.y);
    journal_store(at, input_at(turn, channel, t));
  }
}

fn run(group: i32, thread: i32) {
  let index = group * THREADS + thread;
  if index >= params.threads { return; }
  let channel = index % params.channels;
  let place = place_of_channel(channel);
  var n = index / params.channels;
  let tile = n - params.sequence_count;
  var times = vec2i(0, params.width - 1);
  if tile >= 0 {
    n = sequence_of_tile(tile, TILE);
    let first = (tile - first_tile(n, TILE)) * TILE;
    times = vec2i(max(first, params.width - 1), first + TILE);
  }
  let s = fetch_sequence(n);
  let stored = stored_count(s, place.x);
  var turn = turn_of(s, n, stored);
  if tile < 0 && place.y == 0 { counts_store(counts_at(n, place.x), stored); }
  if !turn.s.padding {
    if tile < 0 { copy_history(turn, channel, place); }
    for (var t = times.x; t < min(times.y, s.length); t++) { convolve(turn, channel, t); }
    if tile >= 0 { return; }
    if turn.logs { log_inputs(turn, channel, place); }
    turn.s.faults = store_histories(turn, channel);
  }
  if place.y == 0 { report_faults(turn.s); }
}
