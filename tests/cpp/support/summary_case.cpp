#include "support/summary_case.h"

#include <cmath>

namespace dk::test {
namespace {

DeltaRuleCase with_final_state_only(DeltaRuleCase spec) {
  spec.batch.states = States::kFinal;
  return spec;
}

}  // namespace

SummaryCall::SummaryCall(const DeltaRuleCase& spec) : DeltaRuleCall(with_final_state_only(spec)) {
  output = Tensor(spec.state_dtype,
                  {spec.batch.sequence_count(), spec.value_heads, spec.key_dim, spec.key_dim}, NAN);
  output.lay_out(spec.pool_layout, 0);
}

std::unique_ptr<Call> SummaryCall::clone() const { return std::make_unique<SummaryCall>(*this); }

Entry SummaryCall::bind(Placer& placer) const {
  const dk_delta_rule_summary_args args = {.struct_size = sizeof(args),
                                           .k = placer.input("k", k),
                                           .v = placer.input("v", v),
                                           .g = placer.input("g", g),
                                           .beta = placer.input("beta", beta),
                                           .erase = placer.input("erase", erase),
                                           .write = placer.input("write", write),
                                           .a_log = placer.input("a_log", a_log),
                                           .dt_bias = placer.input("dt_bias", dt_bias),
                                           .cu_seqlens = placer.input("cu_seqlens", cu_seqlens),
                                           .transition = placer.output(),
                                           .offset = placer.final_state(),
                                           .qk_eps = qk_eps ? &*qk_eps : nullptr,
                                           .lower_bound = options.lower_bound,
                                           .decay_form = options.decay_form,
                                           .gate_form = options.gate_form,
                                           .state_layout = options.state_layout,
                                           .head_order = options.head_order,
                                           .normalize_qk = options.normalize_qk};
  return [args](const dk_call* call, dk_plan* plan) {
    return plan != nullptr ? dk_delta_rule_summary_plan(&args, call, plan)
                           : dk_delta_rule_summary(&args, call);
  };
}

Tensor apply_summary(const Tensor& transition, const Tensor& state, const Tensor& offset,
                     dk_state_layout layout) {
  // Transposed matrices multiply in the other order.
  const Tensor& left = layout == DK_STATE_VK ? state : transition;
  const Tensor& right = layout == DK_STATE_VK ? transition : state;
  const int64_t rows = left.shape[2];
  const int64_t depth = left.shape[3];
  const int64_t columns = right.shape[3];
  Tensor result(DK_FLOAT64, state.shape);
  result.generate([&](int64_t at) {
    const int64_t row = at / columns;  // Counted through all matrices.
    double sum = offset ? offset.values[at] : 0;
    for (int64_t i = 0; i < depth; ++i) {
      sum += left.values[row * depth + i] *
             right.values[(row / rows * depth + i) * columns + at % columns];
    }
    return sum;
  });
  return result;
}

}  // namespace dk::test
