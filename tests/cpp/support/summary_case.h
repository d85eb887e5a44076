// The segment summary of a delta-rule case, and the algebra that its results must obey.
#pragma once

#include "support/delta_rule_case.h"

namespace dk::test {

inline constexpr const char* kSummaryOp = "delta_rule_summary";

// Has the inputs of DeltaRuleCall(spec). `output` is the transition and `final_state` the offset.
class SummaryCall : public DeltaRuleCall {
 public:
  explicit SummaryCall(const DeltaRuleCase& spec);

  [[nodiscard]] std::unique_ptr<Call> clone() const override;
  [[nodiscard]] Entry bind(Placer& placer) const override;
};

// `transition` applied to each matrix of `state`, plus `offset` if that is present, in float64.
Tensor apply_summary(const Tensor& transition, const Tensor& state, const Tensor& offset,
                     dk_state_layout layout);

}  // namespace dk::test
