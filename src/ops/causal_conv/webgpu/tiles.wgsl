// The outputs that need no history, for filters of up to five taps. A thread has four channels and
// TILE tokens, and loads them all before its first store.
#include "ops/causal_conv/webgpu/blocks.wgsl"
#include "ops/causal_conv/webgpu/taps.wgsl"

const TILE = 4 * BLOCKS;

fn load_residuals(batch: i32, token: i32, channel: i32) -> mat4x4f {
  var block: mat4x4f;
  for (var e = 0; e < trips(16); e += 1 + 3 * i32(WHOLE)) {
    let place = clamped_place(token, channel, e / 4, e % 4);
    let at = residual_at(batch, place.x, place.y);
    if WHOLE {
      block[e / 4] = residual_load4(at);
    } else {
      block[e / 4][e % 4] = residual_load(at);
    }
  }
  return memory_block(block);
}

fn store_outputs(s: Sequence, token: i32, channel: i32, outputs: mat4x4f) {
  var block = memory_block(outputs);
  let corner = memory_order(vec2i(token, channel));
  for (var i = 0; i < trips(4); i++) {
    var mask = wanted(token, channel, i, s.begin + vec2i(WIDTH - 1, s.length));
    if WHOLE && all(mask) {
      y_store4(y_at(s.batch, corner.x + i, corner.y), block[i]);
    } else if !WHOLE || ALONG_TOKENS {
      for (var j = 0; j < trips(4); j++) {
        if mask[j] { y_store(y_at(s.batch, corner.x + i, corner.y + j), block[i][j]); }
      }
    }
  }
}

fn run(group: i32, thread: i32) {
  let index = group * THREADS + thread;
  let quads = ceil_div(params.channels, 4);
  if index >= params.threads { return; }
  // Neighbouring threads take neighbouring memory.
  let tile = select(index / quads, index % params.tiles, ALONG_TOKENS);
  let channel = 4 * select(index % quads, index / params.tiles, ALONG_TOKENS);
  let n = sequence_of_tile(tile, TILE);
  let s = fetch_sequence(n);
  let first = (tile - first_tile(n, TILE) + s.begin / TILE) * TILE;

  var inputs: array<mat4x4f, BLOCKS + 1>;
  var residuals: array<mat4x4f, BLOCKS>;
  var ids: array<vec2i, TILE + 4>;
  for (var b = 0; b < trips(BLOCKS + 1); b++) {
    inputs[b] = load_inputs(s.batch, first + 4 * b - 4, channel);
  }
  for (var b = 0; b < trips(BLOCKS); b++) {
    residuals[b] = load_residuals(s.batch, first + 4 * b, channel);
  }
  for (var t = 0; t < trips(TILE + 4); t++) { ids[t] = id_at(s, first - s.begin + t - 4); }
  var taps: array<vec4f, WIDTH>;
  var bias: vec4f;
  for (var i = 0; i < trips(4); i++) {
    let c = min(channel + i, params.channels - 1);
    bias[i] = bias_load(bias_at(c));
    for (var j = 0; j < WIDTH; j++) { taps[j][i] = weight_load(weight_at(c, j)); }
  }

  for (var b = 0; b < BLOCKS; b++) {
    var outputs: mat4x4f;
    for (var i = 0; i < 4; i++) {
      let t = 4 * b + i + 4;
      var sum = bias;
      for (var j = 0; j < WIDTH; j++) {
        let source = t - WIDTH + 1 + j;
        let more = fma(taps[j], inputs[source / 4][source % 4], sum);
        sum = select(sum, more, all(ids[source] == ids[t]));
      }
      let y = vec4f(activated(sum.x), activated(sum.y), activated(sum.z), activated(sum.w));
      outputs[i] = select(vec4f(), y + residuals[b][i], has_output(s, ids[t]));
    }
    store_outputs(s, first + 4 * b, channel, outputs);
  }
}
