// A tile of a matrix product in fp32: 128 lines of the left matrix with 128 of the right, on 256
// threads that keep 8 x 8 sums each. The shader defines:
//
//   fetch_left(line, column) -> vec4f     four columns; those past the end may hold anything
//   fetch_right(line, column) -> vec4f
//   emit(left, right, sums: vec4f)        four lines of the right matrix, of which the first exists
#include "platform/webgpu/tiles.wgsl"

const SIDE = 128;
const HALF = SIDE / 2;
const STEP = 16;  // Columns staged at a time

// [quad of columns][place]
var<workgroup> staged_left: array<vec4f, STEP / 4 * SIDE>;
var<workgroup> staged_right: array<vec4f, STEP / 4 * SIDE>;

// The four lines of a thread lie 16 places apart, so that neighbouring threads read neighbours.
// The quad stirs the place, so that they also write to different banks.
fn place_of(quad: i32, place: i32) -> i32 { return quad * SIDE + (place ^ (2 * quad)); }

fn left_tile(at: i32) -> mat4x4f {
  return mat4x4f(staged_left[at], staged_left[at + 16], staged_left[at + 32], staged_left[at + 48]);
}

fn right_tile(at: i32) -> mat4x4f {
  return transpose(mat4x4f(staged_right[at], staged_right[at + 16], staged_right[at + 32],
                           staged_right[at + 48]));
}

// A quad of one line in each half of each side.
fn fetch_quads(line: vec2i, lines: vec2i, column: i32) -> mat4x4f {
  var quads = mat4x4f();
  if line.x < lines.x { quads[0] = fetch_left(line.x, column); }
  if line.x + HALF < lines.x { quads[1] = fetch_left(line.x + HALF, column); }
  if line.y < lines.y { quads[2] = fetch_right(line.y, column); }
  if line.y + HALF < lines.y { quads[3] = fetch_right(line.y + HALF, column); }
  return quads;
}

// `corner` is the tile's first line and `lines` the number of all, on the left and on the right.
// The sums run over the columns [begin, end), in order; `begin` is a multiple of 4.
fn multiply(corner: vec2i, lines: vec2i, begin: i32, end: i32) {
  let down = own_thread / 16;
  let across = own_thread % 16;
  let own = corner + 4 * vec2i(down, across);
  // What this thread stages.
  let own_quad = own_thread % 4;
  let line = corner + own_thread / 4 % 16 * 4 + own_thread / 64;
  let own_place = place_of(own_quad, own_thread / 4);

  // sums_ab has half a of the left lines and half b of the right ones.
  var sums_00: mat4x4f;
  var sums_01: mat4x4f;
  var sums_10: mat4x4f;
  var sums_11: mat4x4f;
  var ahead: mat4x4f;
  // The first pass only fetches.
  for (var first = begin - STEP; first < end; first += STEP) {
    let columns = end - first - 4 * own_quad;
    staged_left[own_place] = first_lanes(ahead[0], columns);
    staged_left[own_place + HALF] = first_lanes(ahead[1], columns);
    staged_right[own_place] = first_lanes(ahead[2], columns);
    staged_right[own_place + HALF] = first_lanes(ahead[3], columns);
    if columns > STEP { ahead = fetch_quads(line, lines, first + STEP + 4 * own_quad); }
    workgroupBarrier();
    for (var quad = 0; quad < select(0, STEP / 4, first >= begin && own.x < lines.x); quad++) {
      let right_0 = right_tile(place_of(quad, across));
      let right_1 = right_tile(place_of(quad, across) + HALF);
      let left_0 = left_tile(place_of(quad, down));
      sums_00 = add_products(sums_00, right_0, left_0);
      sums_01 = add_products(sums_01, right_1, left_0);
      let left_1 = left_tile(place_of(quad, down) + HALF);
      sums_10 = add_products(sums_10, right_0, left_1);
      sums_11 = add_products(sums_11, right_1, left_1);
    }
    workgroupBarrier();
  }

  // The sums move up to be stored, since an index would move them out of the registers.
  for (var i = 0; i < select(8, 16, corner.x + HALF < lines.x); i++) {
    let at = own + vec2i(i / 8 * HALF + i % 4, i / 4 % 2 * HALF);
    if all(at < lines) { emit(at.x, at.y, sums_00[0]); }
    sums_00 = mat4x4f(sums_00[1], sums_00[2], sums_00[3], sums_01[0]);
    sums_01 = mat4x4f(sums_01[1], sums_01[2], sums_01[3], sums_10[0]);
    sums_10 = mat4x4f(sums_10[1], sums_10[2], sums_10[3], sums_11[0]);
    sums_11 = mat4x4f(sums_11[1], sums_11[2], sums_11[3], vec4f());
  }
}
