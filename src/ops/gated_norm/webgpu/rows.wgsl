// A team of LANES threads takes each row.

fn gate(z: f32) -> f32 { return select(1.0, z, params.silu != 0) * sigmoid(z); }

fn run(group: i32, thread: i32) {
  let row = group * (THREADS / LANES) + thread / LANES;
  let b = row / params.heads / params.tokens;
  let t = row / params.heads % params.tokens;
  let h = row % params.heads;
  // Threads past the last row still take part in the sum.
  let channels = select(0, params.channels, row < params.rows);

  var squares = 0.0;
  for (var d = thread % LANES; d < channels; d += LANES) {
    let value = x_load(x_at(b, t, h, d)) + residual_load(residual_at(b, t, h, d));
    squares += value * value;
  }
  let inverse = 1.0 / sqrt(team_sum(squares, LANES) / f32(params.channels) + params.eps);

  for (var d = thread % LANES; d < channels; d += LANES) {
    let value = x_load(x_at(b, t, h, d)) + residual_load(residual_at(b, t, h, d));
    let scale = select(1.0, weight_load(weight_at(d)) + params.weight_shift, weight_present());
    let affine = value * inverse * scale + bias_load(bias_at(d));
    y_store(y_at(b, t, h, d), affine * gate(z_load(z_at(b, t, h, d))));
    sum_store(sum_at(b, t, h, d), value);
  }
}
