// A workgroup's slice of one head's state, in registers.
//
// A team of KEY_LANES threads has four value columns. Each of its threads has RUNS blocks of four
// keys, so that either layout of a pool moves as vectors. Elements past K or V are never stored.
#include "platform/webgpu/rolled.wgsl"
#include "platform/webgpu/sequences.wgsl"

const TEAMS = THREADS / KEY_LANES;
const KEY_QUADS = RUNS * KEY_LANES;

struct Slice {
  n: i32,  // The sequence
  head: i32,
  first_column: i32,
  carry: i32,  // Where the state waits between spans.
  lane: i32,
  team: i32,
}

var<private> own: Slice;
var<private> state: array<mat4x4f, RUNS>;  // [run][key][column]

fn first_key(run: i32) -> i32 { return 4 * (run * KEY_LANES + own.lane); }

fn team_column() -> i32 { return own.first_column + 4 * own.team; }

// With SPREAD, neighbouring threads have neighbouring columns, not keys. Sums then cross subgroups,
// but a pool with dense columns moves in longer runs.
const LANE_STRIDE = 1 + i32(SPREAD) * (TEAMS - 1);

fn lane_sum(x: vec4f) -> vec4f {
  var sum = x;
  for (var lanes = 1; lanes < KEY_LANES; lanes *= 2) { sum += exchange4(sum, lanes * LANE_STRIDE); }
  return sum;
}

// S <- Diag(decay) S
fn decay_block(run: i32, decay: vec4f) {
  for (var i = 0; i < 4; i++) { state[run][i] *= decay[i]; }
}

// S <- S + key update^T
fn write_block(run: i32, key: vec4f, update: vec4f) {
  for (var i = 0; i < 4; i++) { state[run][i] = fma(vec4f(key[i]), update, state[run][i]); }
}

// sum + S^T x
fn read_block(run: i32, x: vec4f, sum: vec4f) -> vec4f {
  var total = sum;
  for (var i = 0; i < 4; i++) { total = fma(vec4f(x[i]), state[run][i], total); }
  return total;
}

// ---- Pools. With TRANSPOSED, their last axis is the keys'. ----

fn pool_order(pair: vec2i) -> vec2i { return select(pair, pair.yx, TRANSPOSED); }

fn pool_block(block: mat4x4f) -> mat4x4f {
  if TRANSPOSED { return transpose(block); }
  return block;
}

fn pool_corner(run: i32) -> vec2i { return pool_order(vec2i(first_key(run), team_column())); }

// EXACT says that the slices have no elements past K or V.
fn in_pool(at: vec2i) -> bool {
  return EXACT || all(at < pool_order(vec2i(params.key_dim, params.value_dim)));
}

// WHOLE says that 4 divides K and V. Otherwise elements move one by one.
const POOL_STEP = 1 + 3 * i32(WHOLE);

fn load_state(slot: i32) {
  for (var run = 0; run < trips(RUNS); run++) {
    var block = mat4x4f();
    for (var e = 0; e < trips(16); e += POOL_STEP) {
      let place = pool_corner(run) + vec2i(e / 4, e % 4);
      if !in_pool(place) { continue; }
      let at = initial_state_at(slot, own.head, place.x, place.y);
      if WHOLE {
        block[e / 4] = initial_state_load4(at);
      } else {
        block[e / 4][e % 4] = initial_state_load(at);
      }
    }
    state[run] = pool_block(block);
  }
}

// The shader defines store_in_pool(), which takes POOL_STEP elements, and numbers its own pools.
fn store_state(pool: i32, slot: i32) {
  for (var run = 0; run < trips(RUNS); run++) {
    var block = pool_block(state[run]);
    for (var e = 0; e < trips(16); e += POOL_STEP) {
      let place = pool_corner(run) + vec2i(e / 4, e % 4);
      let values = select(vec4f(block[e / 4][e % 4]), block[e / 4], WHOLE);
      if in_pool(place) { store_in_pool(pool, slot, place, values); }
    }
  }
}

fn store_final(slot: i32, place: vec2i, values: vec4f) {
  let at = final_state_at(slot, own.head, place.x, place.y);
  if WHOLE { final_state_store4(at, values); } else { final_state_store(at, values.x); }
}

// ---- Spans. A launch takes params.span_tokens tokens of each sequence. ----

fn span_begin() -> i32 { return params.span * params.span_tokens; }

fn span_end(s: Sequence) -> i32 { return min(s.length, span_begin() + params.span_tokens); }

// Sets `own`, and returns false if the workgroup has nothing to do.
//
// A sequence of several spans has a row of `carried`: its own number or, among many packed ones,
// that of the first multiple of a span within it. Launches after the first go by those rows.
fn find_slice(group: i32, thread: i32, s: ptr<function, Sequence>) -> bool {
  let per_sequence = params.value_heads * params.slices;
  let number = group / per_sequence;
  let part = group % per_sequence;
  let by_position = params.by_position != 0;
  var n = number;
  if by_position && params.span > 0 { n = sequence_of_token(number * params.span_tokens); }
  *s = fetch_sequence(n);
  let row = select(n, ceil_div((*s).begin, params.span_tokens), by_position);
  own = Slice(n, part / params.slices, part % params.slices * 4 * TEAMS, row * per_sequence + part,
              thread / LANE_STRIDE % KEY_LANES, select(thread / KEY_LANES, thread % TEAMS, SPREAD));
  return params.span == 0 || (row == number && (*s).length > span_begin());
}

fn carried_place(run: i32, i: i32) -> i32 {
  return carried_at(own.carry, 4 * ((4 * run + i) * THREADS + own_thread));
}

fn resume_state() {
  for (var run = 0; run < trips(RUNS); run++) {
    for (var i = 0; i < trips(4); i++) { state[run][i] = carried_load4(carried_place(run, i)); }
  }
}

fn suspend_state() {
  for (var run = 0; run < trips(RUNS); run++) {
    for (var i = 0; i < trips(4); i++) { carried_store4(carried_place(run, i), state[run][i]); }
  }
}
