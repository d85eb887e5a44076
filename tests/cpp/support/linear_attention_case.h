// Calls of linear attention and of its backward pass, with seeded inputs.
#pragma once

#include <optional>

#include "support/launch.h"

namespace dk::test {

enum class LinearDecay { kNone, kLogPerHead, kLogPerToken, kMultiplier };

struct LinearAttentionCase {
  dk_dtype dtype = DK_BFLOAT16;
  int64_t key_dim = 128;
  int64_t value_dim = 128;
  Batch batch;
  int64_t heads = 2;
  LinearDecay decay = LinearDecay::kLogPerToken;
  bool strict = false;
  bool decay_last = false;
  bool key_is_query = false;
  bool shared_value = false;
  bool history = false;  // In the backward pass, its gradient.
  std::optional<double> scale;
  Layout layout = Layout::kDense;  // Of the tensors with a token axis.
  dk_dtype state_dtype = 0;        // 0: float32, or float64 with such inputs.
  dk_dtype decay_dtype = 0;        // Likewise.
  uint64_t seed = 1;
};

// The case with the options and the layout of the Dragon Hatchling model.
LinearAttentionCase as_dragon(LinearAttentionCase spec);

// The forward call's history is its gradient named "history".
class LinearAttentionCall : public Call {
 public:
  LinearAttentionCall(const LinearAttentionCase& spec, bool reversed);

  [[nodiscard]] std::unique_ptr<Call> clone() const override;
  [[nodiscard]] Entry bind(Placer& placer) const override;
  std::vector<Tensor*> token_inputs() override;

  Tensor q, k, v, g, decay, grad_history;

 private:
  LinearAttentionCase spec_;
};

// Cases that reach each kernel of a device between them. None if the batch has slots.
std::vector<LinearAttentionCase> typical_linear_attentions(const Batch& batch, dk_device device,
                                                           bool few);

}  // namespace dk::test
