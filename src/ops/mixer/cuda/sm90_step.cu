// The table row of cuda_hopper_step: cuda_step for the shapes and dtypes of today's models.
#include "ops/mixer/cuda/sm90_step.cuh"
#include "ops/mixer/kernels.h"
#include "platform/cuda/hopper.h"

namespace dk::mixer {
namespace step {
namespace {

constexpr int kMostClusterBlocks = 8;

Verdict supports(const Problem& p, const Context& context) {
  const Verdict portable = kCudaStep.supports(p, context);
  if (portable.kind > Verdict::kDefers) return declines(portable.reason);
  const delta_rule::Problem& rule = p.rule;
  const View<4>& pool = rule.final_state;
  if (rule.key_dim != kKeys || rule.value_dim != kValues) return declines("K or V is not 128");
  if (p.width != kTaps || p.conv_bias) return declines("W is not 4, or there is a conv_bias");
  if (p.qkv.dtype != DK_BFLOAT16 || p.conv_weight.dtype != DK_BFLOAT16 ||
      p.conv_state.dtype != DK_BFLOAT16) {
    return declines("qkv, conv_weight and conv_state are not all bfloat16");
  }
  const bool dense_filters = p.conv_weight.stride[0] == kTaps && p.conv_weight.stride[1] == 1 &&
                             reinterpret_cast<uintptr_t>(p.conv_weight.data) % 16 == 0;
  const int axis = moves_in_quads(p, 2) ? 2 : 3;
  if (!dense_filters || !pool.has_aligned_rows(axis, 16) || pool.stride[5 - axis] != kKeys) {
    return declines("conv_weight or a head's state is not dense and aligned to 16 bytes");
  }
  if (!p.qkv.has_aligned_rows(2, 8) || !p.z.has_aligned_rows(3, 8) ||
      !rule.o.has_aligned_rows(3, 8)) {
    return declines("the rows of qkv, z and y are not dense and aligned to 8 bytes");
  }
  const View<3>& histories = p.conv_state;
  const bool dense_slots =
      histories.stride[1] == p.columns && histories.stride[2] == 1 &&
      View<2>{histories.data, DK_BFLOAT16, {histories.stride[0], 1}}.has_aligned_rows(1, 8);
  if (!dense_slots && !histories.has_aligned_rows(1, 8)) {
    return declines("conv_state is not dense in one of the two orders, and aligned to 8 bytes");
  }
  return portable;
}

// The limit is from an H100.
void run(const Problem& p, const Context& context) {
  const int64_t halves = 2 * p.rule.sequences.count * p.rule.value_heads;
  const bool sliced = 2 * p.members <= kMostClusterBlocks &&
                      halves <= 2 * cuda::device_info(context.device.index).multiprocessors;
  with_pool_type(p, [&]<class T, bool kKeysDense>() {
    sliced ? launch_hopper_step<StateTile<T, kKeysDense, kSide>>(p, context)
           : launch_hopper_step<StateTile<T, kKeysDense>>(p, context);
  });
}

}  // namespace
}  // namespace step

constinit const Kernel<Problem> kCudaHopperStep = {.name = "cuda_hopper_step",
                                                   .backend = Backend::kCuda,
                                                   .unavailable = cuda::needs_hopper,
                                                   .supports = step::supports,
                                                   .run = step::run};

}  // namespace dk::mixer
