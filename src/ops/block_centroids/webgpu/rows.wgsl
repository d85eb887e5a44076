// The centroids, shared out as in ../walk.h. A thread adds up four channels of one block, in order.
#include "platform/webgpu/positions.wgsl"

const FLAG_BAD_LENGTHS = 1;
const FAR = 1 << 30;  // Past any call's tokens

var<private> sums: vec4f;
var<private> most: vec4f;
var<private> largest_bits: vec4u;  // They show a NaN, which max() may drop.

fn raise(keys: vec4f) {
  most = max(most, keys);
  largest_bits = max(largest_bits, bitcast<vec4u>(keys) & vec4u(0x7fffffffu));
}

fn add(keys: vec4f) {
  sums += keys;
  raise(keys);
}

fn four_tokens(row: i32, t: i32, d: i32) -> mat4x4f {
  return mat4x4f(keys_load4(keys_at(row, t, d)), keys_load4(keys_at(row, t + 1, d)),
                 keys_load4(keys_at(row, t + 2, d)), keys_load4(keys_at(row, t + 3, d)));
}

fn add_four(keys: mat4x4f) {
  add(keys[0]);
  add(keys[1]);
  add(keys[2]);
  add(keys[3]);
}

fn add_tokens(row: i32, begin: i32, end: i32, d: i32) {
  var t = begin;
  for (; t + 8 <= end; t += 8) {
    let earlier = four_tokens(row, t, d);
    let later = four_tokens(row, t + 4, d);
    add_four(earlier);
    add_four(later);
  }
  for (; t < end; t++) { add(keys_load4(keys_at(row, t, d))); }
}

// The call's tokens in block `index` of those that it meets. The first has `room` for more.
fn run_segment(row: i32, d: i32, place: Place, room: i32, index: i32, is_last: bool) {
  let size = at_most(block_size(), FAR);
  let begin = select(room + (index - 1) * size, 0, index == 0);
  let length = min(select(size, room, index == 0), params.tokens - begin);
  let complete = length == select(size, room, index == 0);
  let before = select(0.0, wide_to_float(place.before), index == 0);
  sums = vec4f();
  most = vec4f(-infinity());
  largest_bits = vec4u();
  if before > 0.0 {
    sums = initial_state_load4(initial_state_at(row, 0, d));
    raise(initial_state_load4(initial_state_at(row, 1, d)));
  }
  add_tokens(row, begin, begin + length, d);

  let nans = largest_bits > vec4u(0x7f800000u);
  let maximum = select(most, bitcast<vec4f>(largest_bits), nans);
  let pads = params.pad_zeros != 0 && !complete;
  let count = select(before + f32(length), wide_to_float(block_size()), pads);
  // A NaN is in the sum too.
  let centroid = sums / count * 0.5 + select(most, max(most, vec4f()), pads) * 0.5;
  let open = !complete && (length > 0 || before > 0.0);
  for (var i = 0; i < min(4, params.channels - d); i++) {
    if length > 0 {
      centroids_store(centroids_at(row, i32(place.block.x) + index, d + i), centroid[i]);
    }
    if is_last {
      final_state_store(final_state_at(row, 0, d + i), select(0.0, sums[i], open));
      final_state_store(final_state_at(row, 1, d + i), select(0.0, maximum[i], open));
    }
  }
}

fn run(group: i32, thread: i32) {
  let quads = ceil_div(params.channels, 4);
  let task = (group * THREADS + thread) / quads;
  let d = (group * THREADS + thread) % quads * 4;
  let row = task / params.jobs;
  let job = task % params.jobs;
  if row >= params.batch { return; }
  let place = place_of(row, 0);
  if place.padding { return; }
  let room = at_most(wide_difference(block_size(), place.before), FAR);
  let last = select(0, (params.tokens - room - 1) / at_most(block_size(), FAR) + 1,
                    params.tokens > room);
  if params.tokens > 0 && at_most(place.block, params.blocks) >= params.blocks - last {
    // Not atomic, as all that write here add the same bit.
    let at = error_flag_at(0);
    if job == 0 && d == 0 {
      error_flag_store_integer(at, error_flag_integer(at) | FLAG_BAD_LENGTHS);
    }
    return;
  }
  // The state may be updated in place, so the job that reads it also takes the last segment.
  let chained = params.in_place != 0 && any(place.before != Wide()) && last > 0;
  if job > last || (chained && job == last) { return; }
  for (var turn = 0; turn <= i32(chained && job == 0); turn++) {
    let index = job + turn * last;
    run_segment(row, d, place, room, index, index == last);
  }
}
