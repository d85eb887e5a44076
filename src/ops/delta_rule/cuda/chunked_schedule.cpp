// Decides on the host what the chunked kernels take, and whether long sequences are split.
#include <algorithm>
#include <cstdlib>

#include "ops/delta_rule/cuda/chunked/schedule.h"
#include "platform/cuda/device.h"

namespace dk::delta_rule::chunked {
namespace {

constexpr int64_t kMaxKeyDim = 256;
constexpr int64_t kMaxCount = int64_t{1} << 30U;  // Tokens and blocks are counted in 32 bits.
constexpr int64_t kShortestPiece = 128;
constexpr int64_t kMostPieces = 66;
constexpr int64_t kFewestPieces = 3;  // Two would run one after the other.
constexpr int64_t kMostOrderingAnchors = 16;

// Nanoseconds on an H100.
constexpr float kBlockStartTime = 5000;
constexpr float kChainStartTime = 3000;
constexpr float kChainStepTime = 1500;  // At K = 128.

struct Choice {
  const Variant* variant = nullptr;
  float time = 0;
};

class Planner {
 public:
  Planner(const Problem& p, const Context& context, std::span<const Variant> variants)
      : p_(p),
        variants_(variants),
        multiprocessors_(cuda::device_info(context.device.index).multiprocessors) {}

  // The best way to scan `pieces` pieces of equal length, and to compute M for `transitions`.
  [[nodiscard]] Choice pass(int64_t pieces, int64_t transitions, int64_t length) const {
    Choice best;
    for (const Variant& variant : variants_) {
      const auto slices = [&](int64_t columns) {
        return ceil_div<int64_t>(columns, variant.columns);
      };
      const int64_t blocks =
          p_.value_heads * (pieces * slices(p_.value_dim) + transitions * slices(p_.key_dim));
      const auto waves = static_cast<float>(ceil_div(blocks, multiprocessors_));
      const float rate = transitions > 0 && waves > 1 ? variant.summary_time : variant.scan_time;
      const float time = waves * (kBlockStartTime + rate * static_cast<float>(length));
      if (best.variant == nullptr || time < best.time) best = {&variant, time};
    }
    return best;
  }

  // Changes `plan` if splitting `sequences` sequences of this length beats scanning them whole.
  void try_splits(int64_t sequences, int64_t length, int64_t fewest, Plan& plan) const {
    const int64_t fill = 2 * multiprocessors_ / (sequences * p_.value_heads) + 1;
    const auto size = static_cast<float>(p_.key_dim) / 128;
    float best = pass(sequences, 0, length).time;
    for (int64_t m = fewest; m <= std::min({kMostPieces, length / kShortestPiece, fill}); ++m) {
      const Choice first = pass(sequences * (m - 1), sequences * (m - 2), length / m);
      const Choice last = pass(sequences * (m - 1), 0, length / m);
      const float chain =
          kChainStartTime + kChainStepTime * size * size * static_cast<float>(m - 2);
      if (first.time + chain + last.time >= best) continue;
      best = first.time + chain + last.time;
      plan.schedule.span = length / m;
      plan.schedule.split_from = kFewestPieces * plan.schedule.span;
      plan.summary = first.variant;
      plan.scan = last.variant;
    }
  }

  [[nodiscard]] bool has_several_waves() const {
    return p_.sequences.count * p_.value_heads > multiprocessors_;
  }

 private:
  const Problem& p_;
  std::span<const Variant> variants_;
  int64_t multiprocessors_;
};

bool has_aligned_gate(const View<4>& gate, bool per_channel) {
  return !per_channel || gate.has_aligned_rows(3, 4 * size_of(gate.dtype));
}

}  // namespace

Plan make_plan(const Problem& p, const Context& context, std::span<const Variant> variants) {
  const Sequences& sequences = p.sequences;
  const int64_t total = sequences.batch * sequences.tokens;
  const int64_t mean = total / sequences.count;
  const bool uneven = sequences.cu_seqlens && sequences.count > 1;
  const Planner planner(p, context, variants);

  Plan plan;
  plan.scan = planner.pass(sequences.count, 0, mean).variant;
  if (!context.invariant && !uneven) planner.try_splits(sequences.count, mean, kFewestPieces, plan);
  // Any one sequence might hold nearly all the tokens.
  if (!context.invariant && uneven) planner.try_splits(1, total, 2 * kFewestPieces, plan);

  Schedule& schedule = plan.schedule;
  if (uneven && !schedule.splits() && planner.has_several_waves()) {
    // Anchors then serve only to start long sequences first.
    schedule.span = std::max({4 * mean, total / kMostOrderingAnchors, kShortestPiece});
  }
  if (schedule.span <= total) schedule.anchors = ceil_div(total, schedule.span);
  if (schedule.splits()) {
    plan.workspace_bytes =
        sizeof(float) * schedule.anchors * p.value_heads * (p.value_dim + p.key_dim) * p.key_dim;
  }
  return plan;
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

bool needs_channel_gates(const Problem& p) {
  return p.g_per_channel || p.erase || p.write || p.q.dtype == DK_FLOAT16;
}

}  // namespace dk::delta_rule::chunked
