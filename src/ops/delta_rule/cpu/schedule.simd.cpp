// Cuts a call into slices, and shares them among threads.
#include "ops/delta_rule/cpu/chunk.h"
#include "ops/delta_rule/cpu/rows.h"
#include "platform/cpu/sequences.h"
#include "platform/cpu/shares.h"
#include "platform/cpu/threads.h"

namespace dk::delta_rule::DK_ISA {
namespace {

// The entries of a slice's state: they should stay in the second-level cache.
constexpr int64_t kMostStateEntries = 32768;
// Each slice prepares its own chunks, so narrower ones repeat too much.
constexpr int64_t kLeastWidth = 32;
// State entries times tokens below which waking a thread costs more than it saves.
constexpr int64_t kLeastTaskWork = 32768;
static_assert(kLeastWidth % kPanel == 0);

int64_t widest_slice(const Problem& p) {
  const int64_t most = greater(kMostStateEntries / p.key_dim / kLeastWidth, int64_t{1});
  return lesser(lesser(most * kLeastWidth, int64_t{512}), round_up(p.value_dim, kPanel));
}

// The width with which the threads finish first, if the sequences are of one length.
int64_t slice_width(const Problem& p, int64_t threads) {
  constexpr int64_t kPreparation = 16;  // Costs about as much as this many columns.
  const int64_t widest = widest_slice(p);
  int64_t best = widest;
  int64_t best_time = INT64_MAX;
  for (int64_t parts = ceil_div(p.value_dim, widest); parts <= p.value_dim; ++parts) {
    const int64_t width = round_up(ceil_div(p.value_dim, parts), kPanel);
    const int64_t time = ceil_div(Slices{p, width}.count(), threads) * (width + kPreparation);
    if (time < best_time) {
      best = width;
      best_time = time;
    }
    if (width <= kLeastWidth) break;
  }
  return best;
}

int64_t slices_per_task(const Slices& slices) {
  const Sequences& sequences = slices.p.sequences;
  const int64_t mean_length = ceil_div(sequences.batch * sequences.tokens, sequences.count);
  const int64_t work = slices.p.key_dim * slices.width * greater(mean_length, int64_t{1});
  return ceil_div(kLeastTaskWork, work);
}

size_t scratch_bytes(const Problem& p, int64_t width) {
  cpu::Arena<float> arena;
  const Chunk chunk(p, width, arena);
  arena.take(chunk.depth * chunk.width);
  return arena.bytes();
}

void run_slice(const Problem& p, const Slice& slice, const Slice& next, bool invariant,
               void* scratch) {
  if (slice.sequence.padding) {
    if (p.o) cpu::fill_with_zeros(slice.value_rows(p.o, 0, slice.sequence.length));
    return;
  }
  cpu::Arena<float> arena{static_cast<float*>(scratch)};
  Chunk chunk(p, slice.columns, arena);
  if (slice.columns < chunk.width) memset(scratch, 0, arena.bytes());  // No load sets all padding.
  if (try_step(p, slice, next, invariant, chunk)) return;
  // Chunks of one token round the same wherever a sequence is split.
  const int64_t chunk_tokens = invariant || p.value_decay ? 1 : kChunk;
  run_in_panels(p, slice, chunk_tokens, chunk, arena.take(chunk.depth * chunk.width));
}

}  // namespace

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return cpu::workspace_for(scratch_bytes(p, widest_slice(p)));
}

void run(const Problem& p, const Context& context) {
  const int64_t threads = cpu::thread_count(context);
  cpu::zero_gaps(p.sequences, p.o, p.value_heads, p.value_dim);
  if (p.sequences.count == 0) return;
  const Slices slices{p, slice_width(p, threads)};
  const int64_t count = slices.count();
  const int64_t per_task = slices_per_task(slices);
  const auto task = [&](cpu::SharedTask shared) {
    const int64_t end = lesser((shared.index + 1) * per_task, count);
    for (int64_t i = shared.index * per_task; i < end; ++i) {
      const int64_t next = i + 1 < end ? i + 1 : shared.likely_next * per_task;
      run_slice(p, slices[i], next >= 0 ? slices[next] : Slice{}, context.invariant,
                shared.scratch);
    }
  };
  cpu::run_tasks_in_shares(context, ceil_div(count, per_task), scratch_bytes(p, slices.width),
                           task);
}

}  // namespace dk::delta_rule::DK_ISA
