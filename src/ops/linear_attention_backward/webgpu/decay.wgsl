// The gradient of a token's multiplier: the inner product of the state that it decays and that
// state's gradient, which run in opposite directions. A workgroup takes 32 x 64 of one head's
// state, and recomputes the states of each round of tokens from two levels of checkpoints. So
// nothing is divided, and nothing cancels.
#include "platform/webgpu/sequences.wgsl"
#include "platform/webgpu/tiles.wgsl"
#include "ops/linear_attention/webgpu/steps.wgsl"

const ROUND = 8;
const KEYS = 32;
const VALUES = 64;
const QUADS = VALUES / 4;  // Threads side by side, and threads that stage one token.

struct Token {
  k: array<vec4f, KEYS / 4>,
  q: array<vec4f, KEYS / 4>,
  v: array<vec4f, QUADS>,
  grad_o: array<vec4f, QUADS>,
  gamma: Multiplier,
}

var<workgroup> tokens: array<Token, ROUND>;

var<private> sequence: Sequence;
var<private> head: i32;
var<private> first_key: i32;  // Of the workgroup
var<private> band: i32;       // The thread's rows of the tile, in fours
var<private> quad: i32;       // Its columns
var<private> column: i32;
var<private> first_checkpoint: i32;
var<private> gradient: mat4x4f;

// Tokens past the end change nothing.
fn stage(first: i32, with_gradients: bool) {
  let b = sequence.batch;
  let t = sequence.begin + first + band;
  let key = first_key + 4 * quad;
  let exists = first + band < sequence.length;
  let keys = select(0, params.key_dim - key, exists && quad < KEYS / 4);
  let values = select(0, params.value_dim - column, exists);
  var fetched: mat4x4f;
  var gamma = Multiplier(1.0, 0);
  if keys > 0 { fetched[0] = k_load4(k_at(b, t, head, key)); }
  if keys > 0 && with_gradients { fetched[1] = q_load4(q_at(b, t, head, key)); }
  if values > 0 { fetched[2] = v_load4(v_at(b, t, head, column)); }
  if values > 0 && with_gradients { fetched[3] = grad_o_load4(grad_o_at(b, t, head, column)); }
  if exists { gamma = multiplier_of(gate_load(gate_at(b, t, head))); }
  workgroupBarrier();
  if quad < KEYS / 4 {
    tokens[band].k[quad] = first_lanes(fetched[0], keys);
    tokens[band].q[quad] = first_lanes(fetched[1], keys) * params.scale;
  }
  tokens[band].v[quad] = first_lanes(fetched[2], values);
  tokens[band].grad_o[quad] = first_lanes(fetched[3], values);
  if quad == 0 { tokens[band].gamma = gamma; }
  workgroupBarrier();
}

const INITIAL_STATE = 0;
const GRAD_FINAL_STATE = 1;
const GRAD_HISTORY = 2;

// The thread's share of one of those. `index` is a sequence, or a token of the history.
fn load_share(tensor: i32, index: i32) -> mat4x4f {
  var share: mat4x4f;
  for (var i = 0; i < 4; i++) {
    let key = first_key + 4 * band + i;
    var x = vec4f();
    if key < params.key_dim && column < params.value_dim {
      if tensor == INITIAL_STATE {
        x = initial_state_load4(initial_state_at(index, head, key, column));
      } else if tensor == GRAD_FINAL_STATE {
        x = grad_final_state_load4(grad_final_state_at(index, head, key, column));
      } else {
        x = grad_history_load4(grad_history_at(sequence.batch, index, head, key, column));
      }
    }
    share = mat4x4f(share[1], share[2], share[3], first_lanes(x, params.value_dim - column));
  }
  return share;
}

fn checkpoint_at(slot: i32, row: i32) -> i32 {
  return checkpoints_at((((first_checkpoint + slot) * 4 + row) * THREADS + own_thread) * 4);
}

fn keep(slot: i32, state: mat4x4f) {
  checkpoints_store4(checkpoint_at(slot, 0), state[0]);
  checkpoints_store4(checkpoint_at(slot, 1), state[1]);
  checkpoints_store4(checkpoint_at(slot, 2), state[2]);
  checkpoints_store4(checkpoint_at(slot, 3), state[3]);
}

fn kept(slot: i32) -> mat4x4f {
  return mat4x4f(
      checkpoints_load4(checkpoint_at(slot, 0)), checkpoints_load4(checkpoint_at(slot, 1)),
      checkpoints_load4(checkpoint_at(slot, 2)), checkpoints_load4(checkpoint_at(slot, 3)));
}

// Adds an outer product, before the decay or after it. Returns what was decayed.
fn take_step(share: ptr<function, mat4x4f>, left: vec4f, right: vec4f, gamma: Multiplier,
             adds_first: bool) -> mat4x4f {
  var found = *share;
  if adds_first { found = add_outer(found, left, right); }
  if gamma.is_less_one == 0 {
    *share = found * gamma.factor;
  } else {
    *share = weakly_decayed(found, gamma.factor);
  }
  if !adds_first { *share = add_outer(*share, left, right); }
  return found;
}

fn advance(state: ptr<function, mat4x4f>, i: i32) -> mat4x4f {
  return take_step(state, tokens[i].k[band], tokens[i].v[quad], tokens[i].gamma, decays_last());
}

// Keeps `count` states that lie `apart` rounds from each other.
fn keep_states(start: mat4x4f, first_slot: i32, count: i32, first_round: i32, apart: i32) {
  var state = start;
  keep(first_slot, state);
  for (var done = 1; done <= (count - 1) * apart; done++) {
    stage((first_round + done - 1) * ROUND, false);
    for (var i = 0; i < ROUND; i++) { advance(&state, i); }
    if done % apart == 0 { keep(first_slot + done / apart, state); }
  }
}

// Takes the gradient back over token i of the round. Returns the thread's term of that of its gate.
fn retreat(state: mat4x4f, first: i32, i: i32) -> f32 {
  if first + i >= sequence.length { return 0.0; }
  let gamma = tokens[i].gamma;
  var share = gradient;
  let found = take_step(&share, tokens[i].q[band], tokens[i].grad_o[quad], gamma, !decays_last());
  if grad_history_present() { share += load_share(GRAD_HISTORY, sequence.begin + first + i); }
  gradient = share;
  let products = state[0] * found[0] + state[1] * found[1] + state[2] * found[2] +
                 state[3] * found[3];
  let slope = select(1.0, gamma.factor + f32(gamma.is_less_one), params.gate_is_log != 0);
  return (products.x + products.y + products.z + products.w) * slope;
}

// The terms of tokens i to i + 3 of the round, given the state before the round.
fn retreat_four(start: mat4x4f, first: i32, i: i32) -> vec4f {
  var state = start;
  for (var earlier = 0; earlier < i; earlier++) { advance(&state, earlier); }
  let state0 = advance(&state, i);
  let state1 = advance(&state, i + 1);
  let state2 = advance(&state, i + 2);
  let term3 = retreat(advance(&state, i + 3), first, i + 3);
  let term2 = retreat(state2, first, i + 2);
  let term1 = retreat(state1, first, i + 1);
  return vec4f(retreat(state0, first, i), term1, term2, term3);
}

fn emit(at: i32, sum: f32) {
  var earlier = 0.0;
  if params.first_tile > 0 { earlier = terms_load(at); }
  terms_store(at, earlier + sum);
}

fn run(group: i32, thread: i32) {
  let task = params.first_task + group;
  let part = task % params.parts;
  let n = task / params.parts / params.heads;
  let tile = params.first_tile + part;
  let value_tiles = ceil_div(params.value_dim, VALUES);
  head = task / params.parts % params.heads;
  first_key = tile / value_tiles * KEYS;
  band = thread / QUADS;
  quad = thread % QUADS;
  column = tile % value_tiles * VALUES + 4 * quad;
  first_checkpoint = group * 2 * params.span;
  sequence = fetch_sequence(n);
  if first_key >= params.key_dim { return; }

  let rounds = ceil_div(sequence.length, ROUND);
  let spans = ceil_div(rounds, params.span);
  var totals: vec4f;
  gradient = load_share(GRAD_FINAL_STATE, n);
  keep_states(load_share(INITIAL_STATE, n), 0, spans, 0, params.span);
  for (var outer = spans - 1; outer >= 0; outer--) {
    let count = min(params.span, rounds - outer * params.span);
    keep_states(kept(outer), params.span, count, outer * params.span, 1);
    for (var inner = count - 1; inner >= 0; inner--) {
      let first = (outer * params.span + inner) * ROUND;
      let start = kept(params.span + inner);
      stage(first, true);
      for (var i = ROUND - 4; i >= 0; i -= 4) {
        let four = retreat_four(start, first, i);
        totals += four;
        if params.per_token == 0 { continue; }
        let sums = team_sum4(four, THREADS);
        let t = first + i + thread;
        if thread < 4 && t < sequence.length {
          emit(terms_at(part, sequence.batch, sequence.begin + t, head, 0), sums[thread]);
        }
      }
    }
  }
  if params.per_token != 0 { return; }
  let total = team_sum(totals.x + totals.y + totals.z + totals.w, THREADS);
  if thread == 0 { emit(terms_at(n * params.parts + part, 0, 0, head, 0), total); }
}
