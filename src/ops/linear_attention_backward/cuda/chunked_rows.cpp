// The table rows of the chunked backward pass: both scans, the chunks' gradients, the decay's sums.
#include "ops/linear_attention_backward/cuda/chunked/builds.h"
#include "ops/linear_attention_backward/kernels.h"
#include "platform/cuda/hopper.h"

namespace dk::linear_attention::backward {
namespace {

chunked::Job make_job(const Problem& p, const Context& context, int chunk) {
  chunked::Job job(p.forward, context, chunk);
  job.add_reverse(p.grad_o, {p.grad_final_state, p.grad_initial_state}, p.grad_v);
  return job;
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  if (p.grad_history) return declines("it takes no gradient of the history");
  return chunked::supports(p.forward, {p.grad_o, p.grad_q, p.grad_k, p.grad_v});
}

template <const chunked::Build& kBuild>
size_t workspace_bytes(const Problem& p, const Context& context) {
  const chunked::Job job = make_job(p, context, kBuild.chunk);
  return job.checkpoint_bytes() + DecaySums(p, ceil_div(job.keys, job.chunk), nullptr).bytes();
}

template <const chunked::Build& kBuild, auto kLaunchGradients>
void run(const Problem& p, const Context& context) {
  const chunked::Job job = make_job(p, context, kBuild.chunk);
  const DecaySums sums(p, ceil_div(job.keys, job.chunk),
                       static_cast<char*>(context.workspace) + job.checkpoint_bytes());
  if (job.needs_scan(false) || job.needs_scan(true)) kBuild.scan(job, context);
  kLaunchGradients(job, context, {p.grad_q, p.grad_k, sums});
  add_decay_sums(p, context, sums);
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
