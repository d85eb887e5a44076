// The gradients at the tokens that need no history, less the final state's. `paired` is grad_y,
// and the results are grad_x and grad_residual. A part takes every params.parts-th tile, and adds
// up its share of the filter's gradient in `sums`.
#include "ops/causal_conv/webgpu/blocks.wgsl"

const AHEAD = 1;

var<private> tap_sums: array<vec4f, WIDTH>;
var<private> bias_sum: vec4f;

fn run_tile(tile: i32) {
  let n = sequence_of_tile(tile, TILE);
  let s = fetch_sequence(n);
  let first = first_token(s, n, tile);
  load_window(s, first);
  var grads = array<mat4x4f, WINDOW>();
  for (var t = 4; t < 4 + TILE + WIDTH - 1; t++) {
    let time = first - s.begin + t - 4;
    let counts = time >= WIDTH - 1 && time < s.length && has_output(s, ids[t]);
    let own = t < 4 + TILE;
    let sum = sum_at(t);
    let grad_y = pairs[t / 4 - 1][t % 4];
    let grad = vec4f(through_activation(sum.x, grad_y.x), through_activation(sum.y, grad_y.y),
                     through_activation(sum.z, grad_y.z), through_activation(sum.w, grad_y.w));
    if counts && own { bias_sum += grad; }
    for (var j = 0; j < WIDTH; j++) {
      let source = t - WIDTH + 1 + j;
      if counts && all(ids[source] == ids[t]) {
        grads[source / 4][source % 4] = fma(taps[j], grad, grads[source / 4][source % 4]);
        if own { tap_sums[j] = fma(inputs[source / 4][source % 4], grad, tap_sums[j]); }
      }
    }
  }
  for (var b = 0; b < BLOCKS; b++) {
    store_block(false, s, first + 4 * b, grads[b + 1]);
    if second_result_present() {
      var used = pairs[b];
      for (var i = 0; i < 4; i++) {
        used[i] = select(vec4f(), used[i], has_output(s, ids[4 * b + i + 4]));
      }
      store_block(true, s, first + 4 * b, used);
    }
  }
}

fn run(group: i32, thread: i32) {
  let index = group * THREADS + thread;
  if index >= params.threads { return; }
  let part = find_part(index);
  load_filter();
  for (var tile = part; tile < params.tiles; tile += params.parts) { run_tile(tile); }
  for (var i = 0; i < trips(4); i++) {
    if channel + i < params.channels {
      for (var j = 0; j < WIDTH; j++) { sums_store(sums_at(part, j, channel + i), tap_sums[j][i]); }
      sums_store(sums_at(part, WIDTH, channel + i), bias_sum[i]);
    }
  }
}
