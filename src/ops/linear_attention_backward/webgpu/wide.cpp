// The gradients of linear attention without states. linear_attention/webgpu/wide.h has the
// formulas.
#include "ops/linear_attention/webgpu/wide.h"

#include "ops/linear_attention_backward/kernels.h"

namespace dk::linear_attention::backward {
namespace {

using wgsl::Terms;
using wgsl::Triangle;

// What lies in the workspace, in this order. Terms that are not needed have no parts.
struct Plan {
  Plan(const Problem& p, const Context& context) : scores(wgsl::score_terms(p.forward, context)) {
    const linear_attention::Problem& f = p.forward;
    grad_scores = {1, scores.batch, scores.tokens, f.heads, scores.tokens, scores.end()};
    slopes = {
        p.grad_per_head ? scores.batch * scores.tokens : 0, 1, 1, f.heads, 1, grad_scores.end()};
    grad_v = {
        f.shared_value ? f.heads : 0, scores.batch, scores.tokens, 1, f.value_dim, slopes.end()};
  }

  Terms scores, grad_scores, slopes, grad_v;
};

void run(const Problem& p, const Context& context) {
  const linear_attention::Problem& f = p.forward;
  const Plan plan(p, context);
  const View<5> products = plan.grad_scores.view(context);
  wgsl::multiply(f, context, p.grad_o, f.v, f.value_dim, plan.grad_scores, products,
                 Triangle::kLowerOut);
  const View<4> scores = wgsl::make_scores(f, context, products,
                                           p.grad_per_head ? plan.slopes.view(context) : View<5>{});
  if (p.grad_per_head) plan.slopes.add_up(context, p.grad_per_head);

  const View<4> grad_scores = wgsl::first_part(products);
  wgsl::apply(f, context, grad_scores, f.k, f.key_dim, p.grad_q,
              f.key_is_query ? Triangle::kNone : Triangle::kLowerLeft);
  if (p.grad_k) {
    wgsl::apply(f, context, wgsl::flipped(grad_scores), f.q, f.key_dim, p.grad_k,
                Triangle::kUpperLeft);
  }

  // Each head gives one part of a shared v's gradient.
  View<4> of_heads = wgsl::first_part(plan.grad_v.view(context));
  of_heads.stride[2] = plan.grad_v.outputs();
  wgsl::apply(f, context, wgsl::flipped(scores), p.grad_o, f.value_dim,
              f.shared_value ? of_heads : p.grad_v, Triangle::kUpperLeft);
  if (f.shared_value) plan.grad_v.add_up(context, f.sequences, p.grad_v);
}

Verdict supports(const Problem& p, const Context& context) {
  if (p.grad_final_state || p.grad_initial_state || p.grad_history) {
    return declines("it keeps no states");
  }
  return wgsl::supports_wide(p.forward, context, p.grad_per_head ? 12 : 6);
}

size_t workspace_bytes(const Problem& p, const Context& context) {
  return Plan(p, context).grad_v.end();
}

}  // namespace

constinit const Kernel<Problem> kWebGpuWide = {.name = "webgpu_wide",
                                               .backend = Backend::kWebGpu,
                                               .supports = supports,
                                               .workspace_bytes = workspace_bytes,
                                               .run = run};

}  // namespace dk::linear_attention::backward
