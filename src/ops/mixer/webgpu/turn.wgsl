// turn.h for shaders: what one call does with one sequence's slots and journal.
#include "platform/webgpu/sequences.wgsl"

const OWN_POOL = 0;
const CHECKPOINT_POOL = 1;

struct Turn {
  s: Sequence,
  n: i32,
  pending: i32,
  logs: bool,
  folds: bool,
  spreads: bool,
}

fn has_past(s: Sequence) -> bool { return journal_present() && s.read_slot != NO_SLOT; }

// The journal's entries in use, as it states them.
fn stored_count(s: Sequence, group: i32) -> f32 {
  if !has_past(s) { return 0.0; }
  return journal_load(journal_at(s.read_slot, group, 0, params.entry_count));
}

fn turn_of(s: Sequence, n: i32, stored: f32) -> Turn {
  var turn = Turn(s, n, 0, false, false, false);
  if s.padding { return turn; }
  if has_past(s) {
    let rejected = rejected_integer(rejected_at(n));
    let sound = !is_nan(stored) && stored >= 0.0 && stored <= f32(params.capacity);
    if !sound || rejected < 0 || rejected > i32(stored) {
      turn.s = Sequence(s.batch, s.begin, s.length, NO_SLOT, NO_SLOT, true, FLAG_BAD_LENGTHS);
      return turn;
    }
    turn.pending = i32(stored) - rejected;
  }
  turn.logs = journal_present() && params.commits == 0 && s.length <= params.capacity &&
              s.write_slot != NO_SLOT;
  turn.folds =
      turn.logs && (s.read_slot != s.write_slot || turn.pending + s.length > params.capacity);
  turn.spreads = s.length > 0 && s.length <= params.slots_per_sequence;
  return turn;
}

fn first_entry(turn: Turn) -> i32 { return select(turn.pending, 0, turn.folds); }

fn token_slot(n: i32, t: i32) -> i32 { return token_slots_integer(token_slots_at(n, t)); }

// The one time at which a turn that does not spread may store its states.
fn storing_time(turn: Turn) -> i32 { return select(turn.s.length, 0, turn.logs); }

// The slot of the call's own pools that takes the states after `time` tokens, or NO_SLOT.
fn own_slot(turn: Turn, time: i32) -> i32 {
  if !turn.spreads {
    let stores = time == storing_time(turn) && (turn.folds || !turn.logs);
    return select(NO_SLOT, turn.s.write_slot, stores);
  }
  if time == 0 { return NO_SLOT; }
  let slot = token_slot(turn.n, time - 1);
  return select(NO_SLOT, slot, slot >= params.first_valid_slot && slot < params.final_slots);
}

struct Checkpoint {
  position: i32,
  slot: i32,  // NO_SLOT: the list has ended, as it does at a faulty one.
  faults: u32,
}

// Checkpoint j, if those before it exist. `earliest` is the position of the one before, or 0.
fn checkpoint_of(turn: Turn, j: i32, earliest: i32) -> Checkpoint {
  if j >= params.checkpoints { return Checkpoint(-1, NO_SLOT, 0u); }
  let slot = checkpoint_slots_integer(checkpoint_slots_at(turn.n, j));
  if slot < params.first_valid_slot { return Checkpoint(-1, NO_SLOT, 0u); }
  let position = checkpoint_positions_integer(checkpoint_positions_at(turn.n, j));
  let faults = select(0u, FLAG_BAD_SLOT, slot >= params.checkpoint_pool) |
               select(0u, FLAG_BAD_LENGTHS, position < earliest || position > turn.s.length);
  if faults != 0u { return Checkpoint(-1, NO_SLOT, faults); }
  return Checkpoint(position, slot, 0u);
}

// A value head's group, and its number among the members.
fn place_of_head(head: i32) -> vec2i {
  return select(vec2i(head / params.members, head % params.members),
                vec2i(head % params.key_heads, head / params.key_heads), params.tiled_heads != 0);
}
