// Worked examples of the gated norm and its gradients, and what they refuse.
#include <cmath>

#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

// One row whose sum is {1, 7}, with a root mean square of 5.
class GatedNormValidation : public AbiFixture {
 protected:
  void SetUp() override {
    AbiFixture::SetUp();
    args_.x = reals({1, 2}, {3, 4});
    args_.residual = reals({1, 2}, {-2, 3});
    args_.z = reals({1, 2}, {0, std::log(3)});
    args_.weight = reals({2}, {9, 4});
    args_.bias = reals({2}, {2, 1});
    args_.y = reals({1, 2});
    args_.sum = reals({1, 2});
    args_.eps = &eps_;
    args_.weight_shift = 1;
    args_.gate = DK_NORM_GATE_SIGMOID;
    backward_.forward = &args_;
    backward_.grad_y = reals({1, 2}, {1, -2});
    backward_.grad_sum = reals({1, 2}, {0.5, 3});
    for (const dk_tensor** gradient :
         {&backward_.grad_x, &backward_.grad_z, &backward_.grad_residual}) {
      *gradient = reals({1, 2});
    }
    backward_.grad_weight = reals({2});
    backward_.grad_bias = reals({2});
    call_.backend = "reference";
  }

  // Both passes refuse the forward call's inputs.
  testing::AssertionResult refused(dk_status status, const std::string& text) {
    const auto result = forward_refused(status, text);
    return result ? backward_refused(status, text) : result;
  }
  testing::AssertionResult forward_refused(dk_status status, const std::string& text) {
    return fails([&] { return dk_gated_norm(&args_, &call_); }, status, "gated_norm: " + text);
  }
  testing::AssertionResult backward_refused(dk_status status, const std::string& text) {
    return fails([&] { return dk_gated_norm_backward(&backward_, &call_); }, status,
                 "gated_norm_backward: " + text);
  }

  void expect_values(const dk_tensor* tensor, double first, double second) {
    EXPECT_NEAR(contents(tensor)[0], first, 1e-14);
    EXPECT_NEAR(contents(tensor)[1], second, 1e-14);
  }

  // The inner product of both outputs with their gradients, after adding `step` to one input.
  double loss(const dk_tensor* input, int channel, double step) {
    double& value = static_cast<double*>(input->data)[channel];
    const double original = std::exchange(value, value + step);
    deltakern::run(args_, call_);
    value = original;
    double total = 0;
    for (int d = 0; d < 2; ++d) {
      total += contents(args_.y)[d] * contents(backward_.grad_y)[d] +
               contents(args_.sum)[d] * contents(backward_.grad_sum)[d];
    }
    return total;
  }

  double eps_ = 0;
  dk_gated_norm_args args_ = make<dk_gated_norm_args>();
  dk_gated_norm_backward_args backward_ = make<dk_gated_norm_backward_args>();
  dk_call call_ = make<dk_call>();
};

TEST_F(GatedNormValidation, TheWrapperRunsWorkedExamples) {
  EXPECT_EQ(deltakern::plan(args_, call_).kernel, "reference");
  deltakern::run(args_, call_);
  expect_values(args_.sum, 1, 7);
  expect_values(args_.y, 4 * 0.5, 8 * 0.75);
  args_.gate = DK_NORM_GATE_SILU;
  eps_ = 75;
  deltakern::run(args_, call_);
  expect_values(args_.y, 0, 4.5 * 0.75 * std::log(3));
}

TEST_F(GatedNormValidation, DefaultsAreSiluAWeightOfOneAndASmallEps) {
  args_ = make<dk_gated_norm_args>();
  args_.x = args_.y = reals({2}, {1e-3, -1e-3});
  args_.z = reals({2}, {100, 200});
  deltakern::run(args_);
  EXPECT_NEAR(contents(args_.y)[0], 100 / std::sqrt(2), 1e-12);
  EXPECT_NEAR(contents(args_.y)[1], -200 / std::sqrt(2), 1e-12);
}

TEST_F(GatedNormValidation, GradientsMatchFiniteDifferences) {
  eps_ = 3;
  for (const dk_norm_gate gate : {DK_NORM_GATE_SILU, DK_NORM_GATE_SIGMOID}) {
    args_.gate = gate;
    deltakern::run(backward_, call_);
    for (const auto& [input, gradient] : {std::pair{args_.x, backward_.grad_x},
                                          {args_.z, backward_.grad_z},
                                          {args_.weight, backward_.grad_weight},
                                          {args_.bias, backward_.grad_bias},
                                          {args_.residual, backward_.grad_residual}}) {
      for (int d = 0; d < 2; ++d) {
        const double slope = (loss(input, d, 1e-5) - loss(input, d, -1e-5)) / 2e-5;
        EXPECT_NEAR(contents(gradient)[d], slope, 1e-8) << "gate " << gate << ", channel " << d;
      }
    }
  }
}

TEST_F(GatedNormValidation, BadOptions) {
  args_.weight = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "weight_shift: expected none without weight"));
  args_.weight_shift = INFINITY;
  EXPECT_TRUE(refused(DK_ERROR_VALUE,
                      "weight_shift: expected a finite number in float32's range, got inf"));
  for (const double eps : {-1e-6, double{NAN}, double{INFINITY}}) {
    eps_ = eps;
    EXPECT_TRUE(refused(DK_ERROR_VALUE, "eps: expected a finite number, 0 or more"));
  }
  args_.reserved = 1;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "reserved: expected 0, got 1"));
  args_.gate = 2;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "gate: expected one of DK_NORM_GATE_SILU"));
}

TEST_F(GatedNormValidation, InputsAreHeldToX) {
  args_.residual = reals({2});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "residual: expected shape [N, D] = [1, 2], got [2]"));
  args_.bias = indices({1, 2});
  EXPECT_TRUE(refused(DK_ERROR_DTYPE, "bias: expected a dtype among"));
  args_.weight = reals({3});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "weight: expected shape [D] = [2], got [3]"));
  args_.x = reals({1, 1, 3, 2});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "z: expected shape [B, T, H, D] = [1, 1, 3, 2], got [1, 2]"));
  args_.x = reals({1, 0});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "x: expected D >= 1"));
  for (const Shape& shape : {Shape{}, Shape{1, 1, 1, 1, 2}}) {
    args_.x = reals(shape);
    EXPECT_TRUE(refused(DK_ERROR_SHAPE, "x: expected shape [..., D] with 1 to 4 axes"));
  }
  args_.z = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "z: expected a tensor"));
  args_.x = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "x: expected a tensor"));
}

TEST_F(GatedNormValidation, BadOutputs) {
  args_.sum = args_.x;
  EXPECT_TRUE(forward_refused(DK_ERROR_VALUE, "sum: expected memory of its own"));
  args_.y = args_.z;
  EXPECT_TRUE(forward_refused(DK_ERROR_VALUE, "y: expected memory of its own"));
  args_.y = view(args_.x, 1, {1, 2}, {2, -1});
  EXPECT_TRUE(forward_refused(DK_ERROR_VALUE, "y: expected the same view as x or memory"));
  edit(args_.y).dtype = DK_FLOAT32;
  EXPECT_TRUE(forward_refused(DK_ERROR_DTYPE, "y: expected the dtype of x"));
  args_.y = nullptr;
  EXPECT_TRUE(forward_refused(DK_ERROR_VALUE, "y: expected a tensor"));
  EXPECT_EQ(dk_gated_norm_backward(&backward_, &call_), DK_OK);
}

TEST_F(GatedNormValidation, BadGradients) {
  backward_.grad_residual = backward_.grad_x;
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "grad_residual: expected memory of its own"));
  backward_.grad_weight = reals({1, 2});
  EXPECT_TRUE(backward_refused(DK_ERROR_SHAPE, "grad_weight: expected shape [D] = [2]"));
  backward_.grad_x = args_.x;
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "grad_x: expected memory of its own"));
  edit(backward_.grad_y).dtype = DK_FLOAT32;
  EXPECT_TRUE(backward_refused(DK_ERROR_DTYPE, "grad_y: expected the dtype of x"));
  args_.residual = nullptr;
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "grad_residual: expected none without residual"));
  args_.bias = nullptr;
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "grad_bias: expected none without bias"));
  args_.weight = nullptr;
  args_.weight_shift = 0;
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "grad_weight: expected none without weight"));
  backward_.grad_z = nullptr;
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "grad_z: expected a tensor"));
  backward_.forward = nullptr;
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "forward: expected"));
}

TEST_F(GatedNormValidation, OnlySumsOverRowsNeedAWorkspace) {
  call_.backend = "cpu";
  EXPECT_TRUE(backward_refused(DK_ERROR_WORKSPACE, "workspace: expected 256 bytes"));
  backward_.grad_weight = backward_.grad_bias = nullptr;
  EXPECT_EQ(deltakern::plan(backward_, call_).workspace_bytes, 0U);
}

}  // namespace
}  // namespace dk::abi_test
