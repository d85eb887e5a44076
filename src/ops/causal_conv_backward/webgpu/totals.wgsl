// Adds up the parts' sums, in a fixed order. A team of LANES threads has each total.

fn run(group: i32, thread: i32) {
  let index = (group * THREADS + thread) / LANES;
  let j = index / params.channels;  // The bias comes after the taps.
  let channel = index % params.channels;
  var total = 0.0;
  for (var part = thread % LANES; part < params.parts && j <= params.width; part += LANES) {
    total += sums_load(sums_at(part, j, channel));
  }
  total = team_sum(total, LANES);
  if thread % LANES != 0 { return; }
  if j < params.width { grad_weight_store(grad_weight_at(channel, j), total); }
  if j == params.width { grad_bias_store(grad_bias_at(channel), total); }
}
