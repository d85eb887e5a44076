// The steps of the recurrence on a thread's 4 x 4 share of a state. share[i] is its row i.
// The launch needs add_gate and add_order.

// A tuned pipeline knows the order of the steps, which spares it every branch between them.
fn order() -> i32 { return select(ORDER, params.order, ORDER < 0); }
fn reads_first() -> bool { return (order() & 1) != 0; }
fn decays_last() -> bool { return (order() & 2) != 0; }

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

fn weakly_decayed(share: mat4x4f, less_one: f32) -> mat4x4f {
  let f = vec4f(less_one);
  return mat4x4f(fma(share[0], f, share[0]), fma(share[1], f, share[1]),
                 fma(share[2], f, share[2]), fma(share[3], f, share[3]));
}
