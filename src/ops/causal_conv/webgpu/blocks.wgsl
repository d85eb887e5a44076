// What the tiled shaders of both passes share. They read `x` and `paired`, and write `result` and
// `second_result` at the tokens that need no history. A thread has four channels.
//
// A block is four tokens of those, as [token][channel]. It starts at a multiple of 4 of the row's
// tokens, wherever a sequence does, so that either layout moves as vectors. With ALONG_TOKENS, the
// tensors' last axis is that of the tokens. WHOLE says that 4 divides the size of the last axis.
#include "ops/causal_conv/webgpu/taps.wgsl"
#include "platform/webgpu/rolled.wgsl"

const TILE = 4 * BLOCKS;

var<private> channel: i32;  // The first
var<private> taps: array<vec4f, WIDTH>;
var<private> bias: vec4f;

// Finds the thread's channels, and returns its number among the params.parts threads that have
// them. Neighbouring threads take neighbouring memory.
fn find_part(index: i32) -> i32 {
  let quads = ceil_div(params.channels, 4);
  channel = 4 * select(index % quads, index / params.parts, ALONG_TOKENS);
  return select(index / quads, index % params.parts, ALONG_TOKENS);
}

fn load_filter() {
  for (var i = 0; i < trips(4); i++) {
    let c = min(channel + i, params.channels - 1);
    bias[i] = bias_load(bias_at(c));
    for (var j = 0; j < WIDTH; j++) { taps[j][i] = weight_load(weight_at(c, j)); }
  }
}

// The first token in its row of a tile of sequence n.
fn first_token(s: Sequence, n: i32, tile: i32) -> i32 {
  return (tile - first_tile(n, TILE) + s.begin / TILE) * TILE;
}

fn memory_order(pair: vec2i) -> vec2i { return select(pair, pair.yx, ALONG_TOKENS); }

fn memory_block(block: mat4x4f) -> mat4x4f {
  if ALONG_TOKENS { return transpose(block); }
  return block;
}

// Indices are moved into the tensor, not tested, so that no load waits for another.
fn load_block(paired: bool, batch: i32, token: i32) -> mat4x4f {
  let sizes = memory_order(vec2i(params.sequence_tokens, params.channels));
  let last = sizes - vec2i(1, 1 + 3 * i32(WHOLE));
  var block: mat4x4f;
  for (var e = 0; e < trips(16); e += 1 + 3 * i32(WHOLE)) {
    let place = clamp(memory_order(vec2i(token, channel)) + vec2i(e / 4, e % 4), vec2i(), last);
    if paired {
      let at = paired_at(batch, place.x, place.y);
      if WHOLE { block[e / 4] = paired_load4(at); } else { block[e / 4][e % 4] = paired_load(at); }
    } else {
      let at = x_at(batch, place.x, place.y);
      if WHOLE { block[e / 4] = x_load4(at); } else { block[e / 4][e % 4] = x_load(at); }
    }
  }
  return memory_block(block);
}

fn store_vector(second: bool, batch: i32, place: vec2i, values: vec4f) {
  if second {
    second_result_store4(second_result_at(batch, place.x, place.y), values);
  } else {
    result_store4(result_at(batch, place.x, place.y), values);
  }
}

fn store_element(second: bool, batch: i32, place: vec2i, value: f32) {
  if second {
    second_result_store(second_result_at(batch, place.x, place.y), value);
  } else {
    result_store(result_at(batch, place.x, place.y), value);
  }
}

fn store_block(second: bool, s: Sequence, token: i32, values: mat4x4f) {
  var block = memory_block(values);
  let corner = memory_order(vec2i(token, channel));
  let steps = vec4i(0, 1, 2, 3);
  for (var i = 0; i < trips(4); i++) {
    let t = token - s.begin + select(vec4i(i), steps, ALONG_TOKENS);
    let c = channel + select(steps, vec4i(i), ALONG_TOKENS);
    var wanted = (t >= vec4i(WIDTH - 1)) & (t < vec4i(s.length)) & (c < vec4i(params.channels));
    if WHOLE && all(wanted) {
      store_vector(second, s.batch, corner + vec2i(i, 0), block[i]);
    } else if !WHOLE || ALONG_TOKENS {
      for (var j = 0; j < trips(4); j++) {
        if wanted[j] { store_element(second, s.batch, corner + vec2i(i, j), block[i][j]); }
      }
    }
  }
}

// The window starts a block before the tile, and ends AHEAD blocks after it.
const WINDOW = 1 + BLOCKS + AHEAD;
var<private> inputs: array<mat4x4f, WINDOW>;
var<private> pairs: array<mat4x4f, WINDOW - 1>;  // From the tile's start
var<private> ids: array<vec2i, 4 * WINDOW>;

fn load_window(s: Sequence, first: i32) {
  for (var b = 0; b < trips(WINDOW); b++) {
    inputs[b] = load_block(false, s.batch, first + 4 * b - 4);
  }
  for (var b = 0; b < trips(WINDOW - 1); b++) {
    pairs[b] = load_block(true, s.batch, first + 4 * b);
  }
  for (var t = 0; t < trips(4 * WINDOW); t++) { ids[t] = id_at(s, first - s.begin + t - 4); }
}

// What the activation is applied to, at the window's token t.
fn sum_at(t: i32) -> vec4f {
  var sum = bias;
  for (var j = 0; j < WIDTH; j++) {
    let source = t - WIDTH + 1 + j;
    let more = fma(taps[j], inputs[source / 4][source % 4], sum);
    sum = select(sum, more, all(ids[source] == ids[t]));
  }
  return sum;
}
