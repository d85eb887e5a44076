#include "support/delta_rule_backward_case.h"

namespace dk::test {

DeltaRuleBackwardCall::DeltaRuleBackwardCall(const DeltaRuleCase& spec) : DeltaRuleCall(spec) {
  Random random(~spec.seed);
  reverse(spec.batch, random);
  add_gradient("grad_q", q);
  add_gradient("grad_k", k);
  add_gradient("grad_g", g);
  add_gradient("grad_beta", beta);
  add_gradient("grad_erase", erase);
  add_gradient("grad_write", write);
  add_gradient("grad_value_decay", value_decay);
  add_gradient("grad_a_log", a_log, /*per_token=*/false);
  add_gradient("grad_dt_bias", dt_bias, /*per_token=*/false);
  grad_output.lay_out(spec.input_layout);
  for (Tensor* tensor : token_outputs()) tensor->lay_out(spec.output_layout);
  for (Tensor* state : {&grad_final_state, &final_state}) state->lay_out(spec.pool_layout, 0);
}

std::unique_ptr<Call> DeltaRuleBackwardCall::clone() const {
  return std::make_unique<DeltaRuleBackwardCall>(*this);
}

std::vector<Tensor*> DeltaRuleBackwardCall::token_inputs() {
  std::vector<Tensor*> inputs = DeltaRuleCall::token_inputs();
  inputs.push_back(&grad_output);
  return inputs;
}

void DeltaRuleBackwardCall::leave_out(const std::string& name) {
  std::erase_if(gradients, [&](const Gradient& gradient) { return name == gradient.name; });
}

Entry DeltaRuleBackwardCall::bind(Placer& placer) const {
  const dk_delta_rule_args forward = bind_inputs(placer);
  const dk_delta_rule_backward_args unlinked = {
      .struct_size = sizeof(unlinked),
      .grad_o = placer.input("grad_o", grad_output),
      .grad_final_state = placer.input("grad_final_state", grad_final_state),
      .grad_q = placer.gradient("grad_q"),
      .grad_k = placer.gradient("grad_k"),
      .grad_v = placer.output(),
      .grad_g = placer.gradient("grad_g"),
      .grad_beta = placer.gradient("grad_beta"),
      .grad_erase = placer.gradient("grad_erase"),
      .grad_write = placer.gradient("grad_write"),
      .grad_value_decay = placer.gradient("grad_value_decay"),
      .grad_a_log = placer.gradient("grad_a_log"),
      .grad_dt_bias = placer.gradient("grad_dt_bias"),
      .grad_initial_state = placer.final_state()};
  return [forward, unlinked](const dk_call* call, dk_plan* plan) {
    dk_delta_rule_backward_args args = unlinked;
    args.forward = &forward;
    return plan != nullptr ? dk_delta_rule_backward_plan(&args, call, plan)
                           : dk_delta_rule_backward(&args, call);
  };
}

DeltaRuleCase with_raw_inputs(DeltaRuleCase spec) {
  spec.decay_form = DK_DECAY_SOFTPLUS;
  spec.gate_form = DK_GATE_SIGMOID;
  spec.normalize_qk = true;
  return spec;
}

std::vector<DeltaRuleCase> typical_delta_rule_backwards(const Batch& batch, bool few) {
  std::vector<DeltaRuleCase> cases = {with_raw_inputs({kGdn, DK_BFLOAT16, 128, 128, batch}),
                                      {kKda, DK_BFLOAT16, 128, 128, batch, 1, 1},
                                      {kGdn2, DK_FLOAT16, 64, 64, batch, 1, 1},
                                      with_raw_inputs({kGdn, DK_FLOAT32, 19, 37, batch})};
  if (few) return cases;
  cases.push_back({kGdn, DK_FLOAT16, 96, 192, batch, 1, 1});
  cases.push_back(with_raw_inputs({kGdn2, DK_BFLOAT16, 64, 64, batch}));
  cases.push_back(with_raw_inputs({kKda, DK_FLOAT32, 40, 24, batch}));
  return cases;
}

}  // namespace dk::test
