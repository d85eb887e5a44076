// The table rows of the chunked backward pass: both scans, the chunks' gradients, the decay's sums.
#include "ops/linear_attention_backward/cuda/chunked/builds.h"
#include "ops/linear_attention_backward/kernels.h"
#include "platform/cuda/hopper.h"

namespace dk::linear_attention::backward {
namespace {

// The workspace holds the checkpoints, the decay's sums, and perhaps v's gradient for each head.
struct Plan {
  Plan(const Problem& p, const Context& context, int chunk)
      : job(p.forward, context, chunk), sums(p, ceil_div(job.keys, chunk), nullptr) {
    job.add_reverse(p.grad_o, {p.grad_final_state, p.grad_initial_state}, p.grad_v);
    bytes = job.checkpoint_bytes();
    const auto take = [&](size_t size) -> void* {
      bytes += size;
      return context.workspace == nullptr ? nullptr
                                          : static_cast<char*>(context.workspace) + bytes - size;
    };
    sums.data = static_cast<float*>(take(sums.bytes()));
    // A block that sums over the heads takes them in turn, which leaves a small call's SMs idle.
    const int summing_blocks = job.chunks * ceil_div(job.values, chunk);
    separates_heads = p.forward.shared_value && !context.invariant &&
                      3 * summing_blocks <= cuda::device_info(context.device.index).multiprocessors;
    if (!separates_heads) return;
    const int64_t token = p.forward.heads * p.forward.value_dim;
    const int64_t row = p.forward.sequences.tokens * token;
    job.out = {take(p.forward.sequences.batch * row * sizeof(BFloat16)),
               DK_BFLOAT16,
               {row, token, job.values, 1}};
    job.out_heads = job.heads;
  }

  chunked::Job job;
  DecaySums sums;
  bool separates_heads;
  size_t bytes;
};

Verdict supports(const Problem& p, const Context& /*context*/) {
  if (p.grad_history) return declines("it takes no gradient of the history");
  return chunked::supports(p.forward, {p.grad_o, p.grad_q, p.grad_k, p.grad_v});
}

template <const chunked::Build& kBuild>
size_t workspace_bytes(const Problem& p, const Context& context) {
  return Plan(p, context, kBuild.chunk).bytes;
}

template <const chunked::Build& kBuild, auto kLaunchGradients>
void run(const Problem& p, const Context& context) {
  const Plan plan(p, context, kBuild.chunk);
  const chunked::Job& job = plan.job;
  if (job.needs_scan(false) || job.needs_scan(true)) kBuild.scan(job, context);
  kLaunchGradients(job, context, {p.grad_q, p.grad_k, plan.sums});
  if (plan.separates_heads) chunked::launch_head_sums(job, context, p.grad_v);
  add_decay_sums(p, context, plan.sums);
}

}  // namespace

constinit const Kernel<Problem> kCudaChunked = {
    .name = "cuda_chunked",
    .backend = Backend::kCuda,
    .supports = supports,
    .workspace_bytes = workspace_bytes<chunked::kPortableBuild>,
    .run = run<chunked::kPortableBuild, chunked::launch_portable_gradients>,
};

#ifdef DK_WITH_SM90
constinit const Kernel<Problem> kCudaHopper = {
    .name = "cuda_hopper",
    .backend = Backend::kCuda,
    .unavailable = cuda::needs_hopper,
    .supports =
        [](const Problem& p, const Context& context) {
          return chunked::on_hopper(supports(p, context), p.forward, context, p.grad_o);
        },
    .workspace_bytes = workspace_bytes<chunked::kHopperBuild>,
    .run = run<chunked::kHopperBuild, chunked::launch_hopper_gradients>,
};
#endif

}  // namespace dk::linear_attention::backward
