// The mixer's last launch. In the first params.norm_groups workgroups, a team of LANES threads has
// the gated norm of a token's head. Each of the others completes the journal of a sequence's group.
#include "ops/mixer/webgpu/turn.wgsl"

fn counted_turn(n: i32, group: i32) -> Turn {
  return turn_of(fetch_sequence(n), n, counts_load(counts_at(n, group)));
}

fn has_output(position: i32, head: i32) -> bool {
  if params.sequence_count == 0 { return false; }
  let s = counted_turn(sequence_of_token(position), place_of_head(head).x).s;
  let t = position % params.sequence_tokens - s.begin;
  return !s.padding && t >= 0 && t < s.length;
}

fn normalize_row(row: i32, lane: i32) {
  let position = row / params.value_heads;
  let b = position / params.sequence_tokens;
  let t = position % params.sequence_tokens;
  let h = row % params.value_heads;
  // Threads past the last row still take part in the sum.
  let values = select(0, params.value_dim, row < params.rows);
  let used = values > 0 && has_output(position, h);
  var squares = 0.0;
  for (var j = lane; j < values; j += LANES) {
    let value = o_load(o_at(b, t, h, j));
    squares += value * value;
  }
  let inverse = 1.0 / sqrt(team_sum(squares, LANES) / f32(params.value_dim) + params.eps);
  for (var j = lane; j < values; j += LANES) {
    let z = z_load(z_at(b, t, h, j));
    let weight = norm_weight_load(norm_weight_at(j)) + params.weight_shift;
    let y = o_load(o_at(b, t, h, j)) * inverse * select(1.0, weight, norm_weight_present()) *
            select(1.0, z, params.silu != 0) * sigmoid(z);
    y_store(y_at(b, t, h, j), select(0.0, y, used));
  }
}

// The entries' inputs are there already.
fn complete_journal(n: i32, group: i32, thread: i32) {
  let turn = counted_turn(n, group);
  let slot = turn.s.write_slot;
  if slot == NO_SLOT { return; }
  let tokens = select(0, turn.s.length, turn.logs);
  let skipped = params.entry_decays - params.entry_inputs;
  for (var t = 0; t < tokens; t++) {
    for (var i = thread; i < params.entry_count - skipped; i += THREADS) {
      let element = i + select(0, skipped, i >= params.entry_inputs);
      journal_store(journal_at(slot, group, first_entry(turn) + t, element),
                    entries_load(entries_at(n, group, t, element)));
    }
  }
  if thread > 0 { return; }
  journal_store(journal_at(slot, group, 0, params.entry_count),
                f32(select(0, first_entry(turn) + tokens, turn.logs)));
}

fn run(group: i32, thread: i32) {
  let item = group - params.norm_groups;
  if item < 0 {
    normalize_row(group * (THREADS / LANES) + thread / LANES, thread % LANES);
  } else {
    complete_journal(item / params.key_heads, item % params.key_heads, thread);
  }
}
