// Every kernel of the affine matrix product against the reference.
#include <cmath>

#include "core/dtype.h"
#include "core/error.h"
#include "deltakern/affine_matmul.h"
#include "deltakern/runtime.h"
#include "support/fixture.h"
#include "support/webgpu_limits.h"

namespace dk::test {
namespace {

struct Case {
  dk_dtype dtype = DK_BFLOAT16;
  int32_t bits = 4;
  int32_t group_size = 64;
  int64_t tokens = 1;
  int64_t rows = 9;
  int64_t depth = 128;
  dk_dtype weight_dtype = 0;  // Of dense weights, or of scales and biases. 0: that of x.
  dk_dtype output_dtype = 0;  // Likewise.
  bool constant_weights = false;
};

class MatmulCall : public Call {
 public:
  explicit MatmulCall(const Case& given) : spec(given) {
    dtype = spec.dtype;
    const dk_dtype weight_dtype = spec.weight_dtype != 0 ? spec.weight_dtype : dtype;
    output =
        Tensor(spec.output_dtype != 0 ? spec.output_dtype : dtype, {spec.tokens, spec.rows}, NAN);
    description =
        concat(name_of_dtype(dtype), " x ", name_of_dtype(weight_dtype), " to ",
               name_of_dtype(output.dtype), " bits=", spec.bits, " group=", spec.group_size,
               " M=", spec.tokens, " N=", spec.rows, " K=", spec.depth);
    Random random(spec.tokens + 31 * spec.rows + 961 * spec.depth + spec.bits);
    x = Tensor(dtype, {spec.tokens, spec.depth});
    x.generate([&](int64_t) { return random.normal(); });
    if (spec.bits == 0) {
      weight = Tensor(weight_dtype, {spec.rows, spec.depth});
      weight.generate([&](int64_t) { return 0.05 * random.normal(); });
      return;
    }
    weight = Tensor(DK_UINT32, {spec.rows, spec.depth * spec.bits / 32});
    weight.generate([&](int64_t) { return static_cast<double>(random.integer(0, UINT32_MAX)); });
    // As a quantiser leaves them: scales of either sign, and weights that lie around zero.
    const double top = std::exp2(spec.bits) - 1;
    scales = Tensor(weight_dtype, {spec.rows, spec.depth / spec.group_size});
    scales.generate([&](int64_t) { return random.uniform(0.1, 0.3) * random.pick({-1, 1}) / top; });
    biases = scales;
    biases.generate(
        [&](int64_t i) { return -scales.values[i] * top * random.uniform(0.45, 0.55); });
  }

  [[nodiscard]] std::unique_ptr<Call> clone() const override {
    return std::make_unique<MatmulCall>(*this);
  }

  [[nodiscard]] Entry bind(Placer& placer) const override {
    const dk_affine_matmul_args args = {.struct_size = sizeof(args),
                                        .x = placer.input("x", x),
                                        .weight = placer.input("weight", weight),
                                        .scales = placer.input("scales", scales),
                                        .biases = placer.input("biases", biases),
                                        .y = placer.output(),
                                        .bits = spec.bits,
                                        .group_size = spec.bits == 0 ? 0 : spec.group_size,
                                        .constant_weights = spec.constant_weights ? 1 : 0};
    return [args](const dk_call* call, dk_plan* plan) {
      return plan != nullptr ? dk_affine_matmul_plan(&args, call, plan)
                             : dk_affine_matmul(&args, call);
    };
  }

  std::vector<Tensor*> token_inputs() override { return {&x}; }

  // Those that are present.
  std::vector<Tensor*> tensors() {
    if (spec.bits == 0) return {&x, &weight, &output};
    return {&x, &weight, &scales, &biases, &output};
  }

  Case spec;
  Tensor x, weight, scales, biases;
};

constexpr int32_t kAllBits[] = {0, 2, 3, 4, 5, 6, 8};

// Enough for every back end to take its path for prefill.
constexpr int64_t kManyTokens = 19;

class AffineMatmul : public KernelTest {
 protected:
  void TearDown() override {
    dk_set_num_threads(0);
    KernelTest::TearDown();
  }

  // The limit is that of x, or of the output if that is coarser.
  std::optional<Outcome> check(const MatmulCall& call) {
    std::optional<Outcome> outcome = run(call);
    if (outcome) {
      expect_close(call, "y", outcome->output, shared_reference(call).output,
                   std::max(error_limit(call.dtype), error_limit(call.output.dtype)));
    }
    return outcome;
  }
  void check(const Case& spec) { check(MatmulCall(spec)); }
};

TEST_P(AffineMatmul, EachFormat) {
  for (const int32_t bits : kAllBits) {
    for (const int32_t group_size : {32, 64, 128}) {
      // Each width meets each dtype, and across widths so does each size of group.
      constexpr dk_dtype kTypes[] = {DK_BFLOAT16, DK_FLOAT16, DK_FLOAT32};
      const dk_dtype dtype = kTypes[(bits + group_size / 64) % 3];
      for (const int64_t tokens : {int64_t{2}, kManyTokens}) {
        check({dtype, bits, group_size, tokens, 9, 3 * int64_t{group_size}});
      }
    }
  }
}

// The test unpacks the words itself, a bit at a time, and the identity reads out each weight.
TEST_P(AffineMatmul, EachCodeIsWhereTheFormatSays) {
  for (const int32_t bits : {2, 3, 4, 5, 6, 8}) {
    MatmulCall call({DK_BFLOAT16, bits, 32, 32, 8, 32});
    call.x.generate([](int64_t i) { return i / 32 == i % 32 ? 1 : 0; });
    call.scales.fill(1);
    call.biases.fill(0);
    Tensor codes = call.output;
    codes.generate([&](int64_t i) {
      uint32_t code = 0;
      for (int bit = 0; bit < bits; ++bit) {
        const int64_t at = (i % 8 * 32 + i / 8) * bits + bit;
        code |= (static_cast<uint32_t>(call.weight.values[at / 32]) >> at % 32 & 1U) << bit;
      }
      return code;
    });
    if (const auto outcome = run(call)) expect_close(call, "codes", outcome->output, codes, 0);
  }
}

TEST_P(AffineMatmul, SizesAroundTiles) {
  for (const int64_t tokens : {0, 1, 7, 8, 9, 16, 17, 33, 129}) {
    check({.tokens = tokens, .depth = 64});
  }
  for (const int64_t tokens : {int64_t{1}, kManyTokens}) {
    for (const int64_t rows : {1, 8, 67, 221}) {
      check({.tokens = tokens, .rows = rows, .depth = 64});
    }
    for (const int64_t depth : {1, 7, 8, 72, 263, 520}) {
      check({.bits = 0, .tokens = tokens, .rows = 6, .depth = depth});
    }
    for (const int32_t bits : {4, 5, 8}) {
      check({.bits = bits, .group_size = 32, .tokens = tokens, .depth = 1056});
    }
  }
}

// A CPU reads these in vectors, the last of which overlaps the one before.
TEST_P(AffineMatmul, BFloat16ScalesThatDoNotFillVectors) {
  for (const int32_t bits : {4, 8}) {
    check({DK_FLOAT32, bits, 32, 1, 5, 19 * int64_t{32}, DK_BFLOAT16});
  }
}

TEST_P(AffineMatmul, LongRows) { check({.tokens = 2, .depth = 4160}); }

TEST_P(AffineMatmul, MixedDtypes) {
  for (const int32_t bits : {0, 4}) {
    for (const int64_t tokens : {int64_t{1}, kManyTokens}) {
      Case spec = {DK_FLOAT32, bits, 64, tokens, 9, 64, DK_BFLOAT16};
      check(spec);
      spec.output_dtype = spec.weight_dtype = DK_FLOAT16;
      check(spec);
      check({DK_BFLOAT16, bits, 64, tokens, 9, 64, DK_FLOAT32});
      check({DK_BFLOAT16, bits, 64, tokens, 9, 64, 0, DK_FLOAT32});
      check({DK_FLOAT64, bits, 64, tokens, 9, 64, DK_FLOAT16});
      if (!on_gpu()) check({DK_FLOAT32, bits, 64, tokens, 9, 64, DK_FLOAT64, DK_FLOAT64});
    }
  }
}

TEST_P(AffineMatmul, EachTensorInEachLayout) {
  for (const Case& spec : {Case{.tokens = 2}, Case{.bits = 0, .rows = 5, .depth = 16},
                           Case{DK_FLOAT16, 3, 32, kManyTokens, 8, 64}}) {
    MatmulCall call(spec);
    for (Tensor* tensor : call.tensors()) {
      const Tensor dense = *tensor;
      for (const Layout layout : {Layout::kProjection, Layout::kOddStride, Layout::kOffByOne,
                                  Layout::kReversed, Layout::kSpread}) {
        SCOPED_TRACE(name_of(layout));
        tensor->lay_out(layout, 0);
        check(call);
      }
      tensor->strides = {1, tensor->shape[0]};
      check(call);
      tensor->strides = {-tensor->shape[1], 1};
      check(call);
      *tensor = dense;
    }
  }
}

TEST_P(AffineMatmul, EachTensorInTurnSpansNineGigabytes) {
  constexpr int64_t kBytes = 9'000'000'000;
  if (!can_hold(kernel().device, kBytes * 5 / 4)) GTEST_SKIP() << "needs a device with 12 GB";
  for (const int64_t tokens : {int64_t{2}, kManyTokens}) {
    MatmulCall call({.tokens = tokens, .depth = 64});
    for (Tensor* tensor : call.tensors()) {
      const int64_t stride = tensor->strides[0];
      tensor->strides[0] =
          round_up<int64_t>(kBytes / size_of(tensor->dtype) / (tensor->shape[0] - 1), 64);
      check(call);
      tensor->strides[0] = stride;
    }
  }
}

// The sums of scaled codes and of biases then each dwarf the result.
TEST_P(AffineMatmul, PositiveInputsAndScales) {
  for (const dk_dtype dtype : {DK_FLOAT32, DK_FLOAT16}) {
    MatmulCall call({dtype, 4, 128, 2, small() ? 8 : 32, small() ? 1024 : 12288});
    call.x.generate([&](int64_t i) { return 10 + call.x.values[i]; });
    call.scales.generate([&](int64_t i) { return std::abs(call.scales.values[i]); });
    call.biases.generate([&](int64_t i) { return -7.5 * call.scales.values[i]; });
    check(call);
  }
}

TEST_P(AffineMatmul, ANaNStaysInItsRowOrToken) {
  for (const int64_t tokens : {int64_t{2}, int64_t{3}, kManyTokens}) {
    MatmulCall call({.tokens = tokens, .depth = 192});
    std::optional<Outcome> expected = check(call);
    if (!expected) continue;
    call.x.values[192] = NAN;
    call.scales.values[3] = NAN;
    expected->output.fill(0, 1, 2, NAN);
    expected->output.fill(1, 1, 2, NAN);
    expect_same_bits(call, "y", run(call).value().output, expected->output);
  }
}

TEST_P(AffineMatmul, OutliersAndExtremeMagnitudes) {
  for (const double size : {1e-24, 1.0, 1e24}) {
    MatmulCall call({.tokens = 2, .rows = 16});
    call.description += concat(" size=", size);
    call.x.generate([&](int64_t i) { return call.x.values[i] * size * (i == 5 ? 1000 : 1); });
    call.x.fill(1, 64, 128, 0);
    const std::optional<Outcome> outcome = run(call);
    if (!outcome) continue;
    // Each token on its own, as the outlier would hide the other's error.
    for (const int64_t t : {0, 1}) {
      expect_close(call, "y", outcome->output.slice(0, t, t + 1),
                   shared_reference(call).output.slice(0, t, t + 1), error_limit(call.dtype));
    }
  }
}

// Kernels that hold x in fixed point have their largest digits just below a power of two.
TEST_P(AffineMatmul, InputsJustBelowAPowerOfTwo) {
  for (const double size : {2 - 0x1p-23, 2 - 0x1p-7, 2 - 0x1p-6, 2 - 0x1p-6 - 0x1p-23}) {
    MatmulCall call({DK_FLOAT32, 4, 64, 2, 5, 1024, DK_BFLOAT16});
    call.description += concat(" size=", size);
    call.x.generate([&](int64_t i) { return i < 1024 ? size : -size; });
    std::fill_n(call.weight.values.begin(), 128, UINT32_MAX);
    check(call);
  }
}

TEST_P(AffineMatmul, AnInfinityIsNeverLost) {
  MatmulCall call({});
  call.x.values[70] = INFINITY;
  const std::optional<Outcome> outcome = run(call);
  if (!outcome) return;
  for (const double y : outcome->output.values) EXPECT_FALSE(std::isfinite(y));
}

TEST_P(AffineMatmul, InvariantRowsKeepTheirBits) {
  for (const int32_t bits : {0, 4, 6}) {
    MatmulCall call({DK_BFLOAT16, bits, 64, kManyTokens, 9, 256, 0, DK_FLOAT32});
    call.flags = DK_CALL_INVARIANT;
    const std::optional<Outcome> whole = check(call);
    if (!whole) continue;
    for (const int64_t first : {int64_t{3}, kManyTokens - 1}) {
      expect_same_bits(call, "y", run(*call.slice(0, first, kManyTokens)).value().output,
                       whole->output.slice(0, first, kManyTokens));
    }
  }
}

TEST_P(AffineMatmul, ProjectionSizesOnAnyNumberOfThreads) {
  if (small()) GTEST_SKIP() << "too large for an emulator or a sanitizer";
  // The last needs a workspace on the CPU. A GPU has other shapes of launch for many rows.
  std::vector<Case> cases = {{.rows = 262, .depth = 2560},
                             {DK_FLOAT32, 8, 64, 140, 40, 1024},
                             {.bits = 3, .tokens = 2, .depth = 20480}};
  if (on_gpu()) {
    cases.insert(cases.end(), {{.tokens = 2, .rows = 8192, .depth = 2560},
                               {.rows = 2560, .depth = 4096, .constant_weights = true},
                               {DK_FLOAT16, 4, 128, 8, 5000, 640},
                               {.rows = 20000, .depth = 64},
                               {.tokens = 300, .rows = 300, .depth = 1024},
                               {DK_FLOAT16, 8, 32, 1100, 2100, 96},
                               {DK_BFLOAT16, 0, 0, 1100, 2100, 72},
                               {.group_size = 32, .tokens = 600000, .rows = 8, .depth = 32}});
  }
  for (const Case& spec : cases) {
    const MatmulCall call(spec);
    dk_set_num_threads(1);
    const std::optional<Outcome> first = check(call);
    dk_set_num_threads(3);
    if (first) expect_same_bits(call, "y", run(call).value().output, first->output);
  }
}

TEST_P(AffineMatmul, TensorsPastABindingAreSplit) {
  if (kernel().device.type != DK_DEVICE_WEBGPU) GTEST_SKIP() << "only WebGPU has bindings";
  const WebGpuLimits limits("binding_bytes=4096,workgroup_bytes=16384");
  check({.tokens = 41, .rows = 301});
  check({.bits = 0, .tokens = 3, .rows = 70});
}

TEST_P(AffineMatmul, SeededMixes) {
  Random random(6);
  for (int i = 0; i < (small() ? 8 : 60); ++i) {
    Case spec = {random.pick({DK_BFLOAT16, DK_FLOAT16, DK_FLOAT32}), kAllBits[random.integer(0, 6)],
                 random.pick({32, 64, 128}), random.integer(1, 24), random.integer(1, 24)};
    spec.depth = spec.group_size * random.integer(1, small() ? 3 : 12);
    spec.constant_weights = random.chance(0.5);
    check(spec);
  }
}

DK_TEST_EACH_KERNEL(AffineMatmul, "affine_matmul");

}  // namespace
}  // namespace dk::test
