// The steps of the wide kernels' forward pass. wide/passes.h has the formula.
#include "ops/linear_attention/cuda/common.h"
#include "ops/linear_attention/cuda/wide/pipeline.h"
#include "ops/linear_attention/kernels.h"
#include "platform/cuda/hopper.h"

namespace dk::linear_attention {
namespace wide {
namespace {

size_t walk(const Problem& p, const Context& context, const Multiplier& multiplier, bool launches) {
  Pipeline steps(p, context, multiplier, launches);
  const Given o = {p.o, p.value_dim};
  if (p.sequences.cu_seqlens) steps.launch(close_gaps, Gaps{{o}, {static_cast<int>(p.heads)}});
  const Matrix q = steps.operand(p.q, p.heads, p.key_dim);
  const Matrix k = p.key_is_query ? q : steps.operand(p.k, p.heads, p.key_dim);
  const Matrix v = steps.operand(p.v, steps.value_heads(), p.value_dim);

  const Masking masking = {steps.scores(q, k),
                           steps.take_operand(Rows::kPositions, steps.frame().chunks.size)};
  steps.launch(mask, masking);
  const Term within = {masking.masked, v, Form::kAB, Depth::kEarlierTokens};
  Matrix o_within;
  if (p.initial_state || steps.chains()) {
    o_within = steps.product(within, Rows::kPositions, p.value_dim);
  } else {
    steps.write_product({within}, p.o, p.value_dim);
  }

  const Matrix written =
      steps.needs_values(p.final_state) ? steps.weighted(p.v, v, Weight::kWrite) : Matrix{};
  if (const Matrix states = steps.carry({}, p.initial_state, p.final_state, k, written)) {
    const Ends stateless = {.first = !p.initial_state};
    without_fallback([&] {
      const Matrix across = steps.product({q, states, Form::kAB, Depth::kChannels, stateless},
                                          Rows::kPositions, p.value_dim);
      steps.launch(join, Joining{o_within, across, stateless, Weight::kRead, o});
    });
  }
  return steps.workspace_bytes();
}

Verdict supports_forward(const Problem& p, const Context& context) {
  return supports(p, context, {p.o});
}

template <const Multiplier& kMultiplier>
using Row = Walks<Problem, walk, kMultiplier>;

}  // namespace
}  // namespace wide

#ifdef DK_WITH_SM90
constinit const Kernel<Problem> kCudaHopperWide = {
    .name = "cuda_hopper_wide",
    .backend = Backend::kCuda,
    .unavailable = cuda::needs_hopper,
    .supports = wide::supports_forward,
    .workspace_bytes = wide::Row<wide::kHopper>::workspace_bytes,
    .run = wide::Row<wide::kHopper>::run};
#endif

constinit const Kernel<Problem> kCudaWide = {
    .name = "cuda_wide",
    .backend = Backend::kCuda,
    .supports = wide::supports_forward,
    .workspace_bytes = wide::Row<wide::kPortable>::workspace_bytes,
    .run = wide::Row<wide::kPortable>::run};

}  // namespace dk::linear_attention
