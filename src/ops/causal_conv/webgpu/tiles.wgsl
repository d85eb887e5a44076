// The outputs that need no history. `paired` is the residual, and each tile is a part.
#include "ops/causal_conv/webgpu/blocks.wgsl"

const AHEAD = 0;

fn run(group: i32, thread: i32) {
  let index = group * THREADS + thread;
  if index >= params.threads { return; }
  let tile = find_part(index);
  let n = sequence_of_tile(tile, TILE);
  let s = fetch_sequence(n);
  let first = first_token(s, n, tile);
  load_window(s, first);
  load_filter();
  for (var b = 0; b < BLOCKS; b++) {
    var outputs: mat4x4f;
    for (var i = 0; i < 4; i++) {
      let t = 4 * b + i + 4;
      let sum = sum_at(t);
      let y = vec4f(activated(sum.x), activated(sum.y), activated(sum.z), activated(sum.w));
      outputs[i] = select(vec4f(), y + pairs[b][i], has_output(s, ids[t]));
    }
    store_block(false, s, first + 4 * b, outputs);
  }
}
