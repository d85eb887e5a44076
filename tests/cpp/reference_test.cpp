// The float64 references against values worked out from the formulas, as the comments show.
#include <cmath>

#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

class Reference : public AbiFixture {
 protected:
  template <class Args>
  static void run(const Args& args) {
    deltakern::run(args, {.struct_size = sizeof(dk_call), .kernel = "reference"});
  }

  testing::AssertionResult holds(const dk_tensor* tensor, const Values& expected) {
    const Values got = contents(tensor);
    bool close = got.size() == expected.size();
    for (size_t i = 0; close && i < got.size(); ++i) close = std::abs(got[i] - expected[i]) < 1e-13;
    return testing::AssertionResult(close) << "got " << testing::PrintToString(got);
  }
};

// One token, K = V = 2, scale 1: q = (1, 1), k = (1, 2), v = (10, 20), S = [[2, 4], [6, 8]].
class DeltaRuleReference : public Reference {
 protected:
  DeltaRuleReference() {
    args_.q = reals({1, 1, 1, 2}, {1, 1});
    args_.k = reals({1, 1, 1, 2}, {1, 2});
    args_.v = reals({1, 1, 1, 2}, {10, 20});
    args_.o = reals({1, 1, 1, 2});
    args_.initial_state = args_.final_state = reals({1, 1, 2, 2}, {2, 4, 6, 8});
    args_.scale = &kOne;
  }

  // The half decay and half beta below: S = [[1, 2], [3, 4]], S^T k = (7, 10), u = (1.5, 5).
  void expect_halves() {
    run(args_);
    EXPECT_TRUE(holds(args_.final_state, {2.5, 7, 6, 14}));
    EXPECT_TRUE(holds(args_.o, {8.5, 21}));
  }

  static constexpr double kOne = 1;
  dk_delta_rule_args args_ = make<dk_delta_rule_args>();
};

TEST_F(DeltaRuleReference, Gdn) {
  args_.g = reals({1, 1, 1}, {std::log(0.5)});
  args_.beta = reals({1, 1, 1}, {0.5});
  expect_halves();
}

TEST_F(DeltaRuleReference, SoftplusDecayAndSigmoidGate) {
  // -exp(ln 0.5) * softplus(ln 3) = -ln(4) / 2, and sigmoid(0) = 1/2.
  args_.decay_form = DK_DECAY_SOFTPLUS;
  args_.g = reals({1, 1, 1}, {std::log(3) - 1});
  args_.dt_bias = reals({1}, {1});
  args_.a_log = reals({1}, {std::log(0.5)});
  args_.gate_form = DK_GATE_SIGMOID;
  args_.beta = reals({1, 1, 1}, {0});
  expect_halves();
}

TEST_F(DeltaRuleReference, BoundedDecayAndDoubledGate) {
  // sigmoid(2 * -ln(3) / 2) = 1/4 of 4 ln 0.5. Erase is 2 * 1/4, and write is not doubled.
  args_.decay_form = DK_DECAY_BOUNDED;
  args_.lower_bound = 4 * std::log(0.5);
  args_.g = reals({1, 1, 1, 2}, {-std::log(3) / 2 - 1, -std::log(3) / 2 - 2});
  args_.dt_bias = reals({1, 2}, {1, 2});
  args_.a_log = reals({1}, {std::log(2)});
  args_.gate_form = DK_GATE_TWICE_SIGMOID;
  args_.erase = reals({1, 1, 1}, {-std::log(3)});
  args_.write = reals({1, 1, 1}, {0});
  expect_halves();
}

TEST_F(DeltaRuleReference, Gdn2WithAClearedChannel) {
  // S = [[0, 0], [3, 4]], erase * k = (1, 0.5), u = (1, 10) - (1.5, 2).
  args_.g = reals({1, 1, 1, 2}, {-HUGE_VAL, std::log(0.5)});
  args_.erase = reals({1, 1, 1, 2}, {1, 0.25});
  args_.write = reals({1, 1, 1, 2}, {0.1, 0.5});
  run(args_);
  EXPECT_TRUE(holds(args_.final_state, {-0.5, 8, 2, 20}));
  EXPECT_TRUE(holds(args_.o, {1.5, 28}));
}

TEST_F(DeltaRuleReference, ValueDecayAndBetaPerChannelInTheValueFirstLayout) {
  // S = [[2, 6], [4, 8]] decays to [[2, 3], [4, 4]], S^T k = (10, 11), u = (0, 18).
  args_.state_layout = DK_STATE_VK;
  args_.value_decay = reals({1, 1, 1, 2}, {0, std::log(0.5)});
  args_.beta = reals({1, 1, 1, 2}, {1, 2});
  run(args_);
  EXPECT_TRUE(holds(args_.final_state, {2, 4, 21, 40}));
  EXPECT_TRUE(holds(args_.o, {6, 61}));
}

TEST_F(DeltaRuleReference, NormalisationAndTheDefaultScale) {
  // From zeros, o = scale * (q . k) v, and q . k = 3 / sqrt((2 + 4) * (5 + 4)).
  const double eps = 4;
  args_.initial_state = nullptr;
  args_.scale = nullptr;
  args_.normalize_qk = 1;
  args_.qk_eps = &eps;
  run(args_);
  EXPECT_TRUE(holds(args_.o, {30 / std::sqrt(108), 60 / std::sqrt(108)}));
}

TEST_F(DeltaRuleReference, HeadOrders) {
  // From zeros with K = V = 1, o = q k v.
  args_.q = args_.k = reals({1, 1, 2, 1}, {1, 2});
  args_.v = reals({1, 1, 4, 1}, {1, 1, 1, 1});
  args_.o = reals({1, 1, 4, 1});
  args_.initial_state = args_.final_state = nullptr;
  run(args_);
  EXPECT_TRUE(holds(args_.o, {1, 1, 4, 4}));
  args_.head_order = DK_HEADS_TILED;
  run(args_);
  EXPECT_TRUE(holds(args_.o, {1, 4, 1, 4}));
}

TEST_F(DeltaRuleReference, PackedSequencesInAPool) {
  // With q = k = 1 and beta = 1/2, o = S = (S + v) / 2. The sequences: two tokens from slot 1 to
  // slot 2, padding, a fresh start in slot 3, and an empty one from slot 1 to slot 4.
  args_.q = args_.k = reals({1, 6, 1, 1}, Values(6, 1));
  args_.beta = reals({1, 6, 1}, Values(6, 0.5));
  args_.v = reals({1, 6, 1, 1}, {9, 4, 8, 9, 6, 9});
  args_.o = reals({1, 6, 1, 1});
  args_.cu_seqlens = indices({1, 3, 4, 5, 5});
  args_.initial_state = args_.final_state = reals({5, 1, 1, 1}, {7, 20, 7, NAN, 7});
  const dk_slots slots = {sizeof(dk_slots), indices({1, 0, 3, 1}), indices({2, 0, 3, 4}),
                          indices({0, 0, 1, 0}), 1};
  args_.slots = &slots;
  run(args_);
  EXPECT_TRUE(holds(args_.o, {0, 12, 10, 0, 3, 0}));
  EXPECT_TRUE(holds(args_.final_state, {7, 20, 10, 3, 20}));
}

// x = (1, 2, 3) and weights (100, 10, 1), so the digits of y are the inputs that it saw.
class CausalConvReference : public Reference {
 protected:
  CausalConvReference() { args_.weight = reals({1, 3}, {100, 10, 1}); }

  dk_causal_conv_args args_ = small_conv();
};

TEST_F(CausalConvReference, ShiftsAWideStateInPlace) {
  args_.initial_state = args_.final_state = reals({1, 1, 5}, {5, 6, 7, 8, 9});
  run(args_);
  EXPECT_TRUE(holds(args_.y, {891, 912, 123}));
  EXPECT_TRUE(holds(args_.final_state, {8, 9, 1, 2, 3}));
}

TEST_F(CausalConvReference, AddsTheResidualAfterTheActivation) {
  args_.bias = reals({1}, {-12});
  args_.residual = reals({1, 3, 1}, {-1, -2, -3});
  args_.activation = DK_ACTIVATION_RELU;
  run(args_);
  EXPECT_TRUE(holds(args_.y, {-1, -2, 108}));
  args_.activation = DK_ACTIVATION_SILU;
  run(args_);
  EXPECT_TRUE(holds(args_.y, {-1 - 11 / (1 + std::exp(11)), -2, 108}));
}

TEST_F(CausalConvReference, ComputesOnlyAWiderFinalState) {
  args_.weight = args_.y = nullptr;
  args_.initial_state = reals({1, 1, 2}, {8, 9});
  args_.final_state = reals({1, 1, 6});
  run(args_);
  EXPECT_TRUE(holds(args_.final_state, {0, 8, 9, 1, 2, 3}));
}

TEST_F(CausalConvReference, Ring) {
  // Each position is 4 modulo 5: the history is at 2 and 3, and the tokens go to 4, 0 and 1.
  for (const int64_t position : Shape{4, -1, INT64_MAX - 3}) {
    args_.ring_positions = indices({position});
    args_.initial_state = args_.final_state = reals({1, 1, 5}, {5, 6, 7, 8, 9});
    run(args_);
    EXPECT_TRUE(holds(args_.y, {781, 812, 123}));
    EXPECT_TRUE(holds(args_.final_state, {2, 3, 7, 8, 1}));
  }
}

TEST_F(CausalConvReference, RingShorterThanTheInput) {
  args_.ring_positions = indices({0});
  args_.initial_state = args_.final_state = reals({1, 1, 2}, {8, 9});
  run(args_);
  EXPECT_TRUE(holds(args_.y, {891, 912, 123}));
  EXPECT_TRUE(holds(args_.final_state, {3, 2}));
}

TEST_F(CausalConvReference, SequenceIds) {
  args_.seq_idx = indices({4, -1, 5}, {1, 3});
  args_.bias = reals({1}, {0.5});
  args_.initial_state = args_.final_state = reals({1, 1, 2}, {8, 9});
  run(args_);
  EXPECT_TRUE(holds(args_.y, {891.5, 0, 3.5}));
  EXPECT_TRUE(holds(args_.final_state, {0, 3}));
}

TEST_F(CausalConvReference, PackedSequencesAndGaps) {
  args_.cu_seqlens = indices({1, 1, 2});
  args_.initial_state = reals({2, 1, 2}, {6, 7, 8, 9});
  args_.final_state = reals({2, 1, 2});
  run(args_);
  EXPECT_TRUE(holds(args_.y, {0, 892, 0}));
  EXPECT_TRUE(holds(args_.final_state, {6, 7, 9, 2}));
  args_.cu_seqlens = indices({2});
  args_.initial_state = args_.final_state = nullptr;
  run(args_);
  EXPECT_TRUE(holds(args_.y, {0, 0, 0}));
}

}  // namespace
}  // namespace dk::abi_test
