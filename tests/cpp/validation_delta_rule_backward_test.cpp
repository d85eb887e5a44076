// What the delta rule's backward pass refuses, and what it leaves unread of the forward call.
#include <string>
#include <utility>

#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

// B = 1, T = 2, one head, K = 2, V = 1.
class DeltaRuleBackwardValidation : public AbiFixture {
 protected:
  void SetUp() override {
    AbiFixture::SetUp();
    forward_.q = reals({1, 2, 1, 2}, {1, 0, 1, 1});
    forward_.k = reals({1, 2, 1, 2}, {1, 0, 0, 1});
    forward_.v = reals({1, 2, 1, 1}, {4, 8});
    forward_.beta = reals({1, 2, 1}, {0.5, 0.25});
    forward_.scale = &scale_;
    args_.forward = &forward_;
    args_.grad_o = reals({1, 2, 1, 1}, {1, 2});
    args_.grad_q = reals({1, 2, 1, 2});
    args_.grad_k = reals({1, 2, 1, 2});
    args_.grad_v = reals({1, 2, 1, 1});
    call_.kernel = "reference";
  }

  testing::AssertionResult refused(dk_status status, const std::string& text) {
    return fails([&] { return dk_delta_rule_backward(&args_, &call_); }, status,
                 "delta_rule_backward: " + text);
  }

  double scale_ = 1;
  dk_delta_rule_args forward_ = make<dk_delta_rule_args>();
  dk_delta_rule_backward_args args_ = make<dk_delta_rule_backward_args>();
  dk_call call_ = make<dk_call>();
};

// The states are (2, 0) and (2, 2), and their gradients (3, 1.5) and (2, 2).
TEST_F(DeltaRuleBackwardValidation, TheWrapperRunsAWorkedExample) {
  args_.grad_beta = reals({1, 2, 1});
  args_.grad_initial_state = reals({1, 1, 2, 1});
  EXPECT_EQ(deltakern::plan(args_, call_).kernel, "reference");
  deltakern::run(args_, call_);
  EXPECT_EQ(contents(args_.grad_q), (Values{2, 0, 4, 4}));
  EXPECT_EQ(contents(args_.grad_k), (Values{6, 3, 3, 4}));
  EXPECT_EQ(contents(args_.grad_v), (Values{1.5, 0.5}));
  EXPECT_EQ(contents(args_.grad_beta), (Values{12, 16}));
  EXPECT_EQ(contents(args_.grad_initial_state), (Values{1.5, 1.5}));
}

TEST_F(DeltaRuleBackwardValidation, TheForwardCallIsCheckedAsUsual) {
  forward_.cu_seqlens = indices({0, 3});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "cu_seqlens: expected values that never decrease"));
  forward_.initial_state = reals({1, 1, 1, 2});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "initial_state: expected shape [slots, Hv, K, V]"));
  forward_.decay_form = DK_DECAY_SOFTPLUS;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "g: expected a tensor"));
  forward_.struct_size = 8;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "forward.struct_size: expected the struct's size"));
  args_.forward = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "forward: expected a struct, got NULL"));
}

TEST_F(DeltaRuleBackwardValidation, TheForwardCallsOutputsAreNotUsed) {
  auto slots = make<dk_slots>();
  slots.read = indices({1});
  slots.write = indices({99});
  forward_.slots = &slots;
  forward_.initial_state = reals({2, 1, 2, 1}, {7, 7, 0, 0});
  forward_.o = args_.grad_v;
  forward_.final_state = reals({3});
  deltakern::run(args_, call_);
  EXPECT_EQ(contents(args_.grad_q), (Values{2, 0, 4, 4}));
  EXPECT_EQ(contents(forward_.final_state), Values(3, kFill));
  slots.read = nullptr;  // The write slots then stand for them.
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "slots: expected a slot below the 2 of initial_state"));
}

TEST_F(DeltaRuleBackwardValidation, ANewerForwardStructReachesOutsideKernelsAtThisSize) {
  struct {
    dk_delta_rule_args known;
    int64_t newer;
  } grown = {forward_, 0};
  grown.known.struct_size = sizeof(grown);
  args_.forward = &grown.known;
  size_t seen = 0;
  auto kernel = make<dk_kernel>();
  kernel.op = "delta_rule_backward";
  kernel.name = call_.kernel = "outside";
  kernel.backend = "cpu";
  kernel.self = &seen;
  kernel.run = [](void* self, const void* args, const dk_call*, const char**) -> dk_status {
    *static_cast<size_t*>(self) =
        static_cast<const dk_delta_rule_backward_args*>(args)->forward->struct_size;
    return DK_OK;
  };
  const deltakern::Registration registration(kernel);
  deltakern::run(args_, call_);
  EXPECT_EQ(seen, sizeof(dk_delta_rule_args));
  grown.newer = 1;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "forward.struct_size: expected zeros past"));
}

TEST_F(DeltaRuleBackwardValidation, FourTensorsAreRequiredInTheDtypeOfQ) {
  for (const auto& [name, tensor] : {std::pair{"grad_o", &args_.grad_o},
                                     {"grad_q", &args_.grad_q},
                                     {"grad_k", &args_.grad_k},
                                     {"grad_v", &args_.grad_v}}) {
    const dk_tensor* right = std::exchange(*tensor, nullptr);
    EXPECT_TRUE(refused(DK_ERROR_VALUE, name + std::string(": expected a tensor")));
    *tensor = reals({1, 2, 1, 3});
    EXPECT_TRUE(refused(DK_ERROR_SHAPE, name + std::string(": expected shape [B, T, H")));
    edit(*tensor).dtype = DK_FLOAT32;
    EXPECT_TRUE(refused(DK_ERROR_DTYPE, name + std::string(": expected the dtype of q")));
    *tensor = right;
  }
}

TEST_F(DeltaRuleBackwardValidation, AnAbsentInputHasNoGradient) {
  forward_.beta = nullptr;
  for (const auto& [name, tensor] : {std::pair{"grad_g", &args_.grad_g},
                                     {"grad_beta", &args_.grad_beta},
                                     {"grad_erase", &args_.grad_erase},
                                     {"grad_write", &args_.grad_write},
                                     {"grad_value_decay", &args_.grad_value_decay},
                                     {"grad_a_log", &args_.grad_a_log},
                                     {"grad_dt_bias", &args_.grad_dt_bias}}) {
    *tensor = reals({1, 2, 1});
    EXPECT_TRUE(refused(DK_ERROR_VALUE, name + std::string(": expected none without its input")));
    *tensor = nullptr;
  }
}

TEST_F(DeltaRuleBackwardValidation, AGradientHasTheShapeOfItsTensor) {
  forward_.decay_form = DK_DECAY_SOFTPLUS;
  forward_.g = reals({1, 2, 1, 2});
  forward_.a_log = reals({1});
  forward_.dt_bias = reals({1, 2});
  args_.grad_dt_bias = reals({1});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "grad_dt_bias: expected shape [Hv, K] = [1, 2]"));
  args_.grad_a_log = reals({2});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "grad_a_log: expected shape [Hv] = [1]"));
  args_.grad_beta = reals({1, 2, 1, 1});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "grad_beta: expected shape [B, T, Hv] = [1, 2, 1]"));
  args_.grad_g = reals({1, 2, 1});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "grad_g: expected shape [B, T, Hv, K] = [1, 2, 1, 2]"));
}

TEST_F(DeltaRuleBackwardValidation, StateGradientsHaveARowPerSequence) {
  auto slots = make<dk_slots>();
  slots.read = indices({1});
  forward_.slots = &slots;
  forward_.initial_state = reals({2, 1, 2, 1});
  args_.grad_initial_state = reals({2, 1, 2, 1});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "grad_initial_state: expected shape [N, Hv, K, V] = [1, 1,"));
  forward_.initial_state = nullptr;
  forward_.state_layout = DK_STATE_VK;
  args_.grad_final_state = reals({1, 1, 2, 1});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "grad_final_state: expected shape [N, Hv, V, K]"));
}

TEST_F(DeltaRuleBackwardValidation, GradientsNeedMemoryOfTheirOwn) {
  args_.grad_final_state = args_.grad_initial_state = reals({1, 1, 2, 1});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "grad_initial_state: expected memory of its own"));
  args_.grad_v = args_.grad_o;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "grad_v: expected memory of its own"));
  args_.grad_k = args_.grad_q;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "grad_k: expected memory of its own"));
  args_.grad_q = forward_.k;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "grad_q: expected memory of its own"));
}

TEST_F(DeltaRuleBackwardValidation, EveryTensorAtOnce) {
  auto slots = make<dk_slots>();
  slots.read = indices({0});
  slots.fresh = indices({0});
  forward_.slots = &slots;
  forward_.cu_seqlens = indices({0, 2});
  forward_.decay_form = DK_DECAY_SOFTPLUS;
  forward_.beta = nullptr;
  for (const dk_tensor** gate : {&forward_.g, &forward_.erase, &forward_.write, &args_.grad_g,
                                 &args_.grad_erase, &args_.grad_write}) {
    *gate = reals({1, 2, 1});
  }
  for (const dk_tensor** parameter :
       {&forward_.a_log, &forward_.dt_bias, &args_.grad_a_log, &args_.grad_dt_bias}) {
    *parameter = reals({1});
  }
  for (const dk_tensor** state :
       {&forward_.initial_state, &args_.grad_final_state, &args_.grad_initial_state}) {
    *state = reals({1, 1, 2, 1});
  }
  forward_.value_decay = reals({1, 2, 1, 1});
  args_.grad_value_decay = reals({1, 2, 1, 1});
  deltakern::run(args_, call_);
  const Values grad_g = contents(args_.grad_g);
  EXPECT_DOUBLE_EQ(contents(args_.grad_dt_bias)[0], grad_g[0] + grad_g[1]);
}

}  // namespace
}  // namespace dk::abi_test
