// The table row of cuda_step, and its build for every card, whose blocks take a whole group each.
#include "ops/mixer/cuda/step.cuh"
#include "ops/mixer/kernels.h"
#include "platform/cuda/device.h"

namespace dk::mixer {
namespace step {
namespace {

constexpr int64_t kLongestMeanDraft = 8;

const char* obstacle(const Problem& p) {
  const delta_rule::Problem& rule = p.rule;
  if (greater(rule.sequences.count, rule.key_heads) > cuda::kMaxGridYZ)
    return "N or Hk is above 65535";
  if (rule.key_dim > kKeys || rule.value_dim > kValues || rule.key_dim % 4 != 0 ||
      rule.value_dim % 4 != 0) {
    return "K and V are not both multiples of 4 up to 128";
  }
  if (greater(p.width, p.columns) > kTaps) return "W or S is above 4";
  if (p.capacity > kMostEntries) return "the journal's L is above 16";
  if (rule.final_state.dtype == DK_FLOAT16) return "the state is float16";
  if (!moves_in_quads(p, 2) && !moves_in_quads(p, 3)) {
    return "the state's rows are not aligned runs of four elements";
  }
  if (p.journal && !p.journal.has_aligned_rows(3, 16)) {
    return "the journal's rows are not aligned to 16 bytes";
  }
  if (!Args::fit(p)) return "a stride within a sequence is above 2 GiB";
  return nullptr;
}

Verdict supports(const Problem& p, const Context& context) {
  const Sequences& sequences = p.rule.sequences;
  const bool computes = !p.commits && p.handover.limit > 0;
  if (context.invariant && (computes || p.journal)) {
    return declines("its bits differ from those of longer calls");
  }
  if (sequences.count == 0) return declines("there are no sequences");
  if (p.checkpoints.per_sequence > 0) return declines("it stores no checkpoints");
  // Only to store states that were handed over, the general kernel is not much slower.
  if (const char* reason = obstacle(p))
    return p.handover.limit == 0 ? declines(reason) : misses(reason);
  const int64_t drafts = greater(p.capacity, p.slots_per_sequence);
  const int64_t longest =
      sequences.cu_seqlens
          ? sequences.count * greater<int64_t>(kTile, lesser(drafts, kLongestMeanDraft))
          : greater<int64_t>(kTile, drafts);
  return p.handover || sequences.tokens <= longest ? accepts() : defers("the sequences are long");
}

// The limits are from an H100. Clusters do not fill every SM, and kRolesApart has one to itself.
void run(const Problem& p, const Context& context) {
#ifdef DK_WITH_SM90
  const cuda::DeviceInfo& device = cuda::device_info(context.device.index);
  if (device.capability == 90 && is_usual(p)) {
    const int64_t halves = 2 * p.rule.sequences.count * p.rule.value_heads;
    Build build = 2 * halves <= device.multiprocessors ? Build::kRolesApart : Build::kHalfHeads;
    if (2 * halves > 3 * int64_t{device.multiprocessors} || p.members > kMostClusteredMembers) {
      build = Build::kWholeHeads;
    }
    return launch_usual(p, context, build, /*prefetch=*/build != Build::kWholeHeads);
  }
#endif
  launch<8, false, false>(p, context, /*prefetch=*/false);
}

}  // namespace
}  // namespace step

constinit const Kernel<Problem> kCudaStep = {
    .name = "cuda_step", .backend = Backend::kCuda, .supports = step::supports, .run = step::run};

}  // namespace dk::mixer
