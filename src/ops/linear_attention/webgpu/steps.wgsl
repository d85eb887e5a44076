// The steps of the recurrence on a thread's 4 x 4 share of a state. share[i] is its row i.
// The launch gives `gate` and params.gate_is_log.

// A weak log decay is kept as gamma - 1. The rounding of gamma itself would repeat at every token,
// and outgrow fp32's limit within a thousand.
struct Multiplier {
  factor: f32,
  is_less_one: i32,
}

fn multiplier_of(g: f32) -> Multiplier {
  if params.gate_is_log == 0 { return Multiplier(select(1.0, g, gate_present()), 0); }
  if abs(g) < 0.25 {
    let tail = 1.0 / 24 + g * (1.0 / 120 + g * (1.0 / 720 + g * (1.0 / 5040)));
    return Multiplier(g + g * g * (0.5 + g * (1.0 / 6 + g * tail)), 1);
  }
  return Multiplier(select(exp(g), 0.0, g < -104.0), 0);
}

fn decayed(share: mat4x4f, gamma: Multiplier) -> mat4x4f {
  if gamma.is_less_one == 0 { return share * gamma.factor; }
  let f = vec4f(gamma.factor);
  return mat4x4f(fma(share[0], f, share[0]), fma(share[1], f, share[1]),
                 fma(share[2], f, share[2]), fma(share[3], f, share[3]));
}
