// The recurrence, token by token. With S already decayed, one pass serves both of its reads:
//
//     u = beta (write v - S^T (erase k))      o = S^T q + (q . k) u      S <- S + k u^T
//
// It works in rounds: each team prepares one token in workgroup memory, then all step through those
// tokens while the next round's loads are in flight. A token's arithmetic does not depend on its
// place in a round, so the bits are the same wherever a sequence is split.
#include "ops/delta_rule/webgpu/gates.wgsl"
#include "ops/delta_rule/webgpu/state.wgsl"

// The inputs of the team's token: the thread's own keys, and the columns of team number `lane`.
struct Fetched {
  q: array<vec4f, RUNS>,
  k: array<vec4f, RUNS>,
  g: array<vec4f, RUNS>,
  erase: array<vec4f, RUNS>,
  head_g: f32,
  v: vec4f,
  beta: vec4f,
  write: vec4f,
  value_decay: vec4f,
}

var<private> fetched: Fetched;

const ROUND_QUADS = ROUND * KEY_QUADS;
var<workgroup> queries: array<vec4f, ROUND_QUADS>;
var<workgroup> keys: array<vec4f, ROUND_QUADS>;
var<workgroup> decays: array<vec4f, max(1, i32(CHANNEL_DECAY) * ROUND_QUADS)>;
var<workgroup> erasers: array<vec4f, max(1, i32(ERASES) * ROUND_QUADS)>;
var<workgroup> scalars: array<vec2f, ROUND>;  // q . k, and the head's decay
var<workgroup> written: array<vec4f, ROUND * TEAMS>;
var<workgroup> betas: array<vec4f, ROUND * TEAMS>;
var<workgroup> value_decays: array<vec4f, ROUND * TEAMS>;

fn key_head() -> i32 {
  return select(own.head / params.members, own.head % params.key_heads, params.tiled_heads != 0);
}

// Indices are clamped, not tested, so that no load waits for another.
fn fetch_round(s: Sequence, first: i32) {
  if first >= span_end(s) { return; }
  let b = s.batch;
  let t = s.begin + min(first + own.team, s.length - 1);
  let h = own.head;
  for (var run = 0; run < trips(RUNS); run++) {
    if WHOLE {
      let c = min(first_key(run), params.key_dim - 4);
      fetched.q[run] = q_load4(q_at(b, t, key_head(), c));
      fetched.k[run] = k_load4(k_at(b, t, key_head(), c));
    }
    for (var i = 0; i < trips(4); i++) {
      let c = min(first_key(run) + i, params.key_dim - 1);
      if !WHOLE {
        fetched.q[run][i] = q_load(q_at(b, t, key_head(), c));
        fetched.k[run][i] = k_load(k_at(b, t, key_head(), c));
      }
      if CHANNEL_DECAY { fetched.g[run][i] = g_load(g_at(b, t, h, c)); }
      if ERASES { fetched.erase[run][i] = erase_load(erase_at(b, t, h, c)); }
    }
  }
  if !CHANNEL_DECAY { fetched.head_g = g_load(g_at(b, t, h, 0)); }
  let column = own.first_column + 4 * (own.lane % TEAMS);
  if WHOLE { fetched.v = v_load4(v_at(b, t, h, min(column, params.value_dim - 4))); }
  for (var j = 0; j < trips(4); j++) {
    let c = min(column + j, params.value_dim - 1);
    if !WHOLE { fetched.v[j] = v_load(v_at(b, t, h, c)); }
    fetched.beta[j] = beta_load(beta_at(b, t, h, c));
    fetched.write[j] = write_load(write_at(b, t, h, c));
    fetched.value_decay[j] = value_decay_load(value_decay_at(b, t, h, c));
  }
}

fn within_keys(run: i32, x: vec4f) -> vec4f {
  return select(vec4f(), x, first_key(run) + vec4i(0, 1, 2, 3) < vec4i(params.key_dim));
}

fn quad_of(token: i32, run: i32) -> i32 { return token * KEY_QUADS + run * KEY_LANES + own.lane; }

fn prepare_keys(q_factor: f32, k_factor: f32) {
  for (var run = 0; run < trips(RUNS); run++) {
    let at = quad_of(own.team, run);
    let key = k_factor * fetched.k[run];
    queries[at] = q_factor * fetched.q[run];
    keys[at] = key;
    if ERASES {
      erasers[at] = within_keys(run, key * gate_factors(erase_present(), fetched.erase[run], true));
    }
    if CHANNEL_DECAY {
      var decay: vec4f;
      for (var i = 0; i < trips(4); i++) {
        let c = min(first_key(run) + i, params.key_dim - 1);
        decay[i] = decay_factor(fetched.g[run][i], own.head, c);
      }
      decays[at] = decay;
    }
  }
}

fn prepare_values() {
  let at = own.team * TEAMS + own.lane;
  written[at] = fetched.v * gate_factors(write_present(), fetched.write, false);
  betas[at] = gate_factors(beta_present(), fetched.beta, true);
  if value_decay_present() {
    let g = fetched.value_decay;
    value_decays[at] =
        vec4f(exp_of_decay(g.x), exp_of_decay(g.y), exp_of_decay(g.z), exp_of_decay(g.w));
  }
}

// Prepares the round that was fetched, which starts at token `first`, and fetches the next.
fn start_round(s: Sequence, first: i32) {
  var sums = vec4f();  // q . q, k . k, q . k
  for (var run = 0; run < RUNS; run++) {
    let q = within_keys(run, fetched.q[run]);
    let k = within_keys(run, fetched.k[run]);
    fetched.q[run] = q;
    fetched.k[run] = k;
    sums += vec4f(dot(q, q), dot(k, k), dot(q, k), 0.0);
  }
  sums = team_sum4(sums, KEY_LANES);
  let factors = vec2f(params.scale, 1.0) *
                select(vec2f(1.0), inverseSqrt(sums.xy + params.norm_eps), params.normalize != 0);
  workgroupBarrier();
  if own.team < min(ROUND, s.length - first) {
    prepare_keys(factors.x, factors.y);
    if own.lane < TEAMS { prepare_values(); }
    var decay = 1.0;
    if !CHANNEL_DECAY { decay = decay_factor(fetched.head_g, own.head, 0); }
    if own.lane == 0 { scalars[own.team] = vec2f(sums.z * factors.x * factors.y, decay); }
  }
  fetch_round(s, first + ROUND);
  workgroupBarrier();
}

fn decay_of(token: i32, run: i32) -> vec4f {
  if CHANNEL_DECAY { return decays[quad_of(token, run)]; }
  return vec4f(scalars[token].y);
}

fn store_output(s: Sequence, t: i32, values: vec4f) {
  let column = team_column() + own.lane;
  if own.lane >= 4 / POOL_STEP || column >= params.value_dim { return; }
  let at = o_at(s.batch, s.begin + t, own.head, column);
  if WHOLE { o_store4(at, values); } else { o_store(at, values[own.lane]); }
}

// Takes the sequence's token t, which is in the current round, and returns u.
fn take_token(s: Sequence, t: i32) -> vec4f {
  let token = t & (ROUND - 1);
  let columns = token * TEAMS + own.team;
  if value_decay_present() {
    for (var run = 0; run < RUNS; run++) {
      for (var i = 0; i < 4; i++) { state[run][i] *= value_decays[columns]; }
    }
  }
  var own_keys: array<vec4f, RUNS>;
  var erased = vec4f();
  var recalled = vec4f();
  for (var run = 0; run < RUNS; run++) {
    let at = quad_of(token, run);
    own_keys[run] = keys[at];
    var eraser = own_keys[run];
    if ERASES { eraser = erasers[at]; }
    decay_block(run, decay_of(token, run));
    erased = read_block(run, eraser, erased);
    recalled = read_block(run, queries[at], recalled);
  }
  let update = betas[columns] * (written[columns] - team_sum4(erased, KEY_LANES));
  let output = fma(vec4f(scalars[token].x), update, team_sum4(recalled, KEY_LANES));
  for (var run = 0; run < RUNS; run++) { write_block(run, own_keys[run], update); }
  store_output(s, t, output);
  return update;
}
