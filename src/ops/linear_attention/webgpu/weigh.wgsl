// Turns the products between tokens into the matrices of wide.h. A workgroup takes one token's row
// up to the diagonal, and writes its mirror image too.

// ln |gamma|. An adapter's own logarithm is too coarse near 1, where high powers still count.
fn log_size(gate: f32) -> f32 {
  if params.gate_is_log != 0 || !gate_present() { return max(gate, -200.0); }
  let size = abs(gate);
  if size == 0.0 { return -200.0; }
  let z = (size - 1.0) / (size + 1.0);
  let y = z * z;
  let series = 2.0 * z * (1.0 + y * (1.0 / 3 + y * (1.0 / 5 + y * (1.0 / 7 + y * (1.0 / 9)))));
  return select(log(size), series, abs(z) < 0.15);
}

fn run(group: i32, thread: i32) {
  let h = group % params.heads;
  let t = group / params.heads % params.tokens;
  let b = group / params.heads / params.tokens;
  let gate = gate_load(gate_at(0, 0, h));
  let logarithm = select(log_size(gate), gate, is_nan(gate));
  let sign = select(1.0, -1.0, params.gate_is_log == 0 && gate < 0.0);

  var slope = 0.0;
  for (var s = thread; s <= t; s += THREADS) {
    let n = t - s;
    let sees = n > 0 || params.sees_itself != 0;
    let weight = params.scale * select(1.0, exp(f32(n) * logarithm), n > 0) *
                 select(1.0, sign, n % 2 == 1);
    var score = 0.0;
    for (var part = 0; part < params.parts; part++) {
      score += scores_load(scores_at(part, b, t, h, s));
    }
    scores_store(scores_at(0, b, s, h, t), 0.0);
    scores_store(scores_at(0, b, t, h, s), select(0.0, weight * score, sees));
    if !grad_scores_present() { continue; }

    let product = grad_scores_load(grad_scores_at(0, b, t, h, s));
    let gradient = select(0.0, weight * product, sees);
    let mirror = select(0.0, gradient, params.symmetric != 0);
    grad_scores_store(grad_scores_at(0, b, s, h, t), mirror);
    grad_scores_store(grad_scores_at(0, b, t, h, s), gradient + select(0.0, mirror, n == 0));
    // The derivative of gamma^n is n gamma^(n - 1), which is formed without a division.
    let lower = params.scale * select(1.0, exp(f32(n - 1) * logarithm), n > 1) *
                select(1.0, sign, n % 2 == 0);
    if n > 0 { slope += f32(n) * select(lower, weight, params.gate_is_log != 0) * score * product; }
  }
  if !slopes_present() { return; }
  slope = team_sum(slope, THREADS);
  if thread == 0 { slopes_store(slopes_at(b * params.tokens + t, 0, 0, h, 0), slope); }
}
