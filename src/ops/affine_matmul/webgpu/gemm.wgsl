// The product for many tokens, in every format and layout.
#include "platform/webgpu/product.wgsl"
#include "ops/affine_matmul/webgpu/codes.wgsl"

fn fetch_left(token: i32, column: i32) -> vec4f { return x_load4(x_at(token, column)); }

fn fetch_right(row: i32, column: i32) -> vec4f {
  if !QUANTISED { return weight_load4(weight_at(row, column)); }
  let bit = (column & 31) * params.bits;
  let first = (column >> 5u) * params.bits;
  let low = weight_word(weight_at(row, first + (bit >> 5u)));
  let high = weight_word(weight_at(row, first + ((bit + 4 * params.bits - 1) >> 5u)));
  let group = column >> u32(params.group_shift);
  return fma(codes_of(field_of(low, high, u32(bit & 31)), u32(params.bits), 0u),
             vec4f(scales_load(scales_at(row, group))), vec4f(biases_load(biases_at(row, group))));
}

fn emit(token: i32, row: i32, sums: vec4f) {
  if row + 4 <= params.rows {
    y_store4(y_at(token, row), sums);
    return;
  }
  for (var i = row; i < params.rows; i++) { y_store(y_at(token, i), sums[i - row]); }
}

fn run(group: i32, thread: i32) {
  let token_tiles = ceil_div(params.tokens, SIDE);
  multiply(vec2i(group % token_tiles, group / token_tiles) * SIDE,
           vec2i(params.tokens, params.rows), 0, params.depth);
}
