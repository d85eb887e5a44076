// Blocks of four tokens and four channels, as [token][channel]. They start at multiples of 4 of the
// row's tokens, wherever a sequence does, so that either layout moves as vectors.
//
// With ALONG_TOKENS, the last axis of the token tensors is that of the tokens. WHOLE says that 4
// divides the size of the last axis.
#include "platform/webgpu/rolled.wgsl"

fn memory_order(pair: vec2i) -> vec2i { return select(pair, pair.yx, ALONG_TOKENS); }

fn memory_block(block: mat4x4f) -> mat4x4f {
  if ALONG_TOKENS { return transpose(block); }
  return block;
}

// The indices of element j of a block's vector i, moved into the tensor. No load then needs a test.
fn clamped_place(token: i32, channel: i32, i: i32, j: i32) -> vec2i {
  let last = memory_order(vec2i(params.sequence_tokens, params.channels)) - 1;
  return clamp(memory_order(vec2i(token, channel)) + vec2i(i, j), vec2i(),
               last - vec2i(0, 3 * i32(WHOLE)));
}

fn load_inputs(batch: i32, token: i32, channel: i32) -> mat4x4f {
  var block: mat4x4f;
  for (var e = 0; e < trips(16); e += 1 + 3 * i32(WHOLE)) {
    let place = clamped_place(token, channel, e / 4, e % 4);
    let at = x_at(batch, place.x, place.y);
    if WHOLE { block[e / 4] = x_load4(at); } else { block[e / 4][e % 4] = x_load(at); }
  }
  return memory_block(block);
}

// Which elements of a block's vector i are channels of the tokens [tokens.x, tokens.y).
fn wanted(token: i32, channel: i32, i: i32, tokens: vec2i) -> vec4<bool> {
  let steps = vec4i(0, 1, 2, 3);
  let t = token + select(vec4i(i), steps, ALONG_TOKENS);
  let c = channel + select(steps, vec4i(i), ALONG_TOKENS);
  return (t >= vec4i(tokens.x)) & (t < vec4i(tokens.y)) & (c < vec4i(params.channels));
}
