// The recurrence, token by token. With S already decayed, one pass serves both of its reads:
//
//     u = beta (write v - S^T (erase k))      o = S^T q + (q . k) u      S <- S + k u^T
//
// It works in rounds: each team prepares one token in workgroup memory, then all step through those
// tokens while the next round's loads are in flight. A token's arithmetic does not depend on its
// place in a round, so the bits are the same wherever a sequence is split.
//
// DIRECT is for decode, whose time goes to moving the state. A round is then one token, which every
// team prepares for itself in registers, so that more workgroups fit a GPU.
#include "ops/delta_rule/webgpu/gates.wgsl"
#include "ops/delta_rule/webgpu/state.wgsl"

// The inputs of the team's token, and then their terms. They are of the thread's own keys, and of
// the columns of team number `lane` or, with DIRECT, of its own.
struct Fetched {
  q: array<vec4f, RUNS>,
  k: array<vec4f, RUNS>,
  g: array<vec4f, RUNS>,
  erase: array<vec4f, RUNS>,
  head_g: f32,
  qk: f32,
  v: vec4f,
  beta: vec4f,
  write: vec4f,
  value_decay: vec4f,
}

var<private> fetched: Fetched;

const ROUND_QUADS = max(1, i32(!DIRECT) * ROUND * KEY_QUADS);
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
  let t = s.begin + select(min(first + own.team, s.length - 1), first, DIRECT);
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
  let column = own.first_column + 4 * select(own.lane % TEAMS, own.team, DIRECT);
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
  if EXACT { return x; }
  return select(vec4f(), x, first_key(run) + vec4i(0, 1, 2, 3) < vec4i(params.key_dim));
}

fn quad_of(token: i32, run: i32) -> i32 { return token * KEY_QUADS + run * KEY_LANES + own.lane; }

fn exp_of_decays(g: vec4f) -> vec4f {
  return vec4f(exp_of_decay(g.x), exp_of_decay(g.y), exp_of_decay(g.z), exp_of_decay(g.w));
}

// Gives what q and k are multiplied by, and then their dot product.
fn measure_keys() -> vec3f {
  var sums = vec4f();
  for (var run = 0; run < RUNS; run++) {
    let q = within_keys(run, fetched.q[run]);
    let k = within_keys(run, fetched.k[run]);
    fetched.q[run] = q;
    fetched.k[run] = k;
    sums += vec4f(dot(q, q), dot(k, k), dot(q, k), 0.0);
  }
  sums = lane_sum(sums);
  let factors = vec2f(params.scale, 1.0) *
                select(vec2f(1.0), inverseSqrt(sums.xy + params.qk_eps), params.normalize != 0);
  return vec3f(factors, sums.z * factors.x * factors.y);
}

fn prepare_keys(measures: vec3f) {
  fetched.qk = measures.z;
  if !CHANNEL_DECAY { fetched.head_g = decay_factor(fetched.head_g, own.head, 0); }
  for (var run = 0; run < trips(RUNS); run++) {
    fetched.q[run] *= measures.x;
    fetched.k[run] *= measures.y;
    if ERASES {
      let gate = gate_factors(erase_present(), fetched.erase[run], true);
      fetched.erase[run] = within_keys(run, fetched.k[run] * gate);
    }
    if CHANNEL_DECAY {
      for (var i = 0; i < trips(4); i++) {
        let c = min(first_key(run) + i, params.key_dim - 1);
        fetched.g[run][i] = decay_factor(fetched.g[run][i], own.head, c);
      }
    }
  }
}

fn prepare_values() {
  fetched.v *= gate_factors(write_present(), fetched.write, false);
  fetched.beta = gate_factors(beta_present(), fetched.beta, true);
  if value_decay_present() { fetched.value_decay = exp_of_decays(fetched.value_decay); }
}

fn share_terms() {
  for (var run = 0; run < trips(RUNS); run++) {
    let at = quad_of(own.team, run);
    queries[at] = fetched.q[run];
    keys[at] = fetched.k[run];
    if ERASES { erasers[at] = fetched.erase[run]; }
    if CHANNEL_DECAY { decays[at] = fetched.g[run]; }
  }
  if own.lane == 0 { scalars[own.team] = vec2f(fetched.qk, fetched.head_g); }
  if own.lane >= TEAMS { return; }
  let at = own.team * TEAMS + own.lane;
  written[at] = fetched.v;
  betas[at] = fetched.beta;
  if value_decay_present() { value_decays[at] = fetched.value_decay; }
}

// Prepares the round that starts at token `first`. The span's first has been fetched.
fn start_round(s: Sequence, first: i32) {
  if DIRECT && first > span_begin() { fetch_round(s, first); }
  let measures = measure_keys();
  if !DIRECT { workgroupBarrier(); }
  if DIRECT || own.team < min(ROUND, s.length - first) {
    prepare_keys(measures);
    prepare_values();
    if !DIRECT { share_terms(); }
  }
  if DIRECT { return; }
  fetch_round(s, first + ROUND);
  workgroupBarrier();
}

struct KeyTerms {
  query: vec4f,
  key: vec4f,
  eraser: vec4f,
  decay: vec4f,
}

// Of the sequence's token t, which is in the current round.
fn key_terms(t: i32, run: i32) -> KeyTerms {
  if DIRECT {
    return KeyTerms(fetched.q[run], fetched.k[run],
                    select(fetched.k[run], fetched.erase[run], ERASES),
                    select(vec4f(fetched.head_g), fetched.g[run], CHANNEL_DECAY));
  }
  let token = t & (ROUND - 1);
  let at = quad_of(token, run);
  let key = keys[at];
  var terms = KeyTerms(queries[at], key, key, vec4f(scalars[token].y));
  if ERASES { terms.eraser = erasers[at]; }
  if CHANNEL_DECAY { terms.decay = decays[at]; }
  return terms;
}

struct ValueTerms {
  written: vec4f,
  beta: vec4f,
  decay: vec4f,
  qk: f32,
}

fn value_terms(t: i32) -> ValueTerms {
  if DIRECT { return ValueTerms(fetched.v, fetched.beta, fetched.value_decay, fetched.qk); }
  let token = t & (ROUND - 1);
  let at = token * TEAMS + own.team;
  return ValueTerms(written[at], betas[at], value_decays[at], scalars[token].x);
}

fn store_output(s: Sequence, t: i32, values: vec4f) {
  let column = team_column() + own.lane;
  if own.lane >= 4 / POOL_STEP || column >= params.value_dim { return; }
  let at = o_at(s.batch, s.begin + t, own.head, column);
  if WHOLE { o_store4(at, values); } else { o_store(at, values[own.lane]); }
}

// Returns u.
fn take_token(s: Sequence, t: i32) -> vec4f {
  let values = value_terms(t);
  if value_decay_present() {
    for (var run = 0; run < RUNS; run++) {
      for (var i = 0; i < 4; i++) { state[run][i] *= values.decay; }
    }
  }
  var own_keys: array<vec4f, RUNS>;
  var erased = vec4f();
  var recalled = vec4f();
  for (var run = 0; run < RUNS; run++) {
    let terms = key_terms(t, run);
    own_keys[run] = terms.key;
    decay_block(run, terms.decay);
    erased = read_block(run, terms.eraser, erased);
    recalled = read_block(run, terms.query, recalled);
  }
  let update = values.beta * (values.written - lane_sum(erased));
  let output = fma(vec4f(values.qk), update, lane_sum(recalled));
  for (var run = 0; run < RUNS; run++) { write_block(run, own_keys[run], update); }
  store_output(s, t, output);
  return update;
}
