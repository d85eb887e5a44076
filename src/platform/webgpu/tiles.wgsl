// Arithmetic on 4 x 4 tiles in registers. It has no loops, as a compiler may not unroll them, and
// its sums have one order.

// Zeroes the lanes from `count` on, whatever they hold.
fn first_lanes(x: vec4f, count: i32) -> vec4f {
  return select(vec4f(), x, vec4i(0, 1, 2, 3) < vec4i(count));
}

// sum + tile * x
fn add_product(sum: vec4f, tile: mat4x4f, x: vec4f) -> vec4f {
  let half = fma(tile[1], x.yyyy, fma(tile[0], x.xxxx, sum));
  return fma(tile[3], x.wwww, fma(tile[2], x.zzzz, half));
}

// sums + a * b
fn add_products(sums: mat4x4f, a: mat4x4f, b: mat4x4f) -> mat4x4f {
  return mat4x4f(add_product(sums[0], a, b[0]), add_product(sums[1], a, b[1]),
                 add_product(sums[2], a, b[2]), add_product(sums[3], a, b[3]));
}

// tile[i] + a[i] * b
fn add_outer(tile: mat4x4f, a: vec4f, b: vec4f) -> mat4x4f {
  return mat4x4f(fma(a.xxxx, b, tile[0]), fma(a.yyyy, b, tile[1]), fma(a.zzzz, b, tile[2]),
                 fma(a.wwww, b, tile[3]));
}
