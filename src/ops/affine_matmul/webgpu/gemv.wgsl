// The product for a few tokens, which is bound by reading the weights. A team of 32 threads takes
// four rows and TOKENS tokens, 1 or 4. In each pass, a thread takes 32 columns.
#include "platform/webgpu/tiles.wgsl"
#include "ops/affine_matmul/webgpu/codes.wgsl"

const LANES = 32;
const PASS_QUADS = 8 * LANES;
// Codes count from here, or the sums of scaled codes and of biases could each dwarf the result.
const MIDDLE = (1u << u32(BITS)) / 2u;

var<workgroup> staged: array<vec4f, TOKENS * PASS_QUADS>;

var<private> sums: mat4x4f;    // [token][row]
var<private> x_sums: mat4x4f;  // [token]: its lanes add up to the sum of x over a unit.

// 32 codes of a row.
struct Unit {
  words: array<u32, 9>,
  scale: f32,
  bias: f32,
}

// Where a pass keeps a quad of x. Neighbours meet different banks, in writing and reading.
fn place_of(quad: i32) -> i32 { return select(quad, quad ^ ((quad >> 3u) & 7), BITS != 0); }

fn stage(first_token: i32, first_column: i32, i: i32) {
  let token = first_token + i / PASS_QUADS;
  let column = first_column + 4 * (i % PASS_QUADS);
  var quad: vec4f;
  if token < params.tokens && column < params.depth { quad = x_load4(x_at(token, column)); }
  staged[place_of(i)] = first_lanes(quad, params.depth - column);
}

fn add_token(token: i32, tile: mat4x4f, at: i32) {
  let x = staged[at + token * PASS_QUADS];
  sums[token] = add_product(sums[token], tile, x);
  x_sums[token] += x;
}

// weights[i] is of row i.
fn add_quad(weights: mat4x4f, quad: i32) {
  let tile = transpose(weights);
  let at = place_of(quad);
  add_token(0, tile, at);
  if TOKENS == 1 { return; }
  add_token(1, tile, at);
  add_token(2, tile, at);
  add_token(3, tile, at);
}

fn dense_quad(rows: vec4i, column: i32) -> mat4x4f {
  if column >= params.depth { return mat4x4f(); }
  return mat4x4f(weight_load4(weight_at(rows.x, column)), weight_load4(weight_at(rows.y, column)),
                 weight_load4(weight_at(rows.z, column)), weight_load4(weight_at(rows.w, column)));
}

fn add_dense_half(rows: vec4i, first_column: i32, quad: i32) {
  let column = first_column + 4 * quad;
  let a = dense_quad(rows, column);
  let b = dense_quad(rows, column + 4 * LANES);
  let c = dense_quad(rows, column + 8 * LANES);
  let d = dense_quad(rows, column + 12 * LANES);
  add_quad(a, quad);
  add_quad(b, quad + LANES);
  add_quad(c, quad + 2 * LANES);
  add_quad(d, quad + 3 * LANES);
}

fn word_of(row: i32, first: i32, i: i32) -> u32 {
  if i >= BITS { return 0u; }
  return weight_word(weight_at(row, first + i));
}

fn fetch_unit(row: i32, column: i32) -> Unit {
  let first = (column >> 5u) * BITS;
  let group = column >> u32(params.group_shift);
  var low: vec4u;
  var high: vec4u;
  if BITS % 4 == 0 {
    low = weight_word4(weight_at(row, first));
    if BITS == 8 { high = weight_word4(weight_at(row, first + 4)); }
  } else {
    low = vec4u(word_of(row, first, 0), word_of(row, first, 1), word_of(row, first, 2),
                word_of(row, first, 3));
    high = vec4u(word_of(row, first, 4), word_of(row, first, 5), 0u, 0u);
  }
  return Unit(array(low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w, 0u),
              scales_load(scales_at(row, group)), biases_load(biases_at(row, group)));
}

// Every index here is a constant once this is inlined.
fn unit_quad(unit: Unit, quad: u32) -> vec4f {
  let bit = 4u * quad * u32(BITS);
  let high = select(0u, unit.words[bit / 32u + 1u], bit % 32u + 4u * u32(BITS) > 32u);
  let field = field_of(unit.words[bit / 32u], high, bit % 32u);
  return codes_of(field, u32(BITS), MIDDLE);
}

fn add_codes(units: array<Unit, 4>, lane: i32, quad: u32) {
  add_quad(mat4x4f(unit_quad(units[0], quad), unit_quad(units[1], quad), unit_quad(units[2], quad),
                   unit_quad(units[3], quad)),
           8 * lane + i32(quad));
}

// A unit's scale and bias are applied to its sums, not to each code.
fn add_units(units: array<Unit, 4>, lane: i32) {
  let earlier = sums;
  sums = mat4x4f();
  x_sums = mat4x4f();
  add_codes(units, lane, 0u);
  add_codes(units, lane, 1u);
  add_codes(units, lane, 2u);
  add_codes(units, lane, 3u);
  add_codes(units, lane, 4u);
  add_codes(units, lane, 5u);
  add_codes(units, lane, 6u);
  add_codes(units, lane, 7u);
  let scales = vec4f(units[0].scale, units[1].scale, units[2].scale, units[3].scale);
  let biases = fma(scales, vec4f(f32(MIDDLE)),
                   vec4f(units[0].bias, units[1].bias, units[2].bias, units[3].bias));
  let x = transpose(x_sums);
  let biased = add_outer(earlier, x[0] + x[1] + x[2] + x[3], biases);
  sums = mat4x4f(fma(sums[0], scales, biased[0]), fma(sums[1], scales, biased[1]),
                 fma(sums[2], scales, biased[2]), fma(sums[3], scales, biased[3]));
}

fn run(group: i32, thread: i32) {
  // Workgroups that read the same weights run together.
  let token_tiles = ceil_div(params.tokens, TOKENS);
  let first_token = group % token_tiles * TOKENS;
  let first_row = (group / token_tiles * (THREADS / LANES) + thread / LANES) * 4;
  let rows = min(first_row + vec4i(0, 1, 2, 3), vec4i(params.rows - 1));
  let lane = thread % LANES;

  for (var first = 0; first < params.depth; first += 4 * PASS_QUADS) {
    let column = first + 32 * lane;
    let has_unit = BITS != 0 && column < params.depth;
    var units: array<Unit, 4>;
    if has_unit {
      units = array(fetch_unit(rows.x, column), fetch_unit(rows.y, column),
                    fetch_unit(rows.z, column), fetch_unit(rows.w, column));
    }
    for (var i = thread; i < TOKENS * PASS_QUADS; i += 2 * THREADS) {
      stage(first_token, first, i);
      stage(first_token, first, i + THREADS);
    }
    workgroupBarrier();
    if BITS == 0 {
      for (var quad = lane; quad < PASS_QUADS; quad += 4 * LANES) {
        add_dense_half(rows, first, quad);
      }
    } else if has_unit {
      add_units(units, lane);
    }
    workgroupBarrier();
  }

  for (var token = first_token; token < min(first_token + TOKENS, params.tokens); token++) {
    let total = team_sum4(sums[0], LANES);
    sums = mat4x4f(sums[1], sums[2], sums[3], total);
    if lane < 4 && first_row + lane < params.rows {
      y_store(y_at(token, first_row + lane), total[lane]);
    }
  }
}
