// What every shader of the convolution shares. All add a token's taps oldest first, with fma, and
// so give the same bits.
#include "platform/webgpu/sequences.wgsl"

const ACTIVATION_SILU = 1;
const ACTIVATION_RELU = 2;

// The low and the high word of a token's id. The history has the id of the first token.
fn id_at(s: Sequence, t: i32) -> vec2i {
  if !IDS || s.length == 0 { return vec2i(); }
  let token = s.begin + clamp(t, 0, s.length - 1);
  let low = seq_idx_integer(seq_idx_at(s.batch, token, 0));
  let high = seq_idx_integer(seq_idx_at(s.batch, token, 1));
  return vec2i(low, select(low >> 31u, high, params.wide_ids != 0));
}

fn has_output(s: Sequence, id: vec2i) -> bool { return !s.padding && id.y >= 0; }

// The gradient of the activation's argument, `sum`, from that of its result.
fn through_activation(sum: f32, grad: f32) -> f32 {
  let gate = sigmoid(sum);
  let plain = select(grad, 0.0, params.activation == ACTIVATION_RELU && sum <= 0.0);
  return select(plain, grad * gate * (1.0 + sum * (1.0 - gate)),
                params.activation == ACTIVATION_SILU);
}

fn activated(x: f32) -> f32 {
  let plain = select(x, 0.0, params.activation == ACTIVATION_RELU && x < 0.0);
  return select(plain, x * sigmoid(x), params.activation == ACTIVATION_SILU);
}
