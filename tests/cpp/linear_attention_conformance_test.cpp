// Linear attention and its gradients on every kernel, against the float64 reference.
#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "deltakern/runtime.h"
#include "support/batches.h"
#include "support/fixture.h"
#include "support/linear_attention_case.h"
#include "support/webgpu_limits.h"

namespace dk::test {
namespace {

class LinearAttention : public KernelTest {
 protected:
  using Case = LinearAttentionCase;
  static constexpr LinearDecay kDecays[] = {LinearDecay::kLogPerToken, LinearDecay::kMultiplier,
                                            LinearDecay::kLogPerHead, LinearDecay::kNone};

  static bool backward() { return kernel().op.ends_with("_backward"); }
  static LinearAttentionCall make(const Case& spec) { return {spec, backward()}; }
  static std::vector<Case> typical(const Batch& batch) {
    return typical_linear_attentions(batch, kernel().device, small());
  }
  // More than one tile of every chunked kernel, and part of another.
  static Batch some_tiles() { return {.tokens = small() ? 70 : 150}; }

  static Case in_order(Case spec, int order) {
    spec.strict = (order & 1) != 0;
    spec.decay_last = (order & 2) != 0;
    return spec;
  }

  void check_case(const Case& spec) {
    const LinearAttentionCall call = make(spec);
    const std::optional<Outcome> outcome = run(call);
    if (!outcome) return;
    const Outcome& expected = shared_reference(call);
    expect_matches(call, *outcome, expected);
    if (backward() || !spec.history) return;
    const Tensor& history = outcome->gradient("history");
    expect_close(call, "history", history, expected.gradient("history"),
                 std::max(error_limit(spec.dtype), error_limit(history.dtype)));
  }

  // Checks the call after `edit`, which `what` names.
  template <class Edit>
  void check_edited(const Case& spec, const std::string& what, Edit edit) {
    LinearAttentionCall call = make(spec);
    edit(call);
    call.description += "; " + what;
    check_shared(call);
  }
};

TEST_P(LinearAttention, OrdersAndDecays) {
  for (const Case& base : typical(some_tiles())) {
    for (int order = 0; order < 4; ++order) {
      for (int decay = 0; decay < 4; ++decay) {
        if (small() && decay != order) continue;
        Case spec = in_order(base, order);
        spec.decay = kDecays[decay];
        check_case(spec);
      }
    }
  }
}

TEST_P(LinearAttention, AbsentKeyAndSharedValue) {
  for (Case spec : typical({.rows = 2, .tokens = small() ? 20 : 70})) {
    spec.heads = 3;
    spec.scale = -0.3;
    spec.strict = false;  // Then a query that is its own key meets itself.
    for (const bool key_is_query : {false, true}) {
      spec.key_is_query = key_is_query;
      spec.shared_value = !key_is_query;
      check_case(spec);
    }
  }
}

TEST_P(LinearAttention, Lengths) {
  const Integers lengths =
      small() ? Integers{1, 17, 64, 129} : Integers{1, 2, 7, 16, 17, 33, 63, 64, 65, 128, 129, 257};
  for (const int64_t tokens : lengths) {
    for (const Case& spec : typical({.tokens = tokens})) check_case(spec);
  }
}

TEST_P(LinearAttention, OptionalStatesAndPackedSequences) {
  for (const int64_t length : {1, small() ? 66 : 130}) {
    std::vector<Batch> batches = packed_batches(length);
    for (Batch batch : batches_with_optional_states(length)) {
      if (small()) batch.rows = 1;
      batches.push_back(batch);
    }
    for (const Batch& batch : batches) {
      for (const Case& spec : typical(batch)) check_case(spec);
    }
  }
}

TEST_P(LinearAttention, HeadSizesOfModels) {
  const int64_t tokens = small() ? 66 : 140;
  for (const dk_dtype dtype : {DK_BFLOAT16, DK_FLOAT32}) {
    check_case({dtype, 128, 128, {.tokens = tokens}, 1});
    check_case(as_dragon({dtype, 24, 96, {.tokens = tokens}}));
    if ((small() || !on_gpu()) && dtype == DK_FLOAT32) continue;
    check_case(as_dragon({dtype, 128, 512, {.tokens = tokens}, small() ? 1 : 2}));
  }
  check_case({DK_FLOAT16, 64, 64, {.tokens = tokens}, 1});
  check_case({DK_FLOAT32, 1, 1, {.rows = 3, .tokens = tokens}, 12});
}

// Keys of several tiles, with tokens of several tiles and then of several chunks.
TEST_P(LinearAttention, WideKeys) {
  for (const dk_dtype dtype : {DK_BFLOAT16, DK_FLOAT32}) {
    const int64_t tokens = small() ? 130 : 270;
    check_case(
        as_dragon({dtype, 576, small() ? 16 : 64, {.tokens = tokens, .states = States::kNone}}));
    check_case({dtype, 328, 24, Batch::packed({3, tokens}), 1});
    if (small() || (dtype != DK_FLOAT32 && !on_gpu())) continue;  // The host has one path.
    check_case(as_dragon({dtype, 1024, 256, {.tokens = 40}, 1}));
    check_case(as_dragon({dtype, 320, 16, {.tokens = 1100}}));
  }
}

// More tiles than a card has multiprocessors, and states that tensor cores can use in place.
TEST_P(LinearAttention, ManyTilesOfWideKeys) {
  if (!on_cuda() || !kernel().name.ends_with("_wide"))
    GTEST_SKIP() << "it is for the wide CUDA kernels";
  const int64_t keys = small() ? 136 : 8520;
  for (const States states : {States::kFinal, States::kSeparate}) {
    for (const dk_dtype state_dtype : {DK_BFLOAT16, DK_FLOAT32}) {
      Case spec = {DK_BFLOAT16, keys, 136, {.tokens = small() ? 140 : 270, .states = states}, 1};
      spec.state_dtype = state_dtype;
      check_case(state_dtype == DK_BFLOAT16 ? as_dragon(spec) : spec);
    }
  }
  const Batch rows = {.rows = 9, .tokens = small() ? 17 : 400, .states = States::kNone};
  check_case(as_dragon({DK_BFLOAT16, 136, 136, rows, 8}));
}

// Keys that are positive, as the model's are, make the longest sums the least accurate.
TEST_P(LinearAttention, WidestKeys) {
  for (const dk_dtype dtype : {DK_BFLOAT16, DK_FLOAT32}) {
    const Case spec = as_dragon({dtype, small() ? 8256 : 65536, 8, {.tokens = 6}, 1});
    check_edited(spec, "positive keys", [](LinearAttentionCall& call) {
      call.q.generate([&](int64_t i) { return std::abs(call.q.values[i]); });
    });
  }
}

TEST_P(LinearAttention, Dtypes) {
  for (Case spec : typical({.tokens = small() ? 20 : 70})) {
    for (const dk_dtype dtype : {DK_FLOAT16, DK_FLOAT64}) {
      Case other = spec;
      other.dtype = dtype;
      check_case(other);
    }
    spec.state_dtype = spec.decay_dtype = DK_BFLOAT16;
    check_case(spec);
  }
}

TEST_P(LinearAttention, TransposedStates) {
  for (const Case& spec : typical({.rows = 2, .tokens = 20})) {
    check_edited(spec, "states as [N, H, V, K]", [&](LinearAttentionCall& call) {
      for (Tensor* state : {&call.initial_state, &call.final_state, &call.grad_final_state}) {
        if (!*state) continue;
        state->strides[2] = 1;
        state->strides[3] = spec.key_dim;
      }
    });
  }
}

TEST_P(LinearAttention, History) {
  std::vector<Batch> batches = packed_batches(small() ? 5 : 70);
  batches.push_back({.rows = 2, .tokens = 9, .states = States::kNone});
  for (int order = 0; order < 4; ++order) {
    Case spec = in_order({order == 0 ? DK_BFLOAT16 : DK_FLOAT32, 18, 16, batches[order]}, order);
    spec.history = true;
    check_case(spec);
    spec.value_dim = 5;
    spec.state_dtype = order == 0 ? DK_BFLOAT16 : DK_FLOAT32;
    check_case(as_dragon(spec));
  }
}

TEST_P(LinearAttention, MultipliersOfZeroOneAndLess) {
  for (Case spec : typical(some_tiles())) {
    spec.decay = LinearDecay::kMultiplier;
    // Each on its own, so that a large gradient of one cannot hide the error of another.
    spec.heads = 1;
    for (const double gamma : {0.0, 1.0, -0.95}) {
      for (const int order : {0, 3}) {
        if (small() && order == 0 && gamma != 0) continue;
        check_edited(in_order(spec, order), concat("decay ", gamma),
                     [&](LinearAttentionCall& call) { call.decay.fill(gamma); });
      }
    }
  }
}

TEST_P(LinearAttention, MinusInfinityClearsTheState) {
  for (Case spec : typical(some_tiles())) {
    spec.decay = LinearDecay::kLogPerToken;
    check_edited(spec, "g = -inf at tokens 20 and 64", [](LinearAttentionCall& call) {
      for (const int64_t t : {20, 64}) call.g.fill(1, t, t + 1, -INFINITY);
    });
    spec.decay = LinearDecay::kLogPerHead;
    spec.heads = 2;
    check_edited(spec, "g = -inf in head 0",
                 [](LinearAttentionCall& call) { call.g.values[0] = -INFINITY; });
  }
}

// The gradient of g is tiny beside the others here, and is held to its own size.
TEST_P(LinearAttention, StrongDecay) {
  for (Case spec : typical({.tokens = small() ? 70 : 128})) {
    if (spec.dtype == DK_FLOAT16) continue;  // The strict form's outputs would underflow it.
    for (const LinearDecay decay : {LinearDecay::kLogPerToken, LinearDecay::kLogPerHead}) {
      for (const double g : {-10, -30, -1000}) {
        if (small() && g != -10) continue;
        spec.decay = decay;
        check_edited(spec, concat("g near ", g), [&](LinearAttentionCall& call) {
          call.g.generate([&](int64_t i) { return g + 50 * call.g.values[i]; });
        });
      }
    }
  }
}

// float32 holds this exp(g) only to 3e-8, and that error must not add up over the tokens.
TEST_P(LinearAttention, WeakDecayOverManyTokens) {
  const int64_t tokens = on_cuda() && small() ? 600 : 4200;
  for (const LinearDecay decay : {LinearDecay::kLogPerToken, LinearDecay::kLogPerHead}) {
    check_edited({DK_FLOAT32, 8, 8, {.tokens = tokens}, 1, decay}, "g = -1.0005e-4",
                 [](LinearAttentionCall& call) { call.g.fill(-1.0005e-4); });
  }
}

TEST_P(LinearAttention, OneKeyRepeatedWithoutDecay) {
  const int64_t width = on_cuda() ? 64 : 8;
  for (const dk_dtype dtype : {DK_BFLOAT16, DK_FLOAT32}) {
    Case spec = {dtype, width, width, {.tokens = small() ? 128 : 16384}, 1, LinearDecay::kNone};
    spec.key_is_query = true;
    check_edited(spec, "one key", [](LinearAttentionCall& call) {
      call.q = call.q.take(1, Integers(call.q.shape[1], 0));
    });
  }
}

TEST_P(LinearAttention, StateBeyondTheRangeOfFloat16) {
  for (Case spec : typical({.tokens = 70})) {
    spec.dtype = DK_FLOAT16;
    spec.scale = 0x1p-7;  // The results fit.
    check_edited(spec, "entries near 1e5",
                 [](LinearAttentionCall& call) { call.initial_state.scale(2e5); });
  }
}

TEST_P(LinearAttention, LargeNumberOfSequences) {
  if (small()) GTEST_SKIP() << "too large for an emulator or a sanitizer";
  // The host has no grid.
  Batch packed = Batch::packed(Integers(on_gpu() ? 65540 : 500, 2));
  packed.states = States::kNone;
  const Batch rows = {.rows = on_gpu() ? 2048 : 20, .tokens = 1};
  check_case({DK_BFLOAT16, 8, 8, packed, 1});
  check_case(as_dragon({DK_BFLOAT16, 8, 8, rows, 32}));
}

// Blocks then take several tasks each, of several chunks, or share a sequence in pieces.
TEST_P(LinearAttention, ManyChunksOfManyOrFewHeads) {
  if (!on_cuda()) GTEST_SKIP() << "the host has no blocks";
  check_case({DK_BFLOAT16, 8, 8, {.tokens = small() ? 260 : 1300}, small() ? 1 : 24});
  if (small()) return;
  check_case({DK_BFLOAT16, 16, 72, Batch::packed({700, 1, 0, 130, 300}), 6});
  check_case({DK_BFLOAT16, 8, 72, {.rows = 3, .tokens = 300, .states = States::kInPlace}, 25});
  check_case(as_dragon({DK_BFLOAT16, 136, 8, {.rows = 16, .tokens = 260}, 3}));
}

// The only calls that WebGPU's wide kernels take, so the hard decays are repeated here.
TEST_P(LinearAttention, WithoutStates) {
  if (kernel().name != "webgpu_wide") GTEST_SKIP() << "it is for the wide WebGPU kernels";
  for (int order = 0; order < 4; ++order) {
    const Batch batch = {.rows = 2, .tokens = order == 0 ? 131 : 12, .states = States::kNone};
    Case spec = in_order({DK_FLOAT32, 19, 130, batch, 2, kDecays[1 + order % 3]}, order);
    spec.key_is_query = order >= 2;
    spec.shared_value = order % 2 == 1;
    check_case(spec);
    spec.heads = 1;
    spec.decay = LinearDecay::kMultiplier;
    for (const double gamma : {0.0, 1.0, -0.95, 0.5}) {
      check_edited(spec, concat("decay ", gamma),
                   [&](LinearAttentionCall& call) { call.decay.fill(gamma); });
    }
    spec.decay = LinearDecay::kLogPerHead;
    for (const double g : {-10.0, -30.0, -HUGE_VAL}) {
      check_edited(spec, concat("g ", g), [&](LinearAttentionCall& call) { call.g.fill(g); });
    }
  }
  check_edited(as_dragon({DK_FLOAT32, 4, 4, {.tokens = 700, .states = States::kNone}, 1}),
               "weak decay", [](LinearAttentionCall& call) { call.decay.fill(0.9999); });
  const Batch few = {.tokens = 6, .states = States::kNone};
  check_edited(as_dragon({DK_FLOAT32, small() ? 2056 : 65536, 8, few, 1}), "positive keys",
               [](LinearAttentionCall& call) {
                 call.q.generate([&](int64_t i) { return std::abs(call.q.values[i]); });
               });
}

// With little workgroup memory, and a workspace that holds few terms and checkpoints at a time.
TEST_P(LinearAttention, OnASmallAdapter) {
  if (kernel().device.type != DK_DEVICE_WEBGPU) GTEST_SKIP() << "it is for WebGPU";
  const WebGpuLimits limits("binding_bytes=98304,workgroup_bytes=16384");
  check_case(as_dragon({DK_FLOAT32, 300, 70, {.tokens = 30, .states = States::kNone}}));
  check_case({DK_FLOAT32, 41, 67, Batch::packed({21, 0, 9}), 2});
}

// lavapipe cuts long loops short without a word, so a call must be refused before that.
TEST_P(LinearAttention, LongSequencesAreRightOrRefused) {
  if (kernel().name != "webgpu_recurrent") GTEST_SKIP() << "it is for WebGPU's recurrent kernels";
  check_case({DK_FLOAT32, 3, 3, {.tokens = backward() ? 9200 : 21600}, 1});
  Case with_history = {DK_FLOAT32, 18, 5, {.tokens = 490}, 1};
  with_history.history = true;
  check_case(with_history);
  if (webgpu_info().kind != DK_WEBGPU_SOFTWARE) return;
  const LinearAttentionCall call = make({DK_FLOAT32, 1, 1, {.tokens = 70000}, 1});
  const Outcome outcome = Launch(call, kernel()).run();
  EXPECT_EQ(outcome.status, DK_ERROR_UNSUPPORTED);
  EXPECT_NE(outcome.message.find("65535"), std::string::npos) << outcome.message;
  expect_same_bits(call, "after a refusal", outcome, Outcome::before(call));
}

TEST_P(LinearAttention, RandomMixes) {
  for (uint64_t seed = 1; seed <= (small() ? 6U : 40U); ++seed) {
    Random random(seed);
    Case spec = {.dtype = random.pick<dk_dtype>({DK_BFLOAT16, DK_FLOAT16, DK_FLOAT32}),
                 .key_dim = random.pick({3, 24, 64, 128, 272}),
                 .value_dim = random.pick({5, 16, 40, 64}),
                 .batch = random_batch(random, small() ? 40 : 100),
                 .heads = random.integer(1, 3),
                 .decay = kDecays[random.integer(0, 3)],
                 .strict = random.chance(0.5),
                 .decay_last = random.chance(0.5),
                 .key_is_query = random.chance(0.5),
                 .shared_value = random.chance(0.5),
                 .layout = random.pick({Layout::kDense, Layout::kHeadsFirst, Layout::kProjection}),
                 .seed = seed};
    const Batch& drawn = spec.batch;
    spec.batch = {drawn.rows, drawn.tokens, drawn.cu_seqlens, drawn.states};  // Without slots.
    check_case(spec);
  }
}

DK_TEST_EACH_KERNEL(LinearAttention, "linear_attention");
INSTANTIATE_TEST_SUITE_P(Backward, LinearAttention,
                         testing::ValuesIn(kernel_rows("linear_attention_backward")), kernel_label);

class LinearAttentionGradients : public LinearAttention {};

TEST_P(LinearAttentionGradients, OptionalOnesLeftOut) {
  for (const Case& spec : typical(some_tiles())) {
    check_edited(spec, "only those of q, k and v", [](LinearAttentionCall& call) {
      call.gradients.pop_back();
      call.final_state = {};
    });
  }
}

// Nothing else then hides an error on that path.
TEST_P(LinearAttentionGradients, ThroughTheFinalStateAlone) {
  for (const Case& spec : typical(some_tiles())) {
    check_edited(spec, "grad_o = 0", [](LinearAttentionCall& call) { call.grad_output.fill(0); });
  }
}

// The threads decide whether one task or several add up the heads' gradients of a shared v.
TEST_P(LinearAttentionGradients, BitsDoNotDependOnTheThreads) {
  if (on_gpu()) GTEST_SKIP() << "it uses no host threads";
  for (const Case& spec : {as_dragon({DK_FLOAT32, 8, 9, {.tokens = 40}, 3}),
                           as_dragon({DK_BFLOAT16, 8, 9, {.rows = 64, .tokens = 2}, 3}),
                           as_dragon({DK_FLOAT32, 1100, 9, {.tokens = 5}, 3})}) {
    const LinearAttentionCall call = make(spec);
    dk_set_num_threads(1);
    const Outcome alone = check(call).value();
    dk_set_num_threads(3);
    expect_same_bits(call, "on three threads", run(call).value(), alone);
    dk_set_num_threads(0);
  }
}

DK_TEST_EACH_KERNEL(LinearAttentionGradients, "linear_attention_backward");

}  // namespace
}  // namespace dk::test
