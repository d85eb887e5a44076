// What both top-k shaders share: a query's scores, and a thread's best blocks so far. They add a
// dot product's terms in the same order, so they give the same bits.
#include "platform/webgpu/positions.wgsl"
#include "platform/webgpu/tiles.wgsl"

// A pass over the blocks fills this many slots. A later pass takes what ranks below them.
const PASS_SLOTS = 32;

// A rank is an integer that is larger for the better score.
const NO_RANK = 0u;
const NAN_RANK = 0xff800001u;  // One above that of +inf
const ABOVE_ALL = 0xffffffffu;

struct Query {
  row: i32,
  token: i32,
  own: Wide,
  rivals: i32,  // Blocks 0 to rivals - 1 compete.
  forced: i32,  // 1 if the own block takes the first slot.
  near: i32,    // The own block is near + beyond.
  beyond: f32,
}

struct Entry {
  rank: u32,
  block: i32,
}

var<private> query: Query;
var<private> ceiling: Entry;  // The last of the previous pass
var<private> ranks: array<vec4u, PASS_SLOTS / 4>;  // Best first. Every index is a constant.
var<private> blocks: array<vec4i, PASS_SLOTS / 4>;

fn query_at(row: i32, token: i32) -> Query {
  let place = place_of(row, token);
  if place.padding { return Query(row, token, Wide(), 0, 0, 0, 0.0); }
  let near = at_most(place.block, params.blocks);
  let rivals = select(near, near + 1, params.forces_own == 0 && near < params.blocks);
  return Query(row, token, place.block, rivals, params.forces_own, near,
               wide_to_float(wide_difference(place.block, wide(near))));
}

fn query_quad(d: i32) -> vec4f {
  return first_lanes(q_load4(q_at(query.row, query.token, d)), params.channels - d);
}

fn centroid_quad(block: i32, d: i32) -> vec4f {
  let at = centroids_at(query.row, min(block, params.blocks - 1), d);
  return first_lanes(centroids_load4(at), params.channels - d);
}

// The ranks of the four blocks from `first`, or NO_RANK if they are out of this pass.
fn rank_four(dots: vec4f, first: i32) -> vec4u {
  let four = first + vec4i(0, 1, 2, 3);
  let distances = query.beyond + vec4f(max(query.near - four, vec4i()));
  let scores = fma(vec4f(params.scale), dots, -params.penalty * log(distances + 1.0));
  if scores_present() {
    for (var i = 0; i < min(4, query.rivals - first); i++) {
      scores_store(scores_at(query.row, query.token, first + i), scores[i]);
    }
  }
  let bits = bitcast<vec4u>(scores);
  let size = bits & vec4u(0x7fffffffu);
  // -0 ties with 0.
  let of_numbers = select(size | vec4u(0x80000000u), ~bits, bits > vec4u(0x80000000u));
  let rank = select(of_numbers, vec4u(NAN_RANK), size > vec4u(0x7f800000u));
  let below = rank < vec4u(ceiling.rank) + vec4u(four > vec4i(ceiling.block));
  return select(vec4u(NO_RANK), rank, below & (four < vec4i(query.rivals)));
}

// The blocks that are no rivals, from the `first` of them.
fn store_fixed_scores(first: i32, step: i32) {
  if !scores_present() { return; }
  for (var n = query.rivals + first; n < params.blocks; n += step) {
    let is_own = query.forced != 0 && n == query.near;
    scores_store(scores_at(query.row, query.token, n), select(-infinity(), infinity(), is_own));
  }
}

fn store_index(slot: i32, index: vec2i) {
  let at = indices_at(query.row, query.token, slot, 0);
  indices_store_integer(at, index.x);
  if params.index_words == 2 { indices_store_integer(at + 1, index.y); }
}

fn store_own() {
  if query.forced == 0 || params.slots == 0 { return; }
  let narrowed = wide(at_most(query.own, 0x7fffffff));
  store_index(0, bitcast<vec2i>(select(narrowed, query.own, params.index_words == 2)));
}

fn store_entry(slot: i32, entry: Entry) {
  let unranked = select(-1, slot, params.fill_future != 0);
  let block = select(entry.block, unranked, entry.rank == NO_RANK);
  store_index(slot, vec2i(block, block >> 31u));
}

// Leaves room for `count` entries, at the end, so that the last rank is the one to reach.
fn clear_list(count: i32) {
  let taken = vec4i(PASS_SLOTS - count) - vec4i(0, 1, 2, 3);
  ranks = array(cleared(taken, 0), cleared(taken, 1), cleared(taken, 2), cleared(taken, 3),
                cleared(taken, 4), cleared(taken, 5), cleared(taken, 6), cleared(taken, 7));
}

fn cleared(taken: vec4i, i: i32) -> vec4u {
  return select(vec4u(NO_RANK), vec4u(ABOVE_ALL), taken > vec4i(4 * i));
}

fn contenders(rank: vec4u) -> u32 {
  let reaches = rank >= vec4u(max(ranks[7].w, NO_RANK + 1u));
  return dot(vec4u(reaches), vec4u(1u, 2u, 4u, 8u));
}

fn insert_into(i: i32, entry: Entry) {
  let rank = vec4u(entry.rank);
  let above = vec4u(select(ranks[max(i - 1, 0)].w, ABOVE_ALL, i == 0), ranks[i].xyz);
  let moved = select(vec4i(entry.block), vec4i(blocks[max(i - 1, 0)].w, blocks[i].xyz),
                     rank >= above);
  blocks[i] = select(blocks[i], moved, rank >= ranks[i]);
  ranks[i] = max(ranks[i], min(rank, above));
}

// Blocks come in descending order, so the newcomer wins a tie.
fn insert(entry: Entry) {
  insert_into(7, entry);
  insert_into(6, entry);
  insert_into(5, entry);
  insert_into(4, entry);
  insert_into(3, entry);
  insert_into(2, entry);
  insert_into(1, entry);
  insert_into(0, entry);
}

fn best_entry() -> Entry { return Entry(ranks[0].x, blocks[0].x); }

fn move_up(i: i32) {
  ranks[i] = vec4u(ranks[i].yzw, select(ranks[min(i + 1, 7)].x, NO_RANK, i == 7));
  blocks[i] = vec4i(blocks[i].yzw, blocks[min(i + 1, 7)].x);
}

fn drop_best() {
  move_up(0);
  move_up(1);
  move_up(2);
  move_up(3);
  move_up(4);
  move_up(5);
  move_up(6);
  move_up(7);
}
