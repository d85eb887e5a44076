// What only the convolution's backward pass has: agreement with the forward pass, optional outputs,
// and sums over tokens that many tasks share.
#include <cmath>
#include <numeric>

#include "support/causal_conv_case.h"
#include "support/fixture.h"

namespace dk::test {
namespace {

using Case = CausalConvCase;
using Backward = CausalConvBackwardCall;

constexpr const char* kOp = "causal_conv_backward";
constexpr Layout kBothLayouts[] = {Layout::kDense, Layout::kChannelFirst};

double dot(const Tensor& a, const Tensor& b) {
  return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
}

void expect_finite_differences(const Case& spec) {
  SCOPED_TRACE(spec.describe());
  const Backward backward(spec);
  const Outcome gradients = reference_of(backward, kOp);
  CausalConvCall forward(spec);
  const auto loss = [&] {
    const Outcome outcome = reference_of(forward, "causal_conv");
    return dot(backward.grad_output, outcome.output) +
           dot(backward.grad_final_state, outcome.final_state);
  };
  const auto expect_gradient = [&](const char* name, Tensor& input, const Tensor& gradient) {
    constexpr double kStep = 1e-6;
    for (int64_t i = 0; i < input.size(); ++i) {
      const double value = input.values[i];
      input.values[i] = value + kStep;
      const double above = loss();
      input.values[i] = value - kStep;
      const double below = loss();
      input.values[i] = value;
      EXPECT_NEAR(gradient.values[i], (above - below) / (2 * kStep), 1e-7) << name << " at " << i;
    }
  };
  expect_gradient("x", forward.x, gradients.output);
  expect_gradient("initial_state", forward.initial_state, gradients.final_state);
  if (spec.state_only) return;
  expect_gradient("weight", forward.weight, gradients.gradient("grad_weight"));
  expect_gradient("bias", forward.bias, gradients.gradient("grad_bias"));
  expect_gradient("residual", forward.residual, gradients.gradient("grad_residual"));
}

TEST(CausalConvBackwardReference, MatchesFiniteDifferences) {
  Case spec{DK_FLOAT64, 2, 4};
  spec.batch = {.tokens = 12, .cu_seqlens = {1, 8, 8, 10}};
  spec.has_residual = true;
  for (const dk_activation activation :
       {DK_ACTIVATION_IDENTITY, DK_ACTIVATION_RELU, DK_ACTIVATION_SILU}) {
    spec.activation = activation;
    expect_finite_differences(spec);
  }
  spec.extra_initial_columns = 2;
  spec.extra_final_columns = 5;
  expect_finite_differences(spec);
  spec.seq_idx = {0, 1, 1, 2, 1, -1, 1, 1, -1, -1, 0, 0};
  expect_finite_differences(spec);
  spec.width = 1;
  expect_finite_differences(spec);
  spec.state_only = true;
  expect_finite_differences(spec);
}

using CausalConvBackward = KernelTest;

TEST_P(CausalConvBackward, EachOutputAloneKeepsItsBits) {
  for (Case spec : typical_causal_convs({.tokens = 40, .cu_seqlens = {0, 30, 37}}, /*few=*/true)) {
    spec.has_residual = true;
    const Backward full(spec);
    const std::optional<Outcome> all = check(full);
    if (!all) continue;
    Backward none = full;
    none.output = none.final_state = {};
    none.gradients.clear();
    Backward only_x = none;
    only_x.output = full.output;
    expect_same_bits(only_x, "grad_x", run(only_x).value().output, all->output);
    Backward only_state = none;
    only_state.final_state = full.final_state;
    expect_same_bits(only_state, "grad_initial_state", run(only_state).value().final_state,
                     all->final_state);
    for (const Gradient& gradient : full.gradients) {
      Backward call = none;
      call.gradients = {gradient};
      expect_same_bits(call, gradient.name, run(call).value().gradient(gradient.name),
                       all->gradient(gradient.name));
    }
    run(none);
  }
}

TEST_P(CausalConvBackward, NegativeIdsAreNotRead) {
  for (Case spec : typical_causal_convs({.tokens = 48}, small())) {
    spec.has_residual = true;
    spec.seq_idx.assign(48, 0);
    std::fill(spec.seq_idx.begin() + 13, spec.seq_idx.begin() + 30, -1);
    Backward call(spec);
    call.x.fill(1, 13, 30, NAN);
    call.grad_output.fill(1, 13, 30, NAN);
    if (const auto outcome = check(call)) {
      expect_zero(call, "grad_x", outcome->output.slice(1, 13, 30));
      expect_zero(call, "grad_residual", outcome->gradient("grad_residual").slice(1, 13, 30));
    }
  }
}

// As a zero weight would let a NaN through, a narrow filter must skip the taps that it lacks.
TEST_P(CausalConvBackward, NanReachesOnlyItsFiltersWidth) {
  for (const Layout layout : kBothLayouts) {
    Backward call({DK_BFLOAT16, 8, 2, layout, layout, {.tokens = 40}});
    const std::optional<Outcome> clean = run(call);
    if (!clean) continue;
    call.x.fill(1, 16, 17, NAN);
    Tensor expected = clean->output;
    expected.fill(1, 15, 18, NAN);
    expect_same_bits(call, "grad_x", run(call).value().output, expected);
  }
}

// The sequences start at every alignment, and end on either side of a tile's edge.
TEST_P(CausalConvBackward, SequencesAcrossTiles) {
  for (const Layout layout : kBothLayouts) {
    for (const States states : {States::kNone, States::kSeparate}) {
      Case spec{DK_BFLOAT16, 4, 4, layout, layout, Batch::packed({3, 2049, 2046, 255, 2057, 9})};
      spec.batch.states = states;
      if (states == States::kSeparate) spec.dtype = DK_FLOAT32;
      check_shared(Backward(spec));
      spec.has_residual = true;
      for (int64_t t = 0; t < spec.batch.tokens; ++t) spec.seq_idx.push_back(t / 683 % 4 - 1);
      check_shared(Backward(spec));
    }
  }
}

TEST_P(CausalConvBackward, RowsAtEveryPairOfAlignments) {
  constexpr Layout kFirst = Layout::kChannelFirst;
  Case spec{DK_BFLOAT16, 9, 4, kFirst, kFirst, {.tokens = 270, .states = States::kNone}};
  for (const bool residual : {false, true}) {
    spec.has_residual = residual;
    Backward call(spec);
    int64_t pitch = spec.batch.tokens;
    for (Tensor* tensor : {&call.x, &call.grad_output, &call.output}) tensor->strides[2] = ++pitch;
    check_shared(call);
  }
}

// More tokens, and more rows, than a GPU has tasks: tiles grow, and a task takes several.
TEST_P(CausalConvBackward, LargeTilesAndSeveralOfThem) {
  if (small()) GTEST_SKIP() << "too many tokens for an emulator or a sanitizer";
  for (const Layout layout : kBothLayouts) {
    check_shared(Backward({DK_BFLOAT16, 4, 4, layout, layout, {.rows = 1100, .tokens = 75}}));
    check_shared(Backward({DK_BFLOAT16, 4, 4, layout, layout, Batch::packed(Integers(1100, 75))}));
  }
}

// Each of these terms is positive, so a long running sum in float32 would drift.
TEST_P(CausalConvBackward, LargeSumsOverTokens) {
  if (small()) GTEST_SKIP() << "too many tokens for an emulator or a sanitizer";
  for (const Layout layout : kBothLayouts) {
    Backward call({DK_FLOAT32, 4, 2, layout, layout, {.tokens = 100000}, DK_ACTIVATION_IDENTITY});
    call.x.fill(0.7);
    call.grad_output.fill(0.1);
    check_shared(call);
  }
}

DK_TEST_EACH_KERNEL(CausalConvBackward, kOp);

}  // namespace
}  // namespace dk::test
