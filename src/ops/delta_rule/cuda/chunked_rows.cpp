// The table rows of the chunked tensor-core kernels, and the measured times that plan their calls.
#include "ops/delta_rule/cuda/chunked/builds.h"
#include "ops/delta_rule/kernels.h"
#include "platform/cuda/device.h"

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
  return make_plan(p, context, kVariants(p)).workspace_bytes;
}

// Only the last launch writes a state.
template <Variants (*kVariants)(const Problem&)>
void run(const Problem& p, const Context& context) {
  Plan plan = make_plan(p, context, kVariants(p));
  if (plan.schedule.splits()) {
    plan.schedule.summaries = static_cast<float*>(context.workspace);
    plan.summary->launch(p, context, plan.schedule, true);
    chain_summaries(p, context, plan.schedule);
  }
  plan.scan->launch(p, context, plan.schedule, false);
}

#ifdef DK_WITH_SM90
Variants hopper_variants(const Problem& p) {
  static constexpr Variant kHead[] = {{launch_hopper<Gates::kPerHead, 64>, 64, 23, 20},
                                      {launch_hopper<Gates::kPerHead, 128>, 128, 34, 27, true}};
  static constexpr Variant kChannel[] = {{launch_hopper<Gates::kPerChannel, 64>, 64, 57, 42},
                                         {launch_hopper<Gates::kPerChannel, 128>, 128, 80, 68}};
  return needs_channel_gates(p) ? kChannel : kHead;
}

const char* needs_hopper(dk_device device) {
  return cuda::device_info(device.index).capability == 90 ? nullptr : "it needs an sm_90 card";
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
#endif

}  // namespace
}  // namespace chunked

const Kernel<Problem> kCudaChunked = {
    .name = "cuda_chunked",
    .backend = Backend::kCuda,
    .supports = chunked::supports,
    .workspace_bytes = chunked::workspace_bytes<chunked::portable_variants>,
    .run = chunked::run<chunked::portable_variants>,
};

#ifdef DK_WITH_SM90
const Kernel<Problem> kCudaHopper = {
    .name = "cuda_hopper",
    .backend = Backend::kCuda,
    .unavailable = chunked::needs_hopper,
    .supports = chunked::hopper_supports,
    .workspace_bytes = chunked::workspace_bytes<chunked::hopper_variants>,
    .run = chunked::run<chunked::hopper_variants>,
};
#endif

}  // namespace dk::delta_rule
