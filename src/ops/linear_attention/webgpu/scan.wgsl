// One term of a scan (../scan.h), token by token. A workgroup keeps 128 x 64 of one head's state in
// registers, 16 x 4 in each thread. In each round it stages ROUND tokens, steps through them, and
// adds up what its eight bands of rows have read.
#include "platform/webgpu/sequences.wgsl"
#include "platform/webgpu/tiles.wgsl"
#include "ops/linear_attention/webgpu/steps.wgsl"

const DEPTH = 128;
const WIDTH = 64;
const QUADS = WIDTH / 4;  // Threads in a band, and threads that stage one token.
const BAND_ROWS = 16;

var<workgroup> readers: array<vec4f, ROUND * DEPTH / 4>;
var<workgroup> writers: array<vec4f, ROUND * DEPTH / 4>;
var<workgroup> values: array<vec4f, ROUND * QUADS>;
var<workgroup> gammas: array<Multiplier, ROUND>;
var<workgroup> reads: array<vec4f, ROUND * THREADS>;

var<private> s0: mat4x4f;
var<private> s1: mat4x4f;
var<private> s2: mat4x4f;
var<private> s3: mat4x4f;

var<private> sequence: Sequence;
var<private> n: i32;
var<private> head: i32;
var<private> first_row: i32;  // Of the workgroup
var<private> own_row: i32;
var<private> column: i32;

// A thread's part of one token, fetched a round early. Channels past the edge hold anything.
struct Fetched {
  readers: mat2x4f,
  writers: mat2x4f,
  value: vec4f,
  gate_word: u32,  // Widening it now would wait for it.
  gate_at: i32,
}

fn token_of(step: i32) -> i32 {
  return sequence.begin + select(step, sequence.length - 1 - step, params.reverse != 0);
}

fn fetch(step: i32, row: i32) -> Fetched {
  var f: Fetched;
  if step >= sequence.length { return f; }
  let b = sequence.batch;
  let t = token_of(step);
  if row < params.depth {
    f.readers[0] = reader_load4(reader_at(b, t, head, row));
    f.writers[0] = writer_load4(writer_at(b, t, head, row));
  }
  if row + DEPTH / 2 < params.depth {
    f.readers[1] = reader_load4(reader_at(b, t, head, row + DEPTH / 2));
    f.writers[1] = writer_load4(writer_at(b, t, head, row + DEPTH / 2));
  }
  if column < params.width { f.value = value_load4(value_at(b, t, head, column)); }
  f.gate_at = gate_at(b, t, head);
  f.gate_word = gate_word(f.gate_at >> u32(gate_dtype() != FLOAT32));
  return f;
}

fn stage(f: Fetched, slot: i32, quad: i32) {
  let rows = params.depth - first_row - 4 * quad;
  let at = slot * (DEPTH / 4) + quad;
  readers[at] = first_lanes(f.readers[0], rows);
  readers[at + QUADS] = first_lanes(f.readers[1], rows - DEPTH / 2);
  writers[at] = first_lanes(f.writers[0], rows);
  writers[at + QUADS] = first_lanes(f.writers[1], rows - DEPTH / 2);
  values[slot * QUADS + quad] = f.value * params.write_scale;
  if quad == 0 { gammas[slot] = multiplier_of(element_of(gate_dtype(), f.gate_word, f.gate_at)); }
}

// Loops take the four shares in turn as s0, since an index would move them out of the registers.
fn rotate(last: mat4x4f) {
  s0 = s1;
  s1 = s2;
  s2 = s3;
  s3 = last;
}

fn source_row(row: i32) -> vec4f {
  if row >= params.depth { return vec4f(); }
  return source_load4(source_at(n, head, row, column));
}

fn load_state() {
  for (var row = own_row; row < own_row + BAND_ROWS; row += 4) {
    rotate(mat4x4f(source_row(row), source_row(row + 1), source_row(row + 2), source_row(row + 3)));
  }
}

fn store_state() {
  for (var first = own_row; first < own_row + BAND_ROWS; first += 4) {
    var share = s0;
    for (var row = first; row < min(first + 4, params.depth); row++) {
      let x = share[0];
      share = mat4x4f(share[1], share[2], share[3], x);
      if column + 4 <= params.width {
        destination_store4(destination_at(n, head, row, column), x);
      } else {
        for (var j = column; j < params.width; j++) {
          destination_store(destination_at(n, head, row, j), x[j - column]);
        }
      }
    }
    rotate(s0);
  }
}

// Stores the state in the history, or in a reverse scan adds the history to it.
fn meet_history(t: i32) {
  for (var first = own_row; first < own_row + BAND_ROWS; first += 4) {
    var share = s0;
    for (var row = first; row < first + 4; row++) {
      var x = share[0];
      if row < params.depth {
        let at = history_at(sequence.batch, t, head, row, column);
        if ADDS_HISTORY {
          x += history_load4(at);
        } else if column + 4 <= params.width {
          history_store4(at, x);
        } else {
          history_store(at, x.x);
          if column + 1 < params.width { history_store(at + params.history_stride4, x.y); }
          if column + 2 < params.width { history_store(at + 2 * params.history_stride4, x.z); }
        }
      }
      share = mat4x4f(share[1], share[2], share[3], x);
    }
    rotate(share);
  }
}

fn decay(gamma: Multiplier) {
  if gamma.is_less_one == 0 {
    s0 *= gamma.factor;
    s1 *= gamma.factor;
    s2 *= gamma.factor;
    s3 *= gamma.factor;
  } else {
    s0 = weakly_decayed(s0, gamma.factor);
    s1 = weakly_decayed(s1, gamma.factor);
    s2 = weakly_decayed(s2, gamma.factor);
    s3 = weakly_decayed(s3, gamma.factor);
  }
}

fn write_token(at: i32, value: vec4f) {
  s0 = add_outer(s0, writers[at], value);
  s1 = add_outer(s1, writers[at + 1], value);
  s2 = add_outer(s2, writers[at + 2], value);
  s3 = add_outer(s3, writers[at + 3], value);
}

fn read_token(at: i32) -> vec4f {
  return add_product(s0 * readers[at], s1, readers[at + 1]) +
         add_product(s2 * readers[at + 2], s3, readers[at + 3]);
}

fn take_step(step: i32, slot: i32, thread: i32) {
  let at = slot * (DEPTH / 4) + thread / QUADS * (BAND_ROWS / 4);
  let value = values[slot * QUADS + thread % QUADS];
  let gamma = gammas[slot];
  if STORES_HISTORY { meet_history(token_of(step)); }
  if !decays_last() { decay(gamma); }
  if !reads_first() { write_token(at, value); }
  reads[slot * THREADS + thread] = read_token(at);
  if reads_first() { write_token(at, value); }
  if decays_last() { decay(gamma); }
  if ADDS_HISTORY { meet_history(token_of(step)); }
}

fn sum_of_bands(at: i32) -> vec4f {
  return (reads[at] + reads[at + QUADS] + reads[at + 2 * QUADS] + reads[at + 3 * QUADS]) +
         (reads[at + 4 * QUADS] + reads[at + 5 * QUADS] + reads[at + 6 * QUADS] +
          reads[at + 7 * QUADS]);
}

fn emit(at: i32, sum: vec4f) {
  let count = params.width - column;
  if count >= 4 {
    out_store4(at, sum);
    return;
  }
  out_store(at, sum.x);
  if count > 1 { out_store(at + params.out_stride4, sum.y); }
  if count > 2 { out_store(at + 2 * params.out_stride4, sum.z); }
}

fn run(group: i32, thread: i32) {
  let width_tiles = ceil_div(params.width, WIDTH);
  let depth_tiles = ceil_div(params.depth, DEPTH);
  let part = group / width_tiles % params.parts;
  let out_head = group / width_tiles / params.parts % params.out_heads;
  let term = params.first_term + part;
  let slot = thread / QUADS;
  let quad = thread % QUADS;
  n = group / width_tiles / params.parts / params.out_heads;
  head = out_head + term / depth_tiles;
  first_row = term % depth_tiles * DEPTH;
  own_row = first_row + thread / QUADS * BAND_ROWS;
  column = group % width_tiles * WIDTH + 4 * quad;
  sequence = fetch_sequence(n);
  if thread == 0 { report_faults(sequence); }
  if sequence.padding { return; }

  let has_share = own_row < params.depth && column < params.width;
  var ahead: Fetched;
  if has_share && source_present() { load_state(); }
  for (var i = 0; i < select(ROUND, 0, has_share); i++) { reads[i * THREADS + thread] = vec4f(); }
  // The first pass only fetches.
  for (var first = -ROUND; first < sequence.length; first += ROUND) {
    let steps = select(min(ROUND, sequence.length - first), 0, first < 0);
    if slot < steps { stage(ahead, slot, quad); }
    if slot < ROUND { ahead = fetch(first + ROUND + slot, first_row + 4 * quad); }
    let emits = slot < steps && column < params.width;
    let at = out_at(part, sequence.batch, token_of(first + slot), out_head, column);
    var earlier = vec4f();
    if emits && params.continues != 0 { earlier = out_load4(at); }
    workgroupBarrier();
    for (var i = 0; i < select(0, steps, has_share); i++) { take_step(first + i, i, thread); }
    workgroupBarrier();
    if emits {
      emit(at, fma(sum_of_bands(slot * THREADS + quad), vec4f(params.read_scale), earlier));
    }
  }
  if has_share && destination_present() { store_state(); }
}
