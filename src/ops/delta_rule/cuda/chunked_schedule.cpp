// Decides on the host what the chunked kernels take, and whether long sequences are split.
#include <algorithm>
#include <cstdlib>

#include "ops/delta_rule/cuda/chunked/builds.h"
#include "platform/cuda/device.h"

namespace dk::delta_rule::chunked {
namespace {

constexpr int64_t kMaxKeyDim = 256;
constexpr int64_t kShortestPiece = 128;
constexpr int64_t kMostPieces = 66;
constexpr int64_t kFewestPieces = 3;  // Two would run one after the other.
constexpr int64_t kMostOrderingAnchors = 16;

// Nanoseconds on an H100.
constexpr float kBlockStartTime = 7000;
constexpr float kColdStartTime = 10000;  // Of a split: its launches find little in the caches.
constexpr float kChainStartTime = 3000;
constexpr float kChainStepTime = 1800;  // At K = 128.

struct Choice {
  const Variant* variant = nullptr;
  float time = 0;
};

class Planner {
 public:
  Planner(Scans scans, const Context& context, std::span<const Variant> variants)
      : p_(scans.front()),
        scans_(std::ssize(scans)),
        variants_(variants),
        multiprocessors_(cuda::device_info(context.device.index).multiprocessors) {}

  // The best way to scan `pieces` pieces of this length.
  [[nodiscard]] Choice scan(int64_t pieces, int64_t length) const {
    return fastest([&](const Variant& variant) {
      return time(scans_ * pieces * slices(p_.value_dim, variant.columns), variant.scan_time,
                  length);
    });
  }

  // The best way to scan the first of `count` pieces of each sequence, and summarise the middle.
  [[nodiscard]] Choice summarise(int64_t sequences, int64_t count, int64_t length) const {
    return fastest([&](const Variant& variant) {
      const int64_t each =
          scans_ * slices(p_.value_dim, variant.columns) + slices(p_.key_dim, variant.columns);
      const int64_t blocks = scans_ * slices(p_.value_dim, kNarrowestSlice) + (count - 2) * each;
      return std::max(time(sequences * blocks, variant.summary_time, length),
                      time(1, variants_.front().scan_time, length));
    });
  }

  // Changes `plan` if splitting `sequences` sequences of this length beats scanning them whole.
  void try_splits(int64_t sequences, int64_t length, int64_t fewest, Plan& plan) const {
    const int64_t fill = 2 * multiprocessors_ / (sequences * p_.value_heads) + 1;
    const auto size = static_cast<float>(p_.key_dim) / 128;
    const auto chain_waves = static_cast<float>(
        ceil_div(scans_ * p_.value_heads * slices(p_.value_dim, kChainColumns), multiprocessors_));
    plan.time = scan(sequences, length).time;
    for (int64_t m = fewest; m <= std::min({kMostPieces, length / kShortestPiece, fill}); ++m) {
      const Choice first = summarise(sequences, m, length / m);
      const Choice last = scan(sequences * (m - 1), length / m);
      const auto steps = static_cast<float>(sequences * (m - 2));
      const float chain = chain_waves * (kChainStartTime + kChainStepTime * size * size * steps);
      const float time = first.time + chain + last.time + kColdStartTime;
      if (time >= plan.time) continue;
      plan.time = time;
      plan.schedule.span = length / m;
      plan.schedule.split_from = kFewestPieces * plan.schedule.span;
      plan.summary = first.variant;
      // The widest variant can scan narrow slices too. Its code may still be in the instruction
      // cache, and it suits any short sequences beside the long one.
      const Variant* widest = &variants_.back();
      const bool narrows =
          last.variant != widest &&
          (has_several_waves() || (first.variant == widest && widest->narrows_freely));
      plan.scan = narrows ? widest : last.variant;
      plan.schedule.hurry_from = narrows ? 0 : kNever;
    }
  }

  // How many tokens each SM scans if all of them share the work evenly.
  [[nodiscard]] int64_t share(int64_t tokens, const Variant& variant) const {
    return scans_ * tokens * p_.value_heads * slices(p_.value_dim, variant.columns) /
           multiprocessors_;
  }

  [[nodiscard]] bool has_several_waves() const {
    return scans_ * p_.sequences.count * p_.value_heads > multiprocessors_;
  }

 private:
  static int64_t slices(int64_t columns, int width) { return ceil_div<int64_t>(columns, width); }

  [[nodiscard]] float time(int64_t blocks_per_head, float token_time, int64_t length) const {
    const auto waves =
        static_cast<float>(ceil_div(blocks_per_head * p_.value_heads, multiprocessors_));
    return waves * (kBlockStartTime + token_time * static_cast<float>(length));
  }

  template <class TimeOf>
  [[nodiscard]] Choice fastest(TimeOf time_of) const {
    Choice best;
    for (const Variant& variant : variants_) {
      const float time = time_of(variant);
      if (best.variant == nullptr || time < best.time) best = {&variant, time};
    }
    return best;
  }

  const Problem& p_;
  int64_t scans_;
  std::span<const Variant> variants_;
  int64_t multiprocessors_;
};

}  // namespace

Plan make_plan(Scans scans, const Context& context, std::span<const Variant> variants) {
  const Problem& p = scans.front();
  const Sequences& sequences = p.sequences;
  const int64_t total = sequences.batch * sequences.tokens;
  const int64_t mean = total / sequences.count;
  const bool uneven = sequences.cu_seqlens && sequences.count > 1;
  const Planner planner(scans, context, variants);

  Plan plan;
  plan.schedule.scans = static_cast<int>(scans.size());
  plan.scan = planner.scan(sequences.count, mean).variant;
  plan.time = planner.scan(sequences.count, sequences.tokens).time;
  if (!context.invariant && !uneven) planner.try_splits(sequences.count, mean, kFewestPieces, plan);
  // Any one sequence might hold nearly all the tokens.
  if (!context.invariant && uneven) planner.try_splits(1, total, 2 * kFewestPieces, plan);

  Schedule& schedule = plan.schedule;
  if (uneven && !schedule.splits() && planner.has_several_waves()) {
    // Anchors then serve only to start long sequences first.
    schedule.span = std::max({4 * mean, total / kMostOrderingAnchors, kShortestPiece});
    if (plan.scan->columns > kNarrowestSlice)
      schedule.hurry_from = planner.share(total, *plan.scan);
  }
  if (schedule.span <= total) {
    const bool starts_on_anchor = !sequences.cu_seqlens && sequences.count == 1;
    schedule.anchors = starts_on_anchor ? total / schedule.span : ceil_div(total, schedule.span);
  }
  if (schedule.splits()) {
    plan.workspace_bytes = sizeof(float) * schedule.scans * schedule.anchors * p.value_heads *
                           (p.value_dim + p.key_dim) * p.key_dim;
  }
  return plan;
}

Plan whole_plan(const Problem& p, const Variant& variant) {
  return {.scan = &variant,
          .time = kBlockStartTime + variant.scan_time * static_cast<float>(p.sequences.tokens)};
}

void run_plan(Scans scans, const Context& context, Plan plan) {
  if (plan.schedule.splits()) {
    plan.schedule.summaries = static_cast<float*>(context.workspace);
    plan.summary->launch(scans, context, plan.schedule, true);
    chain_summaries(scans.front(), context, plan.schedule);
  }
  plan.scan->launch(scans, context, plan.schedule, false);
}

bool has_aligned_gate(const View<4>& gate, bool per_channel) {
  return !per_channel || gate.has_aligned_rows(3, 4 * size_of(gate.dtype));
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  const Sequences& sequences = p.sequences;
  if (p.q.dtype == DK_FLOAT32) return declines("tensor cores would round fp32 inputs");
  if (sequences.count == 0 || sequences.tokens == 0) return declines("there are no tokens");
  if (p.value_decay || p.beta_per_channel) {
    return misses("it takes neither value_decay nor a beta for each channel");
  }
  if (p.key_dim > kMaxKeyDim) return misses("K is above 256");
  if (p.key_dim % 8 != 0 || p.value_dim % 8 != 0) return misses("K or V is not a multiple of 8");
  for (const View<4>* view : {&p.q, &p.k, &p.v, &p.o}) {
    if (*view && !view->has_aligned_rows(3, 16)) {
      return misses("the rows of q, k, v and o are not all dense and aligned to 16 bytes");
    }
  }
  if (!has_aligned_gate(p.g, p.g_per_channel) || !has_aligned_gate(p.erase, p.erase_per_channel) ||
      !has_aligned_gate(p.write, p.write_per_channel)) {
    return misses("the rows of a gate are not dense and aligned to four elements");
  }
  if (sequences.tokens > kMaxCount || p.value_dim > kMaxCount ||
      sequences.count * p.value_heads > kMaxCount / ceil_div<int64_t>(p.value_dim, 32)) {
    return misses("there are more than 2^30 tokens in a row, or blocks");
  }
  for (const View<4>* view : {&p.q, &p.k, &p.v, &p.o, &p.g, &p.beta, &p.erase, &p.write}) {
    if (std::abs(view->stride[1]) >= kMaxCount / 2) return misses("a token stride is 2^29 or more");
  }
  return accepts();
}

Verdict hopper_supports(const Problem& p, const Context& context) {
  if (const Verdict shared = supports(p, context); shared.kind != Verdict::kAccepts) return shared;
  if (p.q.dtype != DK_BFLOAT16) return declines("the inputs are not bf16");
  if (p.key_dim <= 64 || p.key_dim > 128) return declines("K is not between 72 and 128");
  const auto is_tile = [](const View<4>& gate, bool per_channel) {
    return !gate || (per_channel && gate.dtype == DK_BFLOAT16);
  };
  if (needs_channel_gates(p) &&
      (!p.g_per_channel || p.g.dtype == DK_FLOAT16 || !is_tile(p.erase, p.erase_per_channel) ||
       !is_tile(p.write, p.write_per_channel))) {
    return declines("g, erase and write are not all per channel and bf16 (g may be fp32)");
  }
  if (!BoxedTensors(p, 1).are_addressable()) {
    return declines("TMA needs positive strides and rows aligned to 16 bytes");
  }
  return accepts();
}

bool needs_channel_gates(const Problem& p) {
  return p.g_per_channel || p.erase || p.write || p.q.dtype == DK_FLOAT16;
}

}  // namespace dk::delta_rule::chunked
