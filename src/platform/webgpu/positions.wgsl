// core/positions.h for shaders, after add_positions. A Wide is a 64-bit count, low word first.

alias Wide = vec2u;

fn wide(x: i32) -> Wide { return Wide(u32(x), 0u); }

fn wide_sum(a: Wide, b: Wide) -> Wide {
  return Wide(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x));
}

fn wide_difference(a: Wide, b: Wide) -> Wide { return Wide(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn wide_to_float(a: Wide) -> f32 { return f32(a.y) * 4294967296.0 + f32(a.x); }

fn at_most(a: Wide, most: i32) -> i32 { return select(most, i32(min(a.x, u32(most))), a.y == 0u); }

// A parameter comes as its low 31 bits and the rest.
fn joined(low: i32, high: i32) -> Wide {
  return Wide(u32(low) | (u32(high) << 31u), u32(high) >> 1u);
}

fn block_size() -> Wide { return joined(params.size_low, params.size_high); }

struct Place {
  block: Wide,
  before: Wide,  // The earlier tokens of that block
  padding: bool,
}

fn place_of(row: i32, token: i32) -> Place {
  var own = vec2i(offsets_integer(offsets_at(row, 0)), 0);
  own.y = own.x >> 31u;
  if params.offset_words == 2 { own.y = offsets_integer(offsets_at(row, 1)); }
  if own.y < 0 { return Place(Wide(), Wide(), true); }
  if own.y >= 1 << 24 { own = vec2i(0, 1 << 24); }  // Positions::kLargest
  let offset = joined(params.offset_low, params.offset_high);
  let position = wide_sum(wide_sum(offset, bitcast<Wide>(own)), wide(token));
  let size = block_size();
  if (position.y | size.y) == 0u {
    return Place(Wide(position.x / size.x, 0u), Wide(position.x % size.x, 0u), false);
  }
  // Long division. The quotient's bits come in as the position's move out into the rest.
  var bits = position;
  var rest = Wide();
  for (var i = 0; i < 64; i++) {
    rest = wide_sum(rest, rest) | Wide(bits.y >> 31u, 0u);
    bits = wide_sum(bits, bits);
    let less = wide_difference(rest, size);
    if (less.y >> 31u) == 0u {
      rest = less;
      bits.x |= 1u;
    }
  }
  return Place(bits, rest, false);
}
