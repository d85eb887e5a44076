// A thread mixes four channels of one row.

fn weights_of(b: i32, h: i32, t: i32) -> vec3f {
  if !gates_present() { return vec3f(1.0 / 3); }
  let gates = vec3f(gates_load(gates_at(b, h, t, 0)), gates_load(gates_at(b, h, t, 1)),
                    gates_load(gates_at(b, h, t, 2)));
  if params.softmax == 0 { return gates; }
  let powers = exp(gates - max(gates.x, max(gates.y, gates.z)));
  return powers / (powers.x + powers.y + powers.z);
}

fn run(group: i32, thread: i32) {
  let quads = ceil_div(params.channels, 4);
  let row = (group * THREADS + thread) / quads;
  let d = (group * THREADS + thread) % quads * 4;
  if row >= params.rows { return; }
  let b = row / params.tokens / params.heads;
  let h = row / params.tokens % params.heads;
  let t = row % params.tokens;
  let streams = mat3x4f(local_load4(local_at(b, h, t, d)), sparse_load4(sparse_at(b, h, t, d)),
                        compressed_load4(compressed_at(b, h, t, d)));
  let mixed = streams * weights_of(b, h, t);
  if d + 4 <= params.channels {
    out_store4(out_at(b, h, t, d), mixed);
    return;
  }
  for (var i = d; i < params.channels; i++) { out_store(out_at(b, h, t, i), mixed[i - d]); }
}
