// core/sequences.h for shaders, after Launch::sequences. Whatever the index tensors hold, the
// result is in bounds. The sizes are params.sequence_count, sequence_batch and sequence_tokens.

const NO_SLOT = -1;
const FLAG_BAD_LENGTHS = 1u;
const FLAG_BAD_SLOT = 2u;

struct Sequence {
  batch: i32,
  begin: i32,
  length: i32,
  read_slot: i32,   // NO_SLOT: start from zeros.
  write_slot: i32,  // NO_SLOT: store no final state.
  padding: bool,    // Zero its outputs; it has no slots.
  faults: u32,      // A faulty sequence is padding.
}

fn boundary(n: i32) -> i32 { return cu_seqlens_integer(cu_seqlens_at(n)); }

fn clamped_boundary(n: i32) -> i32 { return clamp(boundary(n), 0, params.sequence_tokens); }

fn fetch_sequence(n: i32) -> Sequence {
  var s = Sequence(n, 0, params.sequence_tokens, NO_SLOT, NO_SLOT, false, 0u);
  if cu_seqlens_present() {
    let begin = boundary(n);
    let end = boundary(n + 1);
    if begin < 0 || end < begin || end > params.sequence_tokens {
      return Sequence(0, 0, 0, NO_SLOT, NO_SLOT, true, FLAG_BAD_LENGTHS);
    }
    s.batch = 0;
    s.begin = begin;
    s.length = end - begin;
  }
  var source = n;
  var destination = n;
  if read_slots_present() {
    source = read_slots_integer(read_slots_at(n));
    destination = write_slots_integer(write_slots_at(n));
  }
  var reads = params.initial_slots != NO_SLOT;
  if fresh_present() { reads = reads && fresh_integer(fresh_at(n)) == 0; }
  let writes = params.final_slots != NO_SLOT && destination >= params.first_valid_slot;
  let unused = source < params.first_valid_slot;
  let outside = (reads && source >= params.initial_slots) ||
                (writes && destination >= params.final_slots);
  s.padding = unused || outside;
  s.faults = select(0u, FLAG_BAD_SLOT, outside && !unused);
  s.read_slot = select(NO_SLOT, source, reads && !s.padding);
  s.write_slot = select(NO_SLOT, destination, writes && !s.padding);
  return s;
}

// One thread for each sequence is enough.
fn report_faults(s: Sequence) {
  if s.faults != 0u && error_flag_present() { atomicOr(&error_flag_data[error_flag_at(0)], s.faults); }
}

// The packed tokens [0, leading_gap_end()) and [trailing_gap_begin(), T) belong to no sequence.
// Kernels zero their outputs.
fn leading_gap_end() -> i32 { return select(0, clamped_boundary(0), cu_seqlens_present()); }

fn trailing_gap_begin() -> i32 {
  return select(params.sequence_tokens, clamped_boundary(params.sequence_count),
                cu_seqlens_present());
}

// Tiles are numbered as in core/sequences.h, whose tile_count() gives the grid.
fn first_tile(n: i32, size: i32) -> i32 {
  if cu_seqlens_present() { return clamped_boundary(n) / size + n; }
  return n * ceil_div(params.sequence_tokens, size);
}

fn sequence_of_tile(tile: i32, size: i32) -> i32 {
  if !cu_seqlens_present() { return tile / ceil_div(params.sequence_tokens, size); }
  var low = 0;
  for (var high = params.sequence_count; high - low > 1;) {
    let middle = low + (high - low) / 2;
    if first_tile(middle, size) <= tile { low = middle; } else { high = middle; }
  }
  return low;
}

// The last sequence that begins at or before a position among all rows' tokens, or 0.
fn sequence_of_token(position: i32) -> i32 {
  if !cu_seqlens_present() { return position / params.sequence_tokens; }
  var low = 0;
  for (var high = params.sequence_count; high - low > 1;) {
    let middle = low + (high - low) / 2;
    if boundary(middle) <= position { low = middle; } else { high = middle; }
  }
  return low;
}
