// Each refusal of the convolution and of its backward pass names its argument and writes nothing.
#include "abi_fixture.h"
#include "ops/causal_conv/problem.h"

namespace dk::abi_test {
namespace {

// B = 1, T = 5, D = 2, W = 4.
class CausalConvValidation : public AbiFixture {
 protected:
  CausalConvValidation() { reset(); }

  void reset() {
    args_ = make<dk_causal_conv_args>();
    args_.x = reals({1, 5, 2});
    args_.weight = reals({2, 4});
    args_.y = reals({1, 5, 2});
    args_.initial_state = args_.final_state = reals({1, 2, 3});
  }

  // Returns to valid arguments afterwards.
  testing::AssertionResult refused(dk_status status, const std::string& text) {
    auto result =
        fails([&] { return dk_causal_conv(&args_, nullptr); }, status, "causal_conv: " + text);
    reset();
    return result;
  }

  dk_causal_conv_args args_ = {};
};

TEST_F(CausalConvValidation, AxesOfSizeOneGetStrideZero) {
  edit(args_.x).strides[0] = INT64_MIN;
  const causal_conv::Problem problem = causal_conv::validate(args_);
  EXPECT_EQ(Shape(problem.x.stride, problem.x.stride + 3), (Shape{0, 2, 1}));
}

TEST_F(CausalConvValidation, ShapesAndDtypes) {
  using Args = dk_causal_conv_args;
  const std::pair<std::string, const dk_tensor * Args::*> fields[] = {
      {"x", &Args::x},
      {"weight", &Args::weight},
      {"bias", &Args::bias},
      {"residual", &Args::residual},
      {"cu_seqlens", &Args::cu_seqlens},
      {"seq_idx", &Args::seq_idx},
      {"ring_positions", &Args::ring_positions},
      {"initial_state", &Args::initial_state},
      {"y", &Args::y},
      {"final_state", &Args::final_state}};
  for (const auto& [name, field] : fields) {
    dk_tensor* tensor = reals({1, 1, 1, 1});
    args_.*field = tensor;
    if (name == "cu_seqlens" || name == "seq_idx" || name == "ring_positions")
      tensor->dtype = DK_INT32;
    EXPECT_TRUE(refused(DK_ERROR_SHAPE, name + ": expected shape"));
    args_.*field = tensor;
    tensor->dtype = DK_BOOL;
    EXPECT_TRUE(refused(DK_ERROR_DTYPE, name + ": expected "));
  }
  args_.weight = reals({3, 4});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "weight: expected shape [D, W] = [2, any], got [3, 4]"));
  args_.weight = reals({2, 0});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "weight: expected W >= 1"));
  args_.initial_state = reals({1, 2, 2});
  EXPECT_TRUE(
      refused(DK_ERROR_SHAPE, "initial_state: expected S >= W - 1 = 3, got shape [1, 2, 2]"));
  args_.final_state = reals({1, 2, 2});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "final_state: expected S >= W - 1 = 3"));
  args_.y = args_.x;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "y: expected memory of its own"));
}

TEST_F(CausalConvValidation, Options) {
  args_.activation = 3;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "activation: expected one of"));
  args_.reserved = 1;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "reserved: expected 0, got 1"));
  args_.weight = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "weight: expected a tensor"));
  args_.y = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "y: expected a tensor"));
  args_.weight = args_.y = nullptr;
  args_.bias = reals({2});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "bias: expected none"));
  args_.weight = args_.y = nullptr;
  args_.activation = DK_ACTIVATION_SILU;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "activation: expected none"));
}

TEST_F(CausalConvValidation, Rings) {
  args_.ring_positions = indices({0});
  args_.initial_state = args_.final_state = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "ring_positions: expected none without a state"));
  args_.ring_positions = indices({0});
  args_.final_state = reals({1, 2, 4});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "final_state: expected shape [slots, D, S] = [1, 2, 3]"));
  args_.ring_positions = indices({0});
  args_.weight = reals({2, 1});
  args_.initial_state = args_.final_state = reals({1, 2, 0});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "initial_state: expected a ring of S >= 1"));
}

TEST_F(CausalConvValidation, Lengths) {
  for (const Shape& lengths : {Shape{-1, 5}, {3, 2}, {0, 6}}) {
    args_.cu_seqlens = indices(lengths);
    EXPECT_TRUE(refused(DK_ERROR_VALUE, "cu_seqlens: expected values that never decrease"));
  }
  args_.cu_seqlens = indices({});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "cu_seqlens: expected N + 1 >= 1"));
  args_.cu_seqlens = indices({0, 5});
  args_.x = reals({2, 5, 2});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "cu_seqlens: expected tokens packed into B = 1, got B = 2"));
}

TEST_F(CausalConvValidation, SlotConflictsAreFoundAnywhereInALargePool) {
  const dk_tensor* pool = reals({9000, 2, 3});
  auto slots = make<dk_slots>();
  for (const int64_t slot : {0, 4095, 4096, 8191, 8192, 8999}) {
    for (const bool reads : {false, true}) {
      args_.cu_seqlens = indices({0, 1, 2, 5});
      args_.initial_state = args_.final_state = pool;
      args_.slots = &slots;
      slots.read = indices({1, 5000, reads ? slot : 2});
      slots.write = indices({slot, 5000, reads ? 2 : slot});
      EXPECT_TRUE(refused(DK_ERROR_VALUE, reads ? "slots.read: " : "slots.write: ")) << slot;
    }
  }
}

// B = 1, T = 5, D = 2, W = 4.
class CausalConvBackwardValidation : public AbiFixture {
 protected:
  using Args = dk_causal_conv_backward_args;

  CausalConvBackwardValidation() { reset(); }

  void reset() {
    forward_ = make<dk_causal_conv_args>();
    forward_.x = reals({1, 5, 2});
    forward_.weight = reals({2, 4});
    forward_.bias = reals({2});
    forward_.initial_state = reals({1, 2, 3});
    args_ = make<Args>();
    args_.forward = &forward_;
    args_.grad_y = reals({1, 5, 2});
    args_.grad_x = reals({1, 5, 2});
    args_.grad_weight = reals({2, 4});
  }

  // Returns to valid arguments afterwards.
  testing::AssertionResult refused(dk_status status, const std::string& text) {
    auto result = fails([&] { return dk_causal_conv_backward(&args_, nullptr); }, status,
                        "causal_conv_backward: " + text);
    reset();
    return result;
  }

  dk_causal_conv_args forward_ = {};
  Args args_ = {};
};

TEST_F(CausalConvBackwardValidation, KnownValuesThroughTheWrapper) {
  forward_ = small_conv();
  forward_.residual = forward_.y = forward_.final_state = indices({0});  // None of these is used.
  args_.grad_y = reals({1, 3, 1}, {1, 2, 4});
  args_.grad_final_state = reals({1, 1, 1}, {100});
  args_.grad_x = reals({1, 3, 1});
  args_.grad_weight = reals({1, 2});
  args_.grad_initial_state = reals({1, 1, 2});
  EXPECT_EQ(deltakern::plan(args_).kernel, "cpu_general");
  deltakern::run(args_);
  EXPECT_EQ(contents(args_.grad_x), (Values{21, 42, 104}));
  EXPECT_EQ(contents(args_.grad_weight), (Values{10, 17}));
  EXPECT_EQ(contents(args_.grad_initial_state), (Values{0, 10}));
}

TEST_F(CausalConvBackwardValidation, ShapesAndDtypes) {
  const std::pair<std::string, const dk_tensor * Args::*> fields[] = {
      {"grad_y", &Args::grad_y},
      {"grad_final_state", &Args::grad_final_state},
      {"grad_x", &Args::grad_x},
      {"grad_weight", &Args::grad_weight},
      {"grad_bias", &Args::grad_bias},
      {"grad_residual", &Args::grad_residual},
      {"grad_initial_state", &Args::grad_initial_state}};
  for (const auto& [name, field] : fields) {
    args_.*field = reals({2, 2, 3});
    EXPECT_TRUE(refused(DK_ERROR_SHAPE, name + ": expected shape"));
    args_.*field = indices({0});
    EXPECT_TRUE(refused(DK_ERROR_DTYPE, name + ": expected "));
  }
  edit(args_.grad_x).dtype = DK_FLOAT32;
  EXPECT_TRUE(refused(DK_ERROR_DTYPE, "grad_x: expected the dtype of x"));
  args_.grad_final_state = reals({1, 2, 2});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "grad_final_state: expected S >= W - 1 = 3"));
  args_.grad_initial_state = reals({1, 2, 4});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "grad_initial_state: expected shape [N, D, S] = [1, 2, 3]"));
  forward_.initial_state = nullptr;
  args_.grad_initial_state = reals({1, 2, 2});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "grad_initial_state: expected S >= W - 1 = 3"));
  forward_.weight = reals({3, 4});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "weight: expected shape [D, W]"));
}

TEST_F(CausalConvBackwardValidation, MissingAndMeaninglessArguments) {
  args_.forward = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "forward: expected"));
  args_.grad_y = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "grad_y: expected a tensor"));
  forward_.ring_positions = indices({1});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "ring_positions: expected none in a backward pass"));
  forward_.bias = nullptr;
  args_.grad_bias = reals({2});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "grad_bias: expected none without bias"));
  forward_.activation = 3;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "activation: expected one of"));

  const std::pair<std::string, const dk_tensor * Args::*> need_weight[] = {
      {"grad_y: expected none without weight", &Args::grad_y},
      {"grad_weight: expected none without weight", &Args::grad_weight},
      {"grad_residual: expected none without weight", &Args::grad_residual},
      {"grad_final_state: expected a tensor", &Args::grad_x}};
  for (const auto& [message, field] : need_weight) {
    forward_.weight = forward_.bias = args_.grad_y = args_.grad_weight = nullptr;
    args_.*field = reals({1, 5, 2});
    EXPECT_TRUE(refused(DK_ERROR_VALUE, message));
  }
}

TEST_F(CausalConvBackwardValidation, GradientsNeedTheirOwnMemory) {
  args_.grad_x = args_.grad_y;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "grad_x: expected memory of its own"));
  args_.grad_residual = args_.grad_x;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "grad_residual: expected memory of its own"));
  args_.grad_initial_state = forward_.initial_state;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "grad_initial_state: expected memory of its own"));
}

}  // namespace
}  // namespace dk::abi_test
