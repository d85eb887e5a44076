// What every shader sees. launch.h lists what a launch adds.

const FLOAT32 = 1;
const BFLOAT16 = 2;
const FLOAT16 = 3;
const INT32 = 5;
const INT64 = 6;
const BOOL = 7;

// The size of this pipeline's subgroups, or 1 without them.
var<private> subgroup_lanes: i32 = 1;
var<private> own_thread: i32;

// A grid too long for one dimension is folded into three.
fn enter(id: vec3u, thread: u32) {
  let group = (id.z * u32(params.grid_height) + id.y) * u32(params.grid_width) + id.x;
  own_thread = i32(thread);
  if group < u32(params.grid_groups) { run(i32(group), own_thread); }
}

fn ceil_div(a: i32, b: i32) -> i32 { return (a + b - 1) / b; }

// WGSL refuses an infinite constant.
fn infinity() -> f32 {
  var bits = 0x7f800000u;
  return bitcast<f32>(bits);
}

// By its bits, as a compiler may assume that x == x.
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }

fn sigmoid(x: f32) -> f32 {
  let tail = exp(-abs(x));
  return select(tail, 1.0, x >= 0.0) / (1.0 + tail);
}

// ---- 16-bit floats. Rounding is done here, as adapters differ in theirs. ----

fn to_bfloat16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fffu, is_nan(x));
}

fn to_float16(x: f32) -> u32 {
  let rest = bitcast<u32>(x) & 0x7fffffffu;
  // Adding 0.5 rounds to a multiple of 2^-24, the subnormal step.
  let subnormal = bitcast<u32>(bitcast<f32>(rest) + 0.5) - 0x3f000000u;
  let normal = (rest - (112u << 23u) + 0xfffu + ((rest >> 13u) & 1u)) >> 13u;
  let half = select(subnormal, min(normal, 0x7c00u), rest >= 0x38800000u);
  return ((bitcast<u32>(x) >> 16u) & 0x8000u) | select(half, 0x7fffu, is_nan(x));
}

fn round_to_float16(x: f32) -> f32 { return unpack2x16float(to_float16(x)).x; }

fn narrow(dtype: i32, x: f32) -> u32 {
  return select(to_float16(x), to_bfloat16(x), dtype == BFLOAT16);
}

// The two 16-bit floats of a word.
fn widen(dtype: i32, word: u32) -> vec2f {
  let bfloats = bitcast<vec2f>(vec2u(word << 16u, word & 0xffff0000u));
  return select(unpack2x16float(word), bfloats, dtype == BFLOAT16);
}

// Element `at` of a floating tensor, from the word that holds it.
fn element_of(dtype: i32, word: u32, at: i32) -> f32 {
  return select(widen(dtype, word >> (u32(at & 1) * 16u)).x, bitcast<f32>(word), dtype == FLOAT32);
}

fn saturate_int64(low: u32, high: u32) -> i32 {
  let value = bitcast<i32>(low);
  let sign = bitcast<i32>(high) >> 31u;
  return select(sign ^ 0x7fffffff, value, bitcast<i32>(high) == (value >> 31u));
}

// ---- Sums over teams of `lanes` neighbouring threads, a power of two. ----
// The whole workgroup must call them together. Every thread of a team gets the same bits, with or
// without subgroups. Teams that fit a subgroup need no barrier.

var<workgroup> exchanged: array<f32, THREADS>;
var<workgroup> exchanged4: array<vec4f, THREADS>;

// The x of the thread whose number is this one's ^ distance.
fn exchange(x: f32, distance: i32) -> f32 {
  if distance < subgroup_lanes { return shuffle_xor(x, distance); }
  exchanged[own_thread] = x;
  workgroupBarrier();
  let other = exchanged[own_thread ^ distance];
  workgroupBarrier();
  return other;
}

fn exchange4(x: vec4f, distance: i32) -> vec4f {
  if distance < subgroup_lanes { return shuffle_xor4(x, distance); }
  exchanged4[own_thread] = x;
  workgroupBarrier();
  let other = exchanged4[own_thread ^ distance];
  workgroupBarrier();
  return other;
}

fn team_sum(x: f32, lanes: i32) -> f32 {
  var sum = x;
  for (var distance = 1; distance < lanes; distance *= 2) { sum += exchange(sum, distance); }
  return sum;
}

fn team_sum4(x: vec4f, lanes: i32) -> vec4f {
  var sum = x;
  for (var distance = 1; distance < lanes; distance *= 2) { sum += exchange4(sum, distance); }
  return sum;
}
