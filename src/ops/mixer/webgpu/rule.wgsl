// The mixer's second launch: the delta rule, from the read slot and its journal to every state that
// the call stores. New entries wait in `entries`, as other workgroups still replay the old ones.
#include "ops/delta_rule/webgpu/tokens.wgsl"
#include "ops/mixer/webgpu/turn.wgsl"

fn store_in_pool(pool: i32, slot: i32, place: vec2i, values: vec4f) {
  if pool == OWN_POOL {
    store_final(slot, place, values);
    return;
  }
  let at = checkpoint_state_at(slot, own.head, place.x, place.y);
  if WHOLE { checkpoint_state_store4(at, values); } else { checkpoint_state_store(at, values.x); }
}

fn first_update(member: i32) -> i32 { return params.entry_updates + member * params.value_dim; }

fn first_decay(member: i32) -> i32 { return params.entry_decays + member * params.decay_size; }

// Four elements of an entry, from a part that has `size` of them.
fn logged(part: i32, first: i32, size: i32) -> vec4f {
  let at = part + min(first + vec4i(0, 1, 2, 3), vec4i(size - 1));
  return vec4f(journal_load(at.x), journal_load(at.y), journal_load(at.z), journal_load(at.w));
}

// An entry gives the bits that its token gave.
fn replay(turn: Turn, head: vec2i) {
  for (var e = 0; e < turn.pending; e++) {
    let entry = journal_at(turn.s.read_slot, head.x, e, 0);
    let update = logged(entry + first_update(head.y), team_column(), params.value_dim);
    for (var run = 0; run < trips(RUNS); run++) {
      decay_block(run, logged(entry + first_decay(head.y), first_key(run), params.decay_size));
      write_block(run, within_keys(run, logged(entry, first_key(run), params.key_dim)), update);
    }
  }
}

fn log_token(head: vec2i, t: i32, update: vec4f) {
  let entry = entries_at(own.n, head.x, t, 0);
  let column = team_column() + own.lane;
  if own.lane < 4 && column < params.value_dim {
    entries_store(entry + first_update(head.y) + column, update[own.lane]);
  }
  if team_column() > 0 { return; }
  for (var run = 0; run < trips(RUNS); run++) {
    var terms = key_terms(t, run);
    for (var i = 0; i < trips(4); i++) {
      let key = first_key(run) + i;
      if head.y == 0 && key < params.key_dim { entries_store(entry + key, terms.key[i]); }
      if key < params.decay_size {
        entries_store(entry + first_decay(head.y) + key, terms.decay[i]);
      }
    }
  }
}

var<private> next: Checkpoint;
var<private> passed: i32;  // The checkpoints before `next`.

fn pass_checkpoint(turn: Turn) {
  passed++;
  next = checkpoint_of(turn, passed, next.position);
}

// One call of store_state serves both pools, as it is long.
fn store_states(turn: Turn, time: i32) {
  var slot = own_slot(turn, time);
  while slot != NO_SLOT || next.position == time {
    var pool = OWN_POOL;
    if slot == NO_SLOT {
      pool = CHECKPOINT_POOL;
      slot = next.slot;
      pass_checkpoint(turn);
    }
    store_state(pool, slot);
    slot = NO_SLOT;
  }
}

fn run(group: i32, thread: i32) {
  var s: Sequence;
  if !find_slice(group, thread, &s) { return; }
  let head = place_of_head(own.head);
  let turn = turn_of(s, own.n, stored_count(s, head.x));
  if turn.s.padding { return; }
  fetch_round(s, span_begin());
  if params.span > 0 {
    resume_state();
  } else if s.read_slot != NO_SLOT {
    load_state(s.read_slot);
    replay(turn, head);
  }
  next = checkpoint_of(turn, 0, 0);
  while next.slot != NO_SLOT && next.position < span_begin() { pass_checkpoint(turn); }

  // The states at the end of a span are stored by the next one, if there is one.
  let end = span_end(s);
  for (var t = span_begin(); t < end + i32(end == s.length); t++) {
    store_states(turn, t);
    if t == end { break; }
    if (t & (ROUND - 1)) == 0 { start_round(s, t); }
    let update = take_token(s, t);
    if turn.logs { log_token(head, t, update); }
  }
  if end < s.length { suspend_state(); }
}
