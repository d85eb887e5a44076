// Cuts a call into blocks of channels and spans of tokens, and shares them among threads.
#include "ops/causal_conv/cpu/block.h"
#include "ops/causal_conv/cpu/rows.h"
#include "platform/cpu/threads.h"

namespace dk::causal_conv::DK_ISA {
namespace {

// Outputs for which a task is worth loading its weights, and a thread worth waking.
constexpr int64_t kTaskOutputs = 131072;
constexpr int64_t kLeastThreadOutputs = 4096;

Tiling choose_tiling(const Problem& p) {
  const Sequences& sequences = p.sequences;
  const bool long_sequences = sequences.batch * sequences.tokens >= 16 * sequences.count;
  const auto channel_first = [&](const View<3>& view) {
    return long_sequences && view.stride[1] == 1 && view.stride[2] != 1;
  };
  const bool along_tokens = channel_first(p.x) && !p.seq_idx;
  const bool transposes =
      channel_first(p.x) != along_tokens || (p.y && channel_first(p.y) != along_tokens);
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

void zero_outputs(const Problem& p, TokenRange gap) {
  if (!p.y || gap.begin >= gap.end) return;
  cpu::fill_with_zeros(cpu::tile_at(p.y, p.y.offset(0, gap.begin),
                                    {gap.end - gap.begin, p.y.stride[1]},
                                    {p.channels, p.y.stride[2]}));
}

// Tokens of all rows count as one line. A task takes the part of each sequence that lies in its
// span of that line, with each cut moved forward until no tap reaches the initial state.
void run_span(const Problem& p, Block& block, TokenRange span) {
  const Sequences& sequences = p.sequences;
  const auto start = [&](int64_t n) {
    return sequences.cu_seqlens ? sequences.boundary(n) : n * sequences.tokens;
  };
  int64_t n = 0;  // The first sequence that ends at the span's start or later.
  for (int64_t high = sequences.count; n < high;) {
    const int64_t middle = (n + high) / 2;
    if (start(middle + 1) < span.begin) {
      n = middle + 1;
    } else {
      high = middle;
    }
  }
  for (; n < sequences.count && start(n) < span.end; ++n) {
    const Sequence sequence = sequences[n];
    const auto cut = [&](int64_t position) {
      const int64_t token = position - start(n);
      return token <= 0 ? 0 : lesser(greater(token, p.width - 1), sequence.length);
    };
    const int64_t begin = cut(span.begin);
    const int64_t end = cut(span.end);
    if (begin < end || start(n) >= span.begin) block.run(n, sequence, begin, end);
  }
}

}  // namespace

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return cpu::workspace_for(scratch_bytes(p, choose_tiling(p)));
}

void run(const Problem& p, const Context& context) {
  const int64_t threads = cpu::thread_count(context);
  zero_outputs(p, p.sequences.leading_gap());
  zero_outputs(p, p.sequences.trailing_gap());

  const Tiling tiling = choose_tiling(p);
  const int64_t blocks = ceil_div(p.channels, tiling.channels);
  const int64_t tokens = p.sequences.batch * p.sequences.tokens;
  const int64_t channels = lesser(p.channels, tiling.channels);
  const int64_t even_share = ceil_div(tokens, ceil_div(threads, blocks));
  const int64_t span =
      lesser(greater(even_share, kLeastThreadOutputs / channels), kTaskOutputs / channels);
  const int64_t spans = greater(ceil_div(tokens, span), int64_t{1});
  const auto task = [&](int64_t index, void* scratch) {
    const int64_t part = tiling.along_tokens ? index % spans : index / blocks;
    cpu::Arena<float> arena{static_cast<float*>(scratch)};
    Block block(p, tiling, arena);
    block.select_channels((tiling.along_tokens ? index / spans : index % blocks) * tiling.channels);
    // The last span is open, for empty sequences at the very end.
    run_span(p, block, {part * span, part + 1 < spans ? (part + 1) * span : tokens + 1});
  };
  cpu::run_tasks(context, blocks * spans, scratch_bytes(p, tiling), task);
}

}  // namespace dk::causal_conv::DK_ISA
