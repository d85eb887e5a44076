// gates.h for shaders. It gives factors, not their logarithms.

const DECAY_LOG = 0;
const DECAY_BOUNDED = 2;
const GATE_ACTIVATED = 0;
const GATE_TWICE_SIGMOID = 2;

// WGSL has no log1p, and its log is only accurate in absolute terms. This is 2 atanh's series.
fn softplus(x: f32) -> f32 {
  let tail = exp(-abs(x));
  let z = tail / (2.0 + tail);
  let s = z * z;
  let rest = 1.0 / 7.0 + s * (1.0 / 9.0 + s * (1.0 / 11.0 + s / 13.0));
  return max(x, 0.0) + 2.0 * z * (1.0 + s * (1.0 / 3.0 + s * (0.2 + s * rest)));
}

// A mild decay compounds over thousands of tokens, and so would the bias of an adapter's exp.
fn exp_of_decay(g: f32) -> f32 {
  let rest = 1.0 / 24.0 + g * (1.0 / 120.0 + g * (1.0 / 720.0));
  return select(exp(g), 1.0 + g * (1.0 + g * (0.5 + g * (1.0 / 6.0 + g * rest))), abs(g) < 0.25);
}

fn decay_factor(g: f32, head: i32, channel: i32) -> f32 {
  var log_decay = g;
  if params.decay_form != DECAY_LOG && g_present() {
    let raw = g + dt_bias_load(dt_bias_at(head, channel));
    let a_log = a_log_load(a_log_at(head));
    let rate = exp(min(a_log, 88.0));  // Infinity times 0 is NaN.
    if params.decay_form == DECAY_BOUNDED {
      log_decay = params.lower_bound * sigmoid(rate * raw);
    } else {
      log_decay = -select(rate * softplus(raw), exp(a_log + raw), raw < -40.0);
    }
  }
  return exp_of_decay(log_decay);
}

// `may_double` holds for beta and erase, not for write.
fn gate_factors(present: bool, raw: vec4f, may_double: bool) -> vec4f {
  if !present { return vec4f(1.0); }
  if params.gate_form == GATE_ACTIVATED { return raw; }
  let ceiling = select(1.0, 2.0, may_double && params.gate_form == GATE_TWICE_SIGMOID);
  return ceiling * vec4f(sigmoid(raw.x), sigmoid(raw.y), sigmoid(raw.z), sigmoid(raw.w));
}
