// Zeroes the packed tokens of no sequence. A workgroup takes one head of one token.
#include "platform/webgpu/sequences.wgsl"

fn run(group: i32, thread: i32) {
  let t = group / params.heads;
  if t >= leading_gap_end() && t < trailing_gap_begin() { return; }
  for (var i = thread; i < params.depth * params.width; i += THREADS) {
    out_store(out_at(0, t, group % params.heads, i / params.width, i % params.width), 0.0);
  }
}
