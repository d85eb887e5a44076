// The backward pass of a delta-rule case.
#pragma once

#include "support/delta_rule_case.h"

namespace dk::test {

// Asks for every gradient. `output` is grad_v.
class DeltaRuleBackwardCall : public DeltaRuleCall {
 public:
  explicit DeltaRuleBackwardCall(const DeltaRuleCase& spec);

  [[nodiscard]] std::unique_ptr<Call> clone() const override;
  [[nodiscard]] Entry bind(Placer& placer) const override;
  std::vector<Tensor*> token_inputs() override;

  // Stops asking for a gradient.
  void leave_out(const std::string& name);
};

// As typical_delta_rules, with some cases taking raw gates, q and k, as in training.
std::vector<DeltaRuleCase> typical_delta_rule_backwards(const Batch& batch, bool few);

// The same case with raw gates, q and k.
DeltaRuleCase with_raw_inputs(DeltaRuleCase spec);

}  // namespace dk::test
