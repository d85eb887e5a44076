// The convolution's gradients, a thread to a channel of one part. A part takes every
// params.parts-th task, and adds up its share of grad_weight and grad_bias in its row of `sums`.
//
// The tasks are each sequence's initial state, then params.tiles tiles, then tiles of the tokens
// that may belong to no sequence. An input's terms are added earliest output first, in any tile.
//
// After tiles.wgsl, only the ends are left. The first task of a sequence then has WIDTH - 1 tokens
// too, and its one tile redoes those that the final state holds.
#include "ops/causal_conv/webgpu/channel.wgsl"

var<private> taps: array<f32, WIDTH>;
var<private> tap_sums: array<f32, WIDTH>;
var<private> bias_sum: f32;

fn store_input(s: Sequence, n: i32, channel: i32, t: i32, from_outputs: f32) {
  var grad = from_outputs;
  let column = t - s.length + params.final_columns;
  if column >= 0 && !s.padding && all(id_at(s, t) == id_at(s, s.length - 1)) {
    grad += grad_final_state_load(grad_final_state_at(n, channel, column));
  }
  if t >= 0 {
    grad_x_store(grad_x_at(s.batch, s.begin + t, channel), grad);
  } else {
    grad_initial_state_store(grad_initial_state_at(n, channel, params.grad_columns + t), grad);
  }
}

// Writes the gradients of the times [begin, end), and may add their outputs' terms to the sums.
fn run_times(s: Sequence, n: i32, channel: i32, begin: i32, end: i32, adds: bool) {
  // Of the times t - WIDTH + 1 to t.
  var inputs: array<f32, WIDTH>;
  var ids: array<vec2i, WIDTH>;
  var grads: array<f32, WIDTH>;
  let bias = bias_load(bias_at(channel));
  for (var t = begin - WIDTH + 1; t < end + WIDTH - 1; t++) {
    let id = id_at(s, t);
    let exists = t >= max(begin, 0) && t < s.length;
    let counts = exists && grad_y_present() && has_output(s, id);
    var grad = 0.0;
    if counts { grad = grad_y_load(grad_y_at(s.batch, s.begin + t, channel)); }
    inputs[WIDTH - 1] = input_at(s, channel, min(t, s.length - 1));
    ids[WIDTH - 1] = id;
    grads[WIDTH - 1] = 0.0;

    var sum = bias;
    for (var j = 0; j < WIDTH; j++) {
      sum = select(sum, fma(taps[j], inputs[j], sum), all(ids[j] == id));
    }
    let grad_sum = through_activation(sum, grad);
    let own = adds && t < end;
    if counts && own { bias_sum += grad_sum; }
    for (var j = 0; j < WIDTH; j++) {
      let reaches = counts && all(ids[j] == id);
      grads[j] = select(grads[j], fma(taps[j], grad_sum, grads[j]), reaches);
      tap_sums[j] = select(tap_sums[j], fma(inputs[j], grad_sum, tap_sums[j]), reaches && own);
    }

    if exists && t < end {
      grad_residual_store(grad_residual_at(s.batch, s.begin + t, channel), grad);
    }
    if t - WIDTH + 1 >= begin { store_input(s, n, channel, t - WIDTH + 1, grads[0]); }
    for (var j = 1; j < WIDTH; j++) {
      inputs[j - 1] = inputs[j];
      ids[j - 1] = ids[j];
      grads[j - 1] = grads[j];
    }
  }
}

fn zero_gaps(first: i32, channel: i32) {
  for (var token = first; token < min(first + TILE, params.sequence_tokens); token++) {
    if !in_gap(token) { continue; }
    grad_x_store(grad_x_at(0, token, channel), 0.0);
    grad_residual_store(grad_residual_at(0, token, channel), 0.0);
  }
}

fn run_task(task: i32, channel: i32) {
  let tile = task - params.sequence_count;
  if tile >= params.tiles {
    zero_gaps((tile - params.tiles) * TILE, channel);
    return;
  }
  var n = task;
  let ends_only = params.ends_only != 0;
  var times = vec2i(-params.grad_columns, select(0, WIDTH - 1, ends_only));
  let redoes = tile >= 0 && ends_only;
  if redoes {
    n = tile;
  } else if tile >= 0 {
    n = sequence_of_tile(tile, TILE);
    let first = (tile - first_tile(n, TILE)) * TILE;
    times = vec2i(max(first, 0), first + TILE);
  }
  let s = fetch_sequence(n);
  if tile < 0 && channel == 0 { report_faults(s); }
  if redoes { times = vec2i(max(s.length - params.final_columns, WIDTH - 1), s.length); }
  let end = min(times.y, s.length);
  if times.x < end { run_times(s, n, channel, times.x, end, !redoes); }
}

fn run(group: i32, thread: i32) {
  let index = group * THREADS + thread;
  if index >= params.threads { return; }
  let channel = index % params.channels;
  let part = index / params.channels;
  for (var j = 0; j < WIDTH; j++) { taps[j] = weight_load(weight_at(channel, j)); }
  for (var task = part; task < params.tasks; task += params.parts) { run_task(task, channel); }
  for (var j = 0; j < WIDTH; j++) { sums_store(sums_at(part, j, channel), tap_sums[j]); }
  sums_store(sums_at(part, WIDTH, channel), bias_sum);
}
