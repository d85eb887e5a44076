// Decode. One token advances a state where it lies, so it travels to and from memory once.
#include "ops/delta_rule/cpu/chunk.h"
#include "ops/delta_rule/cpu/passes.h"

namespace dk::delta_rule::DK_ISA {
namespace {

// Advances the value channels [first, first + count), which `from` and `to` hold.
template <class Passes>
DK_INLINE void advance(const Chunk& chunk, int64_t first, int64_t count, const cpu::Tile& from,
                       const cpu::Tile& to, Pace& pace) {
  const Pair probes = {chunk.readers, chunk.readers + chunk.depth};
  Passes::read(from, probes, {chunk.sums + first, chunk.sums + chunk.width + first}, pace);
  for (int64_t column = first; column < first + count; column += kPanel) chunk.solve(column);
  const Entries token = {chunk.keys, chunk.decays, chunk.values + first, 1, 1};
  Passes::apply(from, to, token, pace);
}

void step(const Chunk& chunk, const cpu::Tile& from, const cpu::Tile& to,
          const cpu::Tile& next_state) {
  const bool key_major = from.columns.stride == 1;
  Pace pace = {Lookahead(key_major ? next_state : next_state.transposed()), 1};
  memset(chunk.sums, 0, 2 * chunk.width * sizeof(float));
  with_passes(from.dtype, key_major, [&]<class Passes>(Passes /*passes*/) {
    if (key_major) return advance<Passes>(chunk, 0, chunk.width, from, to, pace);
    // Rows are value channels, so a panel of them is done while it is in the first-level cache.
    for (int64_t first = 0; first < chunk.width; first += kPanel) {
      advance<Passes>(chunk, first, kPanel, from.transposed().part(first, kPanel, 0, chunk.depth),
                      to.transposed().part(first, kPanel, 0, chunk.depth), pace);
    }
  });
}

}  // namespace

bool try_step(const Problem& p, const Slice& slice, const Slice& next, bool invariant,
              Chunk& chunk) {
  const Sequence& sequence = slice.sequence;
  if (sequence.length != 1 || sequence.read_slot == kNoSlot || sequence.write_slot == kNoSlot ||
      p.value_decay || p.key_dim != chunk.depth || slice.columns != chunk.width) {
    return false;
  }
  const cpu::Tile from = slice.state(p, p.initial_state, sequence.read_slot);
  const cpu::Tile to = slice.state(p, p.final_state, sequence.write_slot);
  const bool key_major = from.columns.stride == 1 && to.columns.stride == 1;
  // This one sums across lanes, which rounds differently from the panels.
  const bool value_major =
      from.rows.stride == 1 && to.rows.stride == 1 && from.columns.stride != 1 && !invariant;
  if (!(key_major || value_major) || from.dtype != to.dtype || from.dtype == DK_FLOAT64) {
    return false;
  }

  const bool next_reads = next.sequence.read_slot != kNoSlot;
  const cpu::Tile next_state =
      next_reads ? next.state(p, p.initial_state, next.sequence.read_slot) : from;
  chunk.prepare(p, slice, 0, 1);
  Upcoming upcoming;  // The next slice's q, k, v and gates
  list_tensors({p, next, 0, lesser(next.sequence.length, int64_t{1})}, upcoming);
  upcoming.spread_over(1);
  upcoming.step();
  step(chunk, from, to, next_state);
  chunk.store_outputs(p, slice, 0);
  return true;
}

}  // namespace dk::delta_rule::DK_ISA
