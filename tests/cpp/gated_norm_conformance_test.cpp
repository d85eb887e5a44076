// Every kernel of the gated norm and of its backward pass, against the reference.
#include <cmath>

#include "core/dtype.h"
#include "deltakern/runtime.h"
#include "support/fixture.h"
#include "support/gated_norm_case.h"

namespace dk::test {
namespace {

class GatedNormConformance : public KernelTest {
 protected:
  static GatedNormCall make(const GatedNormCase& spec) {
    return {spec, kernel().op == "gated_norm_backward"};
  }

  // A kernel for 16-bit inputs alone, and one for everything else.
  static std::vector<GatedNormCase> plain_and_full(const Integers& shape) {
    return {{DK_BFLOAT16, shape},
            {DK_FLOAT32, shape, DK_NORM_GATE_SIGMOID, true, true, DK_FLOAT32, DK_FLOAT32}};
  }

  // Nothing is carried from token to token, so gradients too meet the limit of a forward result.
  static void expect_right(const Call& call, const Outcome& actual, const Outcome& expected) {
    const double limit = error_limit(call.dtype);
    expect_close(call, "y or grad_x", actual.output, expected.output, limit);
    for (const Gradient& each : actual.gradients) {
      expect_close(call, each.name, each.tensor, expected.gradient(each.name),
                   std::max(limit, error_limit(each.tensor.dtype)));
    }
  }

  void verify(const Call& call) {
    if (const auto outcome = run(call)) expect_right(call, *outcome, reference(call));
  }
};

TEST_P(GatedNormConformance, DtypesAndGates) {
  for (const dk_dtype dtype : {DK_BFLOAT16, DK_FLOAT16, DK_FLOAT32, DK_FLOAT64}) {
    for (const dk_norm_gate gate : {DK_NORM_GATE_SILU, DK_NORM_GATE_SIGMOID}) {
      verify(make({.dtype = dtype, .gate = gate}));
      verify(make({.dtype = dtype, .gate = gate, .has_weight = false, .has_bias = true}));
    }
    verify(make({.dtype = dtype, .has_weight = false}));
    verify(make({.dtype = dtype, .weight_shift = 1, .eps = 2}));
    verify(make({.dtype = dtype, .optional_gradients = false}));
  }
}

TEST_P(GatedNormConformance, ResidualsAndSums) {
  for (const dk_dtype residual : {0, 0 + DK_BFLOAT16, 0 + DK_FLOAT32}) {
    for (const dk_dtype sum : {0, 0 + DK_BFLOAT16, 0 + DK_FLOAT32}) {
      verify(make({.residual_dtype = residual, .sum_dtype = sum}));
    }
  }
}

// The largest needs more scratch than a thread's stack gives.
TEST_P(GatedNormConformance, Channels) {
  for (const int64_t channels : {3, 8, 17, 40, 96, 128, 192, 256, 264, 512, 1536, 4096, 20003}) {
    const int64_t heads = channels <= 512 ? 11 : 1;
    for (const GatedNormCase& spec : plain_and_full({1, 2, heads, channels})) verify(make(spec));
  }
}

// With one channel, y is a sign but for eps, and grad_x is about eps. So eps is large here.
TEST_P(GatedNormConformance, OneChannel) {
  verify(make({.dtype = DK_FLOAT32, .shape = {37, 1}, .has_bias = true, .eps = 1}));
}

TEST_P(GatedNormConformance, RanksAndNoRows) {
  for (const Integers& shape : std::vector<Integers>{
           {32}, {35, 32}, {3, 2, 32}, {3, 1, 1, 32}, {0, 32}, {2, 0, 3, 32}, {0, 2, 3, 32}}) {
    for (const GatedNormCase& spec : plain_and_full(shape)) verify(make(spec));
  }
}

TEST_P(GatedNormConformance, SeededMixes) {
  for (uint64_t seed = 0; seed < (small() ? 16 : 60); ++seed) {
    Random random(seed);
    const auto dtype = [&] { return random.pick<dk_dtype>({DK_BFLOAT16, DK_FLOAT16, DK_FLOAT32}); };
    const auto sometimes = [&] { return random.chance(0.4) ? dtype() : 0; };
    GatedNormCase spec = {dtype(),
                          {random.integer(1, 2), random.integer(1, 5), random.integer(1, 6),
                           random.pick({8, 8, 5}) * random.integer(3, 40)},
                          random.pick<dk_norm_gate>({DK_NORM_GATE_SILU, DK_NORM_GATE_SIGMOID}),
                          random.chance(0.8),
                          random.chance(0.4),
                          sometimes(),
                          sometimes(),
                          sometimes(),
                          sometimes()};
    spec.weight_shift = spec.has_weight ? random.pick({0.0, 1.0}) : 0;
    spec.eps = random.pick({0.0, 1e-5, 0.5});
    spec.seed = seed;
    verify(make(spec));
  }
}

TEST_P(GatedNormConformance, Layouts) {
  for (const Layout layout :
       {Layout::kProjection, Layout::kOddStride, Layout::kOffByOne, Layout::kHeadsFirst,
        Layout::kChannelFirst, Layout::kReversed, Layout::kSpread}) {
    SCOPED_TRACE(name_of(layout));
    for (const GatedNormCase& spec : plain_and_full({2, 3, 2, 24})) {
      GatedNormCall call = make(spec);
      for (Tensor* channels : {&call.weight, &call.bias}) channels->lay_out(Layout::kSpread);
      call.z.lay_out(layout);
      verify(call);
      for (Tensor* input : call.token_inputs()) input->lay_out(layout);
      for (Tensor* output : call.token_outputs()) output->lay_out(layout);
      verify(call);
    }
  }
}

// The gradient of a plain sum arrives as one element.
TEST_P(GatedNormConformance, BroadcastInputs) {
  for (const GatedNormCase& spec : plain_and_full({2, 3, 2, 24})) {
    GatedNormCall call = make(spec);
    for (int axis = 0; axis < 4; ++axis) {
      for (Tensor* input : {&call.z, &call.grad_output}) input->broadcast(axis);
      verify(call);
    }
  }
}

TEST_P(GatedNormConformance, InPlace) {
  for (const GatedNormCase& spec : plain_and_full({2, 5, 3, 96})) {
    GatedNormCall call = make(spec);
    call.z.lay_out(Layout::kProjection);
    const Outcome expected = reference(call);
    call.overwrite_inputs();
    if (const auto outcome = run(call)) expect_right(call, *outcome, expected);
  }
}

TEST_P(GatedNormConformance, SaturatedGatesAndExtremeRows) {
  for (const dk_norm_gate gate : {DK_NORM_GATE_SILU, DK_NORM_GATE_SIGMOID}) {
    for (const double z : {-20, 20}) {
      GatedNormCall call = make({.dtype = DK_FLOAT32, .gate = gate});
      call.z.fill(z);
      verify(call);
    }
    GatedNormCall call = make({.gate = gate});
    call.z.scale(300);
    verify(call);
  }
  for (const double factor : {0.0, 1e-3, 1e4}) {  // The squares of the last overflow float16.
    GatedNormCall call = make({.dtype = factor > 1 ? DK_FLOAT16 : DK_FLOAT32});
    call.x.scale(factor);
    call.grad_output.scale(factor > 1 ? 100 : 1);
    verify(call);
  }
}

TEST_P(GatedNormConformance, RowsKeepTheirBitsBesideNanAndAlone) {
  for (const GatedNormCase& spec : plain_and_full({1, 3, 3, 40})) {
    GatedNormCall call = make(spec);
    const auto alone = run(*call.slice(1, 1, 2));
    for (Tensor* input : call.token_inputs()) {
      for (const int64_t token : {0, 2}) input->fill(1, token, token + 1, NAN);
    }
    const auto beside = run(call);
    if (alone && beside) expect_same_bits(call, "token 1", beside->take(1, {1}), *alone);
  }
}

// Enough rows for every thread of a grid to take several, and for several parts on the CPU.
TEST_P(GatedNormConformance, ManyRowsGiveTheSameBitsOnAnyThreads) {
  const int64_t tuned_heads = small() ? 721 : 3401;
  std::vector<Integers> shapes = {{1, 3, kernel().name == "cuda_rows" ? tuned_heads : 101, 264}};
  if (!small()) shapes.push_back({3, 7, 3301, 8});
  for (const Integers& shape : shapes) {
    for (const GatedNormCase& spec : plain_and_full(shape)) {
      const GatedNormCall call = make(spec);
      dk_set_num_threads(3);
      const auto first = run(call);
      dk_set_num_threads(1);
      const auto second = small() && on_cuda() ? first : run(call);
      dk_set_num_threads(0);
      if (!first || !second) continue;
      expect_right(call, *first, shared_reference(call));
      expect_same_bits(call, "repeated", *second, *first);
    }
  }
}

TEST_P(GatedNormConformance, EachTensorInTurnSpansNineGigabytes) {
  constexpr int64_t kBytes = 9'000'000'000;
  if (!can_hold(kernel().device, kBytes * 5 / 4)) GTEST_SKIP() << "needs a device with 12 GB";
  for (const GatedNormCase& spec : plain_and_full({1, 3, 2, 16})) {
    GatedNormCall call = make(spec);
    std::vector<Tensor*> tensors = call.token_inputs();
    for (Tensor* output : call.token_outputs()) tensors.push_back(output);
    for (Tensor* tensor : tensors) {
      if (!*tensor) continue;
      const int64_t dense = std::exchange(tensor->strides[1], kBytes / size_of(tensor->dtype) / 2);
      verify(call);
      tensor->strides[1] = dense;
    }
  }
}

// Past what the tuned CUDA kernel's offsets hold, in either direction.
TEST_P(GatedNormConformance, RowsEighteenGigabytesApart) {
  constexpr int64_t kStride = 9'000'000'000;
  if (!can_hold(kernel().device, kStride * 5 / 2)) GTEST_SKIP() << "needs a device with 23 GB";
  for (const int64_t stride : {kStride, -kStride}) {
    GatedNormCall call = make({.shape = {2, 16}});
    call.z.strides[0] = stride;
    verify(call);
  }
}

DK_TEST_EACH_KERNEL(GatedNormConformance, "gated_norm");
INSTANTIATE_TEST_SUITE_P(Backward, GatedNormConformance,
                         testing::ValuesIn(kernel_rows("gated_norm_backward")), kernel_label);

}  // namespace
}  // namespace dk::test
