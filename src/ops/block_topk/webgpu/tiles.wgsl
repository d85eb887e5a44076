// The top-k for many queries. A thread takes one query, and the workgroup stages 32 centroids at a
// time, nearest first, where the penalty soon leaves few to keep.
#include "ops/block_topk/webgpu/shortlist.wgsl"

const TILE = 32;
const QUADS = 8;  // Of channels, staged at a time

var<workgroup> staged: array<vec4f, TILE * QUADS>;
var<workgroup> tile_ranks: array<vec4u, TILE / 4 * THREADS>;

var<private> lower: mat4x4f;  // The dot products with the tile's blocks
var<private> upper: mat4x4f;

fn staged_four(at: i32) -> mat4x4f {
  return transpose(
      mat4x4f(staged[at], staged[at + QUADS], staged[at + 2 * QUADS], staged[at + 3 * QUADS]));
}

fn add_sixteen(dots: mat4x4f, at: i32, q: vec4f) -> mat4x4f {
  return mat4x4f(add_product(dots[0], staged_four(at), q),
                 add_product(dots[1], staged_four(at + 4 * QUADS), q),
                 add_product(dots[2], staged_four(at + 8 * QUADS), q),
                 add_product(dots[3], staged_four(at + 12 * QUADS), q));
}

fn multiply_tile(first: i32, thread: i32) {
  lower = mat4x4f();
  upper = mat4x4f();
  for (var d = 0; d < params.channels; d += 4 * QUADS) {
    let block = first + thread / QUADS;
    let own = min(d + thread % QUADS * 4, (params.channels - 1) & ~3);
    let fetched = mat4x4f(centroid_quad(block, own), centroid_quad(block + 8, own),
                          centroid_quad(block + 16, own), centroid_quad(block + 24, own));
    var ahead = query_quad(d);
    workgroupBarrier();
    staged[thread] = fetched[0];
    staged[thread + THREADS] = fetched[1];
    staged[thread + 2 * THREADS] = fetched[2];
    staged[thread + 3 * THREADS] = fetched[3];
    workgroupBarrier();
    let quads = min(QUADS, ceil_div(params.channels - d, 4));
    for (var quad = 0; quad < quads; quad++) {
      let q = ahead;
      ahead = query_quad(d + 4 * min(quad + 1, quads - 1));
      lower = add_sixteen(lower, quad, q);
      upper = add_sixteen(upper, quad + 16 * QUADS, q);
    }
  }
}

fn take_tile(first: i32, thread: i32) {
  var pending = 0u;
  for (var i = 0; i < TILE / 4; i++) {
    let rank = rank_four(lower[0], first + 4 * i);
    lower = mat4x4f(lower[1], lower[2], lower[3], upper[0]);
    upper = mat4x4f(upper[1], upper[2], upper[3], vec4f());
    tile_ranks[i * THREADS + thread] = rank;
    pending |= contenders(rank) << u32(4 * i);
  }
  while pending != 0u {
    let i = i32(firstLeadingBit(pending));
    pending ^= 1u << u32(i);
    insert(Entry(tile_ranks[i / 4 * THREADS + thread][i % 4], first + i));
  }
}

fn run(group: i32, thread: i32) {
  // The last tokens have the most blocks, and start first.
  let row = group % params.batch;
  let end = params.tokens - group / params.batch * THREADS;
  let token = end - THREADS + thread;
  let tiles = ceil_div(query_at(row, end - 1).rivals, TILE);
  query = query_at(row, max(token, 0));
  if token < 0 {
    query.rivals = 0;
  } else {
    store_own();
    store_fixed_scores(0, 1);
  }
  ceiling = Entry(ABOVE_ALL - 1u, 0);
  for (var slot = query.forced; slot == query.forced || slot < params.slots; slot += PASS_SLOTS) {
    let count = clamp(params.slots - slot, 0, PASS_SLOTS);
    clear_list(count);
    for (var tile = tiles - 1; tile >= 0; tile--) {
      multiply_tile(tile * TILE, thread);
      take_tile(tile * TILE, thread);
    }
    for (var i = count - PASS_SLOTS; i < count; i++) {
      ceiling = best_entry();
      if i >= 0 && token >= 0 { store_entry(slot + i, ceiling); }
      drop_best();
    }
  }
}
