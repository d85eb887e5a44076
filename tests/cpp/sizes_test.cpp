// Strides, offsets and counts that overflow narrow integers or a GPU's grid, and tight buffers.
#include "core/dtype.h"
#include "core/error.h"
#include "support/causal_conv_case.h"
#include "support/delta_rule_backward_case.h"
#include "support/fixture.h"
#include "support/webgpu_limits.h"

namespace dk::test {
namespace {

// Past 2^32 elements of 16 bits, and past 2^31 of 32 bits.
constexpr int64_t kHugeBytes = 9'000'000'000;

// Widens the outermost axis until the tensor spans that many bytes.
void stretch(Tensor& tensor, int64_t bytes = kHugeBytes) {
  int outermost = -1;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    if (outermost < 0 || tensor.strides[axis] > tensor.strides[outermost]) outermost = axis;
  }
  const int64_t steps = tensor.shape[outermost] - 1;
  tensor.strides[outermost] = round_up(bytes / size_of(tensor.dtype) / steps, int64_t{64});
}

// Why the kernel's device has no tensor of kHugeBytes, or nullptr.
const char* why_not_huge(const KernelRow& kernel) {
  if (can_hold(kernel.device, kHugeBytes * 5 / 4)) return nullptr;
  return kernel.backend == "webgpu" ? "WebGPU refuses such tensors, as PastABinding shows"
                                    : "needs a device with 12 GB";
}

class WideOffsets : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (!IsSkipped() && why_not_huge(kernel()) != nullptr) GTEST_SKIP() << why_not_huge(kernel());
  }
};

TEST_P(WideOffsets, EachTensorInTurnSpansNineGigabytes) {
  for (const Batch& batch : {Batch{.tokens = small() ? 8 : 72}, Batch{.rows = 3, .tokens = 1}}) {
    for (const auto& call : calls(batch, /*few=*/true)) {
      std::vector<Tensor*> tensors = call->token_inputs();
      for (Tensor* output : call->token_outputs()) tensors.push_back(output);
      for (size_t i = 0; i < tensors.size(); ++i) {
        if (!*tensors[i]) continue;
        SCOPED_TRACE(concat("token tensor ", i, " of ", tensors.size()));
        const Integers strides = tensors[i]->strides;
        stretch(*tensors[i]);
        check_shared(*call);
        tensors[i]->strides = strides;
      }
    }
  }
}

TEST_P(WideOffsets, Slot4096OfALargePool) {
  constexpr int64_t kSlot = 4096;
  for (const int64_t tokens : {1, 8}) {
    const Batch batch{.tokens = tokens, .states = States::kInPlace, .read_slots = {0}};
    for (const auto& call : calls(batch, /*few=*/true)) {
      const Outcome expected = reference(*call);
      const std::unique_ptr<Call> far = call->clone();
      far->initial_state.strides[0] = int64_t{32} * 128 * 128;
      far->initial_state.hidden = kSlot;
      far->read_slots = Tensor::of(DK_INT32, {kSlot});
      if (const auto outcome = run(*far)) expect_matches(*call, *outcome, expected);
    }
  }
}

DK_TEST_EACH_KERNEL(WideOffsets, "");

using PastABinding = KernelTest;

// On the host at 9 GB, and on the adapter past a lowered limit.
TEST_P(PastABinding, EachTensorInTurnIsRefusedAndNothingIsWritten) {
  const WebGpuLimits limits("binding_bytes=524288");
  const Calls all = calls({.rows = 2, .tokens = 5, .states = States::kInPlace}, /*few=*/true);
  Call& call = *all[0];
  if (!accepts(Launch(call, kernel()), call)) return;
  std::vector<Tensor*> tensors = call.token_inputs();
  for (Tensor* output : call.token_outputs()) tensors.push_back(output);
  if (!call.backward) tensors.push_back(&call.initial_state);
  for (size_t i = 0; i < 2 * tensors.size(); ++i) {
    Tensor& tensor = *tensors[i / 2];
    if (!tensor) continue;
    SCOPED_TRACE(concat("tensor ", i / 2, " of ", call.description));
    const Integers strides = tensor.strides;
    KernelRow row = kernel();
    if (i % 2 == 0) row.device = {};
    stretch(tensor, i % 2 == 0 ? kHugeBytes : 600'000);
    Launch launch(call, row);
    const bool at_once = launch.status() == DK_ERROR_UNSUPPORTED;
    EXPECT_TRUE(at_once || i % 2 == 1) << "the plan must refuse a host tensor";
    const Outcome outcome = launch.run();
    EXPECT_EQ(outcome.status, DK_ERROR_UNSUPPORTED);
    EXPECT_NE(outcome.message.find("BindingSize"), std::string::npos) << outcome.message;
    if (!at_once) expect_same_bits(call, "after a refusal", outcome, Outcome::before(call));
    tensor.strides = strides;
  }
}

INSTANTIATE_TEST_SUITE_P(, PastABinding, testing::ValuesIn(kernel_rows("", "webgpu")),
                         kernel_label);

// Thousands of sequences beside a long one: a kernel that gave each the long one's time would take
// ten thousand times as long.
Batch one_long_among_thousands() {
  Integers lengths(20000, 1);
  lengths[7] = 20000;
  Batch batch = Batch::packed(lengths);
  batch.states = States::kNone;
  return batch;
}

class CausalConvSizes : public KernelTest {
 protected:
  void check_case(const CausalConvCase& spec) {
    check_shared(*make_causal_conv(kernel().op, spec));
  }
};

TEST_P(CausalConvSizes, LargeSliceOfAWideProjection) {
  if (small()) GTEST_SKIP() << "120,000 tokens are too many for an emulator or a sanitizer";
  if (why_not_huge(kernel()) != nullptr) GTEST_SKIP() << why_not_huge(kernel());
  const auto call = make_causal_conv(kernel().op, {.channels = 8, .batch = {.tokens = 120000}});
  call->x.set_stride(1, 36864);
  check_shared(*call);
}

TEST_P(CausalConvSizes, LargeNumberOfSequences) {
  if (small()) GTEST_SKIP() << "70,000 sequences are too many for an emulator or a sanitizer";
  constexpr int64_t kCount = 70000;
  for (const Batch& batch :
       {Batch{.rows = kCount, .tokens = 1}, Batch::packed(Integers(kCount, 2))}) {
    check_case({.channels = 8, .batch = batch});
  }
  constexpr Layout kFirst = Layout::kChannelFirst;
  check_case({DK_BFLOAT16, 2, 4, kFirst, kFirst, {.rows = kCount, .tokens = 8}});
}

TEST_P(CausalConvSizes, LargeSequenceAmongThousandsOfShortOnes) {
  if (small()) GTEST_SKIP() << "40,000 tokens are too many for an emulator or a sanitizer";
  check_case({.channels = 8, .batch = one_long_among_thousands()});
}

// Every buffer in these tests has its exact size, so a sanitizer sees a read of token 65.
TEST_P(CausalConvSizes, SequenceIdsOnePastATile) {
  for (CausalConvCase spec : typical_causal_convs({.tokens = 65}, small())) {
    spec.seq_idx.assign(30, 0);
    spec.seq_idx.resize(64, 1);
    spec.seq_idx.push_back(2);
    check_case(spec);
  }
}

DK_TEST_EACH_KERNEL(CausalConvSizes, "causal_conv");
INSTANTIATE_TEST_SUITE_P(Backward, CausalConvSizes,
                         testing::ValuesIn(kernel_rows("causal_conv_backward")), kernel_label);

class DeltaRuleSizes : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (!IsSkipped() && small()) GTEST_SKIP() << "too large for an emulator or a sanitizer";
  }

  static std::unique_ptr<DeltaRuleCall> make_call(const DeltaRuleCase& spec) {
    if (kernel().op == "delta_rule") return std::make_unique<DeltaRuleCall>(spec);
    return std::make_unique<DeltaRuleBackwardCall>(spec);
  }

  // Packs `count` sequences that repeat seven different ones, so the reference runs only on those.
  void check_repeats(DeltaRuleCase spec, int64_t count, int64_t length) {
    constexpr int64_t kDistinct = 7;
    if (!on_cuda()) spec.key_dim = spec.value_dim = 4;  // The host has no grid and no tuned sizes.
    spec.batch = Batch::packed(Integers(kDistinct, length));
    const std::unique_ptr<Call> distinct = make_call(spec);
    // These have a row for each sequence, which would be too many.
    if (distinct->backward) distinct->grad_final_state = distinct->final_state = {};
    Integers tokens(count * length);
    for (int64_t t = 0; t < count * length; ++t) tokens[t] = t % (kDistinct * length);
    Integers reads(count);
    Integers writes(count);
    for (int64_t n = 0; n < count; ++n) {
      reads[n] = n % kDistinct;
      writes[n] = n < count - kDistinct ? -1 : reads[n];
    }
    const std::unique_ptr<Call> call = distinct->take(1, tokens);
    call->cu_seqlens = Tensor::of(DK_INT32, Batch::packed(Integers(count, length)).cu_seqlens);
    call->read_slots = Tensor::of(DK_INT32, reads);
    call->write_slots = Tensor::of(DK_INT32, writes);
    const std::optional<Outcome> outcome = run(*call);
    if (outcome) expect_matches(*call, *outcome, reference(*distinct).take(1, tokens));
  }
};

TEST_P(DeltaRuleSizes, LargeNumberOfSequenceHeads) {
  check_repeats({.key_heads = 2, .value_heads = 32}, 2048, 1);
}

TEST_P(DeltaRuleSizes, LargeNumberOfSequences) {
  check_repeats({.key_dim = 64, .value_dim = 64, .value_heads = 1}, 65540, 2);
}

TEST_P(DeltaRuleSizes, LargeSequenceAmongThousandsOfShortOnes) {
  check_shared(*make_call({kGdn, DK_BFLOAT16, 8, 8, one_long_among_thousands(), 1, 1}));
}

// One token repeats by a stride of 0. The state soon settles, so a short run gives the last rows.
TEST_P(DeltaRuleSizes, LargeNumberOfChunksInOneSequence) {
  constexpr int64_t kChecked = 128;
  const auto call = make_call({kGdn, DK_BFLOAT16, 64, 64, {.tokens = 2 * kChecked}, 1, 1});
  call->g.fill(-1);
  for (Tensor* input : call->token_inputs()) input->broadcast(1);
  const Outcome expected = reference(*call).of_sequence(0, 1, kChecked, 2 * kChecked);

  const std::unique_ptr<Call> tail = call->slice(1, 0, kChecked);
  std::vector<Tensor*> tensors = tail->token_inputs();
  for (Tensor* input : tensors) input->broadcast(1);
  for (Tensor* output : tail->token_outputs()) tensors.push_back(output);
  for (Tensor* tensor : tensors) {
    tensor->hidden_axis = 1;
    tensor->hidden = (on_gpu() ? 65536 : 64) * int64_t{64};  // The host has no grid.
  }
  std::optional<double> limit;  // The key repeats too, which gradients feel even under decay.
  if (tail->backward) limit = repeated_key_factor(DK_BFLOAT16, 1) * gradient_limit(DK_BFLOAT16);
  if (const auto outcome = run(*tail)) expect_matches(*tail, *outcome, expected, limit);
}

DK_TEST_EACH_KERNEL(DeltaRuleSizes, "delta_rule");
INSTANTIATE_TEST_SUITE_P(Backward, DeltaRuleSizes,
                         testing::ValuesIn(kernel_rows("delta_rule_backward")), kernel_label);

}  // namespace
}  // namespace dk::test
