// Cuts a call into blocks of channels and spans of tokens, and shares them among threads.
#include "ops/causal_conv/cpu/block.h"
#include "ops/causal_conv/cpu/rows.h"
#include "ops/causal_conv/cpu/spans.h"
#include "platform/cpu/sequences.h"
#include "platform/cpu/shares.h"
#include "platform/cpu/threads.h"

namespace dk::causal_conv::DK_ISA {
namespace {

// Outputs for which a task is worth loading its weights, and a thread worth waking.
constexpr int64_t kTaskOutputs = 131072;
constexpr int64_t kLeastThreadOutputs = 4096;

Tiling choose_tiling(const Problem& p) {
  const bool along_tokens = is_channel_first(p, p.x) && !p.seq_idx;
  const bool transposes =
      is_channel_first(p, p.x) != along_tokens || (p.y && is_channel_first(p, p.y) != along_tokens);
  // Rows are long, for memory's sake, unless they must also be read as columns.
  Tiling tiling = along_tokens ? Tiling{true, 16, 1024} : Tiling{false, 1024, 16};
  if (transposes) tiling = {along_tokens, 128, 128};
  tiling.channels = lesser(tiling.channels, round_up(p.channels, cpu::DK_ISA::kLanes));
  return tiling;
}

size_t scratch_bytes(const Problem& p, Tiling tiling) {
  cpu::Arena<float> arena;
  const Block unused(p, tiling, arena);
  return arena.bytes();
}

// A task takes the part of each sequence that lies in its span, with each cut moved forward until
// no tap reaches the initial state.
void run_span(const Problem& p, Block& block, TokenRange span) {
  for_each_sequence(p.sequences, span, [&](int64_t n, int64_t start) {
    const Sequence sequence = p.sequences[n];
    const auto cut = [&](int64_t position) {
      const int64_t token = position - start;
      return token <= 0 ? 0 : lesser(greater(token, p.width - 1), sequence.length);
    };
    const int64_t begin = cut(span.begin);
    const int64_t end = cut(span.end);
    if (begin < end || start >= span.begin) block.run(n, sequence, begin, end);
  });
}

}  // namespace

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return cpu::workspace_for(scratch_bytes(p, choose_tiling(p)));
}

void run(const Problem& p, const Context& context) {
  const int64_t threads = cpu::thread_count(context);
  cpu::zero_gaps(p.sequences, p.y, p.channels);

  const Tiling tiling = choose_tiling(p);
  const int64_t blocks = ceil_div(p.channels, tiling.channels);
  const int64_t tokens = p.sequences.batch * p.sequences.tokens;
  const int64_t channels = lesser(p.channels, tiling.channels);
  const int64_t even_share = ceil_div(tokens, ceil_div(threads, blocks));
  const int64_t span =
      lesser(greater(even_share, kLeastThreadOutputs / channels), kTaskOutputs / channels);
  const int64_t spans = greater(ceil_div(tokens, span), int64_t{1});
  const auto task = [&](cpu::SharedTask shared) {
    const int64_t index = shared.index;
    const int64_t part = tiling.along_tokens ? index % spans : index / blocks;
    cpu::Arena<float> arena{static_cast<float*>(shared.scratch)};
    Block block(p, tiling, arena);
    block.select_channels((tiling.along_tokens ? index / spans : index % blocks) * tiling.channels);
    run_span(p, block, span_of(p.sequences, part, span));
  };
  cpu::run_tasks_in_shares(context, blocks * spans, scratch_bytes(p, tiling), task);
}

}  // namespace dk::causal_conv::DK_ISA
