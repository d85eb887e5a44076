// Describes a call of the delta rule, and makes its seeded inputs.
#pragma once

#include <optional>
#include <vector>

#include "deltakern/delta_rule.h"
#include "support/call.h"

namespace dk::test {

enum class Gate { kAbsent, kPerHead, kPerChannel };

struct Rule {
  Gate g = Gate::kAbsent;
  Gate beta = Gate::kAbsent;
  Gate erase = Gate::kAbsent;
  Gate write = Gate::kAbsent;
  bool value_decay = false;
};

inline constexpr Rule kGdn{.g = Gate::kPerHead, .beta = Gate::kPerHead};
inline constexpr Rule kKda{.g = Gate::kPerChannel, .beta = Gate::kPerHead};
inline constexpr Rule kGdn2{
    .g = Gate::kPerChannel, .erase = Gate::kPerChannel, .write = Gate::kPerChannel};

// The log decay is -strength * softplus(normal).
inline constexpr double kNoDecay = 0;
inline constexpr double kMildDecay = 0.1;
inline constexpr double kStrongDecay = 5;

struct DeltaRuleCase {
  Rule rule = kGdn;
  dk_dtype dtype = DK_BFLOAT16;
  int64_t key_dim = 128;
  int64_t value_dim = 128;
  Batch batch;
  int64_t key_heads = 1;
  int64_t value_heads = 2;
  dk_head_order head_order = DK_HEADS_GROUPED;

  double decay = kMildDecay;
  double largest_beta = 1;  // Activated beta and erase are uniform from 0 to this.
  dk_decay_form decay_form = DK_DECAY_LOG;
  bool has_dt_bias = true;  // With a raw decay form.
  dk_gate_form gate_form = DK_GATE_ACTIVATED;
  bool normalize_qk = false;  // If not, q and k arrive with length 1.
  std::optional<double> scale;
  std::optional<double> qk_eps;

  dk_dtype decay_dtype = DK_FLOAT32;  // Also of a_log and dt_bias.
  dk_dtype gate_dtype = 0;            // 0: that of the activations
  dk_dtype state_dtype = DK_FLOAT32;
  dk_state_layout state_layout = DK_STATE_KV;
  Layout input_layout = Layout::kDense;
  Layout output_layout = Layout::kDense;
  Layout pool_layout = Layout::kDense;
  uint64_t seed = 1;

  [[nodiscard]] std::string describe() const;
};

class DeltaRuleCall : public Call {
 public:
  explicit DeltaRuleCall(const DeltaRuleCase& spec);

  [[nodiscard]] std::unique_ptr<Call> clone() const override;
  [[nodiscard]] Entry bind(Placer& placer) const override;
  std::vector<Tensor*> token_inputs() override;

  // Gives every token the first one's key, as its query too, and one value to beta, erase and
  // write.
  void repeat_first_key(double gate_value);
  // Entries of one power of two give q and k a length of exactly 1 in every dtype. Needs K >= 16.
  void make_keys_exact_units();
  // Sets a_log to 100, and each raw gate to 200 or -200.
  void saturate_raw_gates();

  Tensor q, k, v, g, beta, erase, write, value_decay, a_log, dt_bias;
  std::optional<double> scale;
  std::optional<double> qk_eps;
  dk_delta_rule_args options = {};  // All but the pointers.

 protected:
  [[nodiscard]] dk_delta_rule_args bind_inputs(Placer& placer) const;
};

// The three rules at the dtypes and head sizes that kernels are tuned for, and at an odd size.
// `few` keeps one case for each rule and each kind of kernel.
std::vector<DeltaRuleCase> typical_delta_rules(const Batch& batch, bool few);

// Any valid mix of features, with no sequence above `longest` tokens.
DeltaRuleCase random_delta_rule(uint64_t seed, int64_t longest);

// Errors do not fade when a key repeats, so limits are this many times the usual ones. For bf16
// outputs that gives flash-linear-attention's error on an H100.
double repeated_key_factor(dk_dtype dtype, double beta);

}  // namespace dk::test
