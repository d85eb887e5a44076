// Describes a call of the gated norm or of its backward pass, and makes its seeded inputs.
#pragma once

#include <vector>

#include "deltakern/gated_norm.h"
#include "support/call.h"

namespace dk::test {

struct GatedNormCase {
  dk_dtype dtype = DK_BFLOAT16;
  Integers shape = {2, 3, 3, 64};
  dk_norm_gate gate = DK_NORM_GATE_SILU;
  bool has_weight = true;
  bool has_bias = false;
  dk_dtype residual_dtype = 0;  // 0: no residual
  dk_dtype sum_dtype = 0;       // 0: no sum, and no gradient of it
  dk_dtype z_dtype = 0;         // 0: that of x
  dk_dtype weight_dtype = 0;    // likewise
  double weight_shift = 0;
  double eps = 1e-6;
  bool optional_gradients = true;
  uint64_t seed = 1;

  [[nodiscard]] std::string describe() const;
};

// The forward pass has its `sum` among the gradients.
class GatedNormCall : public Call {
 public:
  GatedNormCall(const GatedNormCase& spec, bool is_backward);

  [[nodiscard]] std::unique_ptr<Call> clone() const override;
  [[nodiscard]] Entry bind(Placer& placer) const override;
  std::vector<Tensor*> token_inputs() override;

  // Has y replace x and the sum replace the residual, or grad_x replace grad_y.
  void overwrite_inputs();

  Tensor x, z, weight, bias, residual, grad_sum;

 private:
  GatedNormCase spec_;
  bool overwrites_ = false;
};

}  // namespace dk::test
