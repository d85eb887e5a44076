// Unpacks quantised weights.

// The 32 bits from bit `shift` of `low` on.
fn field_of(low: u32, high: u32, shift: u32) -> u32 {
  return (low >> shift) | ((high << 1u) << (31u - shift));
}

// The four codes in the low bits of `field`, less `middle`. Each is set into the fraction of the
// power of two that makes its lowest bit worth 1, which is exact, and faster than a conversion.
fn codes_of(field: u32, bits: u32, middle: u32) -> vec4f {
  let places = vec4u(0u, bits, 0u, bits);
  let masks = vec4u((1u << bits) - 1u) << places;
  let powers = (vec4u(150u) - places) << vec4u(23u);
  let fields = vec4u(vec2u(field), vec2u(field >> (2u * bits)));
  return bitcast<vec4f>((fields & masks) | powers) -
         bitcast<vec4f>(powers | (vec4u(middle) << places));
}
