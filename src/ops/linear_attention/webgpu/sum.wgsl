// out = the sum of `terms` over its first axis, for the tokens of sequences. A team of LANES
// threads takes each element.
#include "platform/webgpu/sequences.wgsl"

fn is_in_sequence(t: i32) -> bool {
  if !cu_seqlens_present() { return true; }
  if params.sequence_count == 0 { return false; }
  let sequence = fetch_sequence(sequence_of_token(t));
  return t >= sequence.begin && t < sequence.begin + sequence.length;
}

fn run(group: i32, thread: i32) {
  let element = group * (THREADS / LANES) + thread / LANES;
  let j = element % params.width;
  let h = element / params.width % params.heads;
  let position = element / params.width / params.heads;
  let b = position / params.sequence_tokens;
  let t = position % params.sequence_tokens;
  let exists = b < params.sequence_batch && is_in_sequence(t);
  var sum = 0.0;
  for (var part = thread % LANES; part < select(0, params.parts, exists); part += LANES) {
    sum += terms_load(terms_at(part, b, t, h, j));
  }
  sum = team_sum(sum, LANES);
  if exists && thread % LANES == 0 { out_store(out_at(b, t, h, j), sum); }
}
