// out[part, b, i, h, j] = the sum of left[b, i, h, d] * right[b, j, h, d] over a part of d.
#include "platform/webgpu/product.wgsl"

// As in wide.h
const LOWER_OUT = 1;
const LOWER_LEFT = 2;
const UPPER_LEFT = 3;

var<private> part: i32;
var<private> b: i32;
var<private> h: i32;

fn fetch_left(i: i32, d: i32) -> vec4f { return left_load4(left_at(b, i, h, d)); }

fn fetch_right(j: i32, d: i32) -> vec4f { return right_load4(right_at(b, j, h, d)); }

fn emit(i: i32, j: i32, sums: vec4f) {
  if j + 4 <= params.width {
    out_store4(out_at(part, b, i, h, j), sums);
    return;
  }
  for (var last = j; last < params.width; last++) {
    out_store(out_at(part, b, i, h, last), sums[last - j]);
  }
}

fn run(group: i32, thread: i32) {
  let lines = vec2i(params.tokens, params.width);
  let tiles = (lines + SIDE - 1) / SIDE;
  let corner = vec2i(group % tiles.x, group / tiles.x % tiles.y) * SIDE;
  let matrix = group / tiles.x / tiles.y;
  h = matrix % params.heads;
  b = matrix / params.heads % params.batch;
  part = matrix / params.heads / params.batch;
  if params.triangle == LOWER_OUT && corner.y > corner.x { return; }
  let begin = select(part * params.share, corner.x, params.triangle == UPPER_LEFT);
  let end = select((part + 1) * params.share, corner.x + SIDE, params.triangle == LOWER_LEFT);
  multiply(corner, lines, begin, min(end, params.depth));
}
