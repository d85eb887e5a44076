// Describes a call of the causal convolution, and makes its seeded inputs.
#pragma once

#include <vector>

#include "deltakern/causal_conv.h"
#include "support/call.h"

namespace dk::test {

struct CausalConvCase {
  dk_dtype dtype = DK_BFLOAT16;
  int64_t channels = 64;
  int64_t width = 4;
  Layout layout = Layout::kDense;  // Of x and residual.
  Layout output_layout = Layout::kDense;
  Batch batch;

  dk_activation activation = DK_ACTIVATION_SILU;
  bool has_bias = true;
  bool has_residual = false;
  bool state_only = false;  // No weight, bias or y.
  // Columns of each state beyond W - 1.
  int64_t extra_initial_columns = 0;
  int64_t extra_final_columns = 0;
  Integers seq_idx;  // [B * T]
  Integers ring_positions;

  dk_dtype weight_dtype = 0;  // 0: that of the activations
  dk_dtype state_dtype = 0;   // likewise
  Layout weight_layout = Layout::kDense;
  Layout pool_layout = Layout::kDense;
  uint64_t seed = 1;

  [[nodiscard]] std::string describe() const;
};

class CausalConvCall : public Call {
 public:
  explicit CausalConvCall(const CausalConvCase& spec);

  [[nodiscard]] std::unique_ptr<Call> clone() const override;
  [[nodiscard]] Entry bind(Placer& placer) const override;
  std::vector<Tensor*> token_inputs() override;

  Tensor x, weight, bias, residual, seq_idx, ring_positions;
  dk_activation activation;

 protected:
  [[nodiscard]] dk_causal_conv_args bind_inputs(Placer& placer) const;
};

// Asks for every gradient. `output` is grad_x. The case must have no ring positions.
class CausalConvBackwardCall : public CausalConvCall {
 public:
  explicit CausalConvBackwardCall(const CausalConvCase& spec);

  [[nodiscard]] std::unique_ptr<Call> clone() const override;
  [[nodiscard]] Entry bind(Placer& placer) const override;
  std::vector<Tensor*> token_inputs() override;
};

// The case as a call of `op`: the convolution or its backward pass.
std::unique_ptr<CausalConvCall> make_causal_conv(const std::string& op, const CausalConvCase& spec);

// Both layouts, at aligned and odd sizes. `few` keeps one case for each kind of kernel.
std::vector<CausalConvCase> typical_causal_convs(const Batch& batch, bool few);

}  // namespace dk::test
