// The general kernel: the recurrent steps in float64.
#include "ops/linear_attention/cpu/scalar_math.h"
#include "ops/linear_attention_backward/cpu/recurrent.h"
#include "ops/linear_attention_backward/cpu/rows.h"

namespace dk::linear_attention::backward {
namespace {

constexpr linear_attention::Steps kForward = linear_attention::Recurrent<ScalarMath>::steps();
constexpr Steps kSteps = Recurrent<ScalarMath>::steps(kForward);

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return scheduled_workspace_bytes(p, Form::kRecurrent, kSteps);
}

void run(const Problem& p, const Context& context) {
  run_scheduled(p, context, Form::kRecurrent, kSteps);
}

}  // namespace

constinit const Kernel<Problem> kCpuGeneral = {.name = "cpu_general",
                                               .backend = Backend::kCpu,
                                               .general = true,
                                               .workspace_bytes = workspace_bytes,
                                               .run = run};

}  // namespace dk::linear_attention::backward
