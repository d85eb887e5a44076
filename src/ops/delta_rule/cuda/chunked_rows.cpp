// The table rows of the chunked tensor-core kernels, and the measured times that plan their calls.
#include "ops/delta_rule/cuda/chunked/builds.h"
#include "ops/delta_rule/kernels.h"
#include "platform/cuda/hopper.h"

namespace dk::delta_rule {
namespace chunked {
namespace {

using Variants = std::span<const Variant>;

// Times are from an H100, with K = 128.
Variants portable_variants(const Problem& p) {
  static constexpr Variant kHead[] = {{launch_portable<BFloat16, Gates::kPerHead>, 64, 38, 34}};
  static constexpr Variant kChannel[] = {
      {launch_portable<BFloat16, Gates::kPerChannel>, 64, 73, 70}};
  static constexpr Variant kHalf[] = {{launch_portable<Float16, Gates::kPerChannel>, 64, 80, 76}};
  if (p.q.dtype == DK_FLOAT16) return kHalf;
  return needs_channel_gates(p) ? kChannel : kHead;
}

template <Variants (*kVariants)(const Problem&)>
size_t workspace_bytes(const Problem& p, const Context& context) {
  return make_plan({&p, 1}, context, kVariants(p)).workspace_bytes;
}

template <Variants (*kVariants)(const Problem&)>
void run(const Problem& p, const Context& context) {
  run_plan({&p, 1}, context, make_plan({&p, 1}, context, kVariants(p)));
}

}  // namespace

#ifdef DK_WITH_SM90
Variants hopper_variants(const Problem& p) {
  static constexpr Variant kHead[] = {{launch_hopper<Gates::kPerHead, 64>, 64, 23, 20},
                                      {launch_hopper<Gates::kPerHead, 128>, 128, 34, 27, true}};
  static constexpr Variant kChannel[] = {{launch_hopper<Gates::kPerChannel, 64>, 64, 57, 42},
                                         {launch_hopper<Gates::kPerChannel, 128>, 128, 80, 68}};
  return needs_channel_gates(p) ? kChannel : kHead;
}

namespace {

constexpr Variant kPremixed[] = {{launch_hopper<Gates::kPremixed, 64>, 64, 38, 33},
                                 {launch_hopper<Gates::kPremixed, 128>, 128, 48, 40, true}};
constexpr float kMixesStartTime = 10000;
constexpr float kMixTime = 47;  // For a token and head, on one SM.

// The mixes follow the summaries in the workspace.
Plan premixed_plan(const Problem& p, const Context& context) {
  Plan plan = make_plan({&p, 1}, context, kPremixed);
  Mixes& mixes = plan.schedule.mixes;
  mixes.tiles = p.sequences.tile_count(Mixes::kTokens);
  const int64_t count = mixes.tiles * p.value_heads;
  plan.workspace_bytes += count * Mixes::kBytes;
  plan.time += kMixesStartTime +
               kMixTime * Mixes::kTokens * static_cast<float>(count) /
                   static_cast<float>(cuda::device_info(context.device.index).multiprocessors);
  return plan;
}

Verdict premixed_supports(const Problem& p, const Context& context) {
  if (hopper_supports(p, context).kind != Verdict::kAccepts) {
    return declines("cuda_hopper does not take the call");
  }
  if (!p.g_per_channel) return declines("g is not per channel");
  if (context.invariant)
    return declines("its bits are not those of cuda_hopper, which large batches get");
  if (p.sequences.tile_count(Mixes::kTokens) > kMaxCount / p.value_heads) {
    return declines("there are more than 2^30 chunks");
  }
  // With more heads, a chunk is prepared at most twice anyway. The times alone would not tell, as
  // a packed call's are those of its worst case.
  const bool faster =
      3 * p.sequences.count * p.value_heads <=
          cuda::device_info(context.device.index).multiprocessors &&
      premixed_plan(p, context).time < make_plan({&p, 1}, context, hopper_variants(p)).time;
  return faster ? accepts() : defers("it pays only for few heads and long sequences");
}

size_t premixed_workspace_bytes(const Problem& p, const Context& context) {
  return premixed_plan(p, context).workspace_bytes;
}

void run_premixed(const Problem& p, const Context& context) {
  Plan plan = premixed_plan(p, context);
  Mixes& mixes = plan.schedule.mixes;
  const size_t before = plan.workspace_bytes - mixes.tiles * p.value_heads * Mixes::kBytes;
  mixes.data = static_cast<char*>(context.workspace) + before;
  launch_mixes(p, context, mixes);
  run_plan({&p, 1}, context, plan);
}

}  // namespace
#endif

}  // namespace chunked

const Kernel<Problem> kCudaChunked = {
    .name = "cuda_chunked",
    .backend = Backend::kCuda,
    .supports = chunked::supports,
    .workspace_bytes = chunked::workspace_bytes<chunked::portable_variants>,
    .run = chunked::run<chunked::portable_variants>,
};

#ifdef DK_WITH_SM90
const Kernel<Problem> kCudaHopperPremixed = {
    .name = "cuda_hopper_premixed",
    .backend = Backend::kCuda,
    .unavailable = cuda::needs_hopper,
    .supports = chunked::premixed_supports,
    .workspace_bytes = chunked::premixed_workspace_bytes,
    .run = chunked::run_premixed,
};

const Kernel<Problem> kCudaHopper = {
    .name = "cuda_hopper",
    .backend = Backend::kCuda,
    .unavailable = cuda::needs_hopper,
    .supports = chunked::hopper_supports,
    .workspace_bytes = chunked::workspace_bytes<chunked::hopper_variants>,
    .run = chunked::run<chunked::hopper_variants>,
};
#endif

}  // namespace dk::delta_rule
