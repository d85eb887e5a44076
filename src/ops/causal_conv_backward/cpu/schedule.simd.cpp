// Cuts a call into blocks of channels and spans of tokens. Each task sums its share of grad_weight
// and grad_bias in the workspace. The cuts follow from the sizes alone, so the bits do not depend
// on the number of threads.
#include "ops/causal_conv/cpu/spans.h"
#include "ops/causal_conv_backward/cpu/block.h"
#include "ops/causal_conv_backward/cpu/rows.h"
#include "platform/cpu/sequences.h"

namespace dk::causal_conv::backward::DK_ISA {
namespace {

namespace shared = causal_conv::DK_ISA;

constexpr int64_t kWantedTasks = 128;
constexpr int64_t kLeastSpan = 128;

Tiling choose_tiling(const Problem& p) {
  const causal_conv::Problem& f = p.forward;
  const bool transposes = shared::is_channel_first(f, f.x) ||
                          shared::is_channel_first(f, p.grad_y) ||
                          shared::is_channel_first(f, p.grad_x);
  // Rows are long, for memory's sake, unless they must also be read as columns.
  Tiling tiling = transposes ? Tiling{false, 64, 256} : Tiling{false, 512, 16};
  tiling.channels = lesser(tiling.channels, round_up(f.channels, kLanes));
  return tiling;
}

class Schedule {
 public:
  explicit Schedule(const Problem& p)
      : p_(p), tiling_(choose_tiling(p)), blocks_(ceil_div(p.forward.channels, tiling_.channels)) {
    const int64_t tokens = p.forward.sequences.batch * p.forward.sequences.tokens;
    const int64_t even_share = ceil_div(tokens, ceil_div(kWantedTasks, blocks_));
    span_ = round_up(greater(even_share, kLeastSpan), tiling_.strip);
    spans_ = greater(ceil_div(tokens, span_), int64_t{1});
    sums_ = p.sums_over_tokens() ? (1 + p.forward.width) * tiling_.channels : 0;
    cpu::Arena<float> arena;
    const Block unused(p, tiling_, nullptr, arena);
    scratch_bytes_ = arena.bytes();
  }

  // The tasks' scratch, if it is too large for the stack, then their sums.
  [[nodiscard]] size_t workspace_bytes() const {
    return cpu::workspace_for(scratch_bytes_) + blocks_ * spans_ * sums_ * sizeof(float);
  }

  void run(const Context& context) const {
    cpu::run_tasks(context, blocks_ * spans_, scratch_bytes_, [&](int64_t task, void* scratch) {
      run_span(task % blocks_, task / blocks_, sums_of(context, task), scratch);
    });
    if (sums_ == 0) return;
    cpu::run_tasks(context, blocks_, 0,
                   [&](int64_t block, void*) { write_totals(context, block); });
  }

 private:
  [[nodiscard]] float* sums_of(const Context& context, int64_t task) const {
    if (sums_ == 0) return nullptr;
    char* all = static_cast<char*>(context.workspace) + cpu::workspace_for(scratch_bytes_);
    return reinterpret_cast<float*>(all) + task * sums_;
  }

  void run_span(int64_t block_index, int64_t span_index, float* sums, void* scratch) const {
    if (sums != nullptr) memset(sums, 0, sums_ * sizeof(float));
    cpu::Arena<float> arena{static_cast<float*>(scratch)};
    Block block(p_, tiling_, sums, arena);
    block.select_channels(block_index * tiling_.channels);
    const Sequences& sequences = p_.forward.sequences;
    const TokenRange span = shared::span_of(sequences, span_index, span_);
    shared::for_each_sequence(sequences, span, [&](int64_t n, int64_t start) {
      const Sequence sequence = sequences[n];
      // The history has terms in grad_weight, whether or not its own gradient is wanted.
      const int64_t history =
          greater(p_.initial_columns, sequence.read_slot == kNoSlot ? 0 : p_.forward.width - 1);
      block.run(n, sequence, start >= span.begin ? -history : span.begin - start,
                lesser(span.end - start, sequence.length));
    });
  }

  void write_totals(const Context& context, int64_t block) const {
    float* totals = sums_of(context, block);
    for (int64_t span = 1; span < spans_; ++span) {
      add_row(totals, sums_of(context, span * blocks_ + block), sums_);
    }
    const int64_t first = block * tiling_.channels;
    const int64_t channels = lesser(tiling_.channels, p_.forward.channels - first);
    if (const View<1>& bias = p_.grad_bias) {
      store_tile(cpu::tile_at(bias, bias.offset(first), {}, {channels, bias.stride[0]}), totals, 0);
    }
    if (const View<2>& weight = p_.grad_weight) {
      store_tile(cpu::tile_at(weight, weight.offset(first), {p_.forward.width, weight.stride[1]},
                              {channels, weight.stride[0]}),
                 totals + tiling_.channels, tiling_.channels);
    }
  }

  const Problem& p_;
  Tiling tiling_;
  int64_t blocks_;
  int64_t span_;
  int64_t spans_;
  int64_t sums_;  // Of a task
  size_t scratch_bytes_;
};

}  // namespace

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return Schedule(p).workspace_bytes();
}

void run(const Problem& p, const Context& context) {
  cpu::zero_gaps(p.forward.sequences, p.grad_x, p.forward.channels);
  cpu::zero_gaps(p.forward.sequences, p.grad_residual, p.forward.channels);
  Schedule(p).run(context);
}

}  // namespace dk::causal_conv::backward::DK_ISA
