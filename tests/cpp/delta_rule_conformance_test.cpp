// Every delta-rule kernel against the float64 reference, one feature at a time.
#include <functional>

#include "support/batches.h"
#include "support/delta_rule_case.h"
#include "support/fixture.h"
#include "support/gate_mixes.h"
#include "support/webgpu_limits.h"

namespace dk::test {
namespace {

using Case = DeltaRuleCase;

constexpr int64_t kPrefill = 70;  // A whole chunk of 64 and a part of one.

class DeltaRuleConformance : public KernelTest {
 protected:
  void check_case(const Case& spec) { check_shared(DeltaRuleCall(spec)); }

  void check_batch(const Batch& batch) {
    for (const Case& spec : typical_delta_rules(batch, small())) check_case(spec);
  }

  // Tries `edit` on each typical case, for prefill and for decode.
  void check_feature(const std::function<void(Case&)>& edit) {
    for (const Batch& batch : {Batch{.tokens = kPrefill}, Batch{.rows = 2, .tokens = 1}}) {
      for (Case spec : typical_delta_rules(batch, small())) {
        edit(spec);
        check_case(spec);
      }
    }
  }

  // Tries `rule` once at each typical dtype and size.
  void check_rule(const Rule& rule) {
    for (const int64_t tokens : {kPrefill, int64_t{1}}) {
      check_case({rule, DK_BFLOAT16, 128, 128, {.tokens = tokens}});
      check_case({rule, DK_FLOAT16, 64, 64, {.tokens = tokens}});
      check_case({rule, DK_FLOAT32, 19, 37, {.tokens = tokens}});
    }
  }

  // The three rules in every dtype, for prefill and for decode.
  void check_head_size(int64_t key_dim, int64_t value_dim) {
    for (const Rule& rule : {kGdn, kKda, kGdn2}) {
      for (const dk_dtype dtype : {DK_BFLOAT16, DK_FLOAT16, DK_FLOAT32}) {
        Case spec{rule, dtype, key_dim, value_dim};
        const bool wide = key_dim * value_dim > int64_t{128} * 192;
        if (small() || wide) spec.value_heads = 1;
        spec.batch.tokens = (small() && wide) || key_dim > 256 ? 18 : kPrefill;
        check_case(spec);
        spec.batch = {.rows = 2, .tokens = 1};
        spec.state_layout = dtype == DK_FLOAT16 ? DK_STATE_KV : DK_STATE_VK;
        check_case(spec);
      }
    }
  }
};

TEST_P(DeltaRuleConformance, HeadSize64) { check_head_size(64, 64); }
TEST_P(DeltaRuleConformance, HeadSize128) { check_head_size(128, 128); }
TEST_P(DeltaRuleConformance, HeadSize256) { check_head_size(256, 256); }
TEST_P(DeltaRuleConformance, HeadSize96By192) { check_head_size(96, 192); }

TEST_P(DeltaRuleConformance, HeadSize512) {
  if (small()) {
    check_case({kKda, DK_BFLOAT16, 512, 512, {.tokens = 2}, 1, 1});
    check_case({kGdn, DK_FLOAT32, 512, 512, {.tokens = 1}, 1, 1});
  } else {
    check_head_size(512, 512);
  }
}

TEST_P(DeltaRuleConformance, UnequalHeadSizes) {
  check_head_size(64, 128);
  check_head_size(128, 64);
  if (!small()) check_head_size(128, 256);
}

TEST_P(DeltaRuleConformance, OddHeadSizes) {
  check_head_size(1, 33);
  check_head_size(7, 5);
  check_head_size(48, 80);
  check_head_size(129, 17);
  if (!small()) check_head_size(509, 9);
  check_case({kGdn, DK_FLOAT32, 33, 1});
}

TEST_P(DeltaRuleConformance, KeysAbove512RunOnTheHostAlone) {
  if (!on_gpu()) {
    check_head_size(515, 9);
    return;
  }
  const DeltaRuleCall call({kGdn, DK_BFLOAT16, 515, 9});
  const Launch launch(call, kernel());
  EXPECT_EQ(launch.status(), DK_ERROR_UNSUPPORTED);
  EXPECT_NE(launch.backend_refusal().find("512"), std::string::npos) << launch.backend_refusal();
  count_as_checked();
}

TEST_P(DeltaRuleConformance, Float64) {
  for (const Rule& rule : {kGdn, kKda, kGdn2}) {
    Case spec{rule, DK_FLOAT64, 19, 37};
    check_case(spec);
    spec.decay_dtype = spec.state_dtype = DK_FLOAT64;
    spec.decay_form = DK_DECAY_SOFTPLUS;
    spec.gate_form = DK_GATE_SIGMOID;
    spec.normalize_qk = true;
    check_case(spec);
  }
}

TEST_P(DeltaRuleConformance, LengthsAroundChunkEdges) {
  const Integers all = {2, 3, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 200};
  for (const int64_t tokens : small() ? Integers{2, 16, 17, 33, 63, 64, 65, 129} : all) {
    for (Case spec : typical_delta_rules({.tokens = tokens}, small())) {
      spec.value_heads = 1;
      check_case(spec);
    }
  }
}

TEST_P(DeltaRuleConformance, AbsentGates) {
  for (const Rule& rule : kAbsentGates) check_rule(rule);
}

TEST_P(DeltaRuleConformance, MixedGateShapes) {
  for (const Rule& rule : kMixedGateShapes) check_rule(rule);
}

TEST_P(DeltaRuleConformance, PerChannelBeta) {
  check_rule({.g = Gate::kPerHead, .beta = Gate::kPerChannel});
  check_rule({.g = Gate::kPerChannel, .beta = Gate::kPerChannel});
}

TEST_P(DeltaRuleConformance, ValueDecay) {
  for (Rule rule : {kGdn, kGdn2, Rule{.beta = Gate::kPerChannel}}) {
    rule.value_decay = true;
    check_rule(rule);
  }
}

TEST_P(DeltaRuleConformance, NoDecay) {
  check_feature([](Case& spec) { spec.decay = kNoDecay; });
}

TEST_P(DeltaRuleConformance, StrongDecay) {
  check_feature([](Case& spec) { spec.decay = kStrongDecay; });
}

TEST_P(DeltaRuleConformance, BetaUpToTwo) {
  check_feature([](Case& spec) { spec.largest_beta = 2; });
}

TEST_P(DeltaRuleConformance, RawGates) {
  check_feature([](Case& spec) {
    spec.decay_form = DK_DECAY_SOFTPLUS;
    spec.gate_form = DK_GATE_SIGMOID;
  });
  check_feature([](Case& spec) {
    spec.decay_form = DK_DECAY_BOUNDED;
    spec.gate_form = DK_GATE_TWICE_SIGMOID;
  });
  check_feature([](Case& spec) {
    spec.decay_form = DK_DECAY_SOFTPLUS;
    spec.decay_dtype = spec.dtype;
    spec.has_dt_bias = false;
  });
}

TEST_P(DeltaRuleConformance, NormalizationAndScale) {
  check_feature([](Case& spec) { spec.normalize_qk = true; });
  check_feature([](Case& spec) {
    spec.normalize_qk = true;
    spec.qk_eps = 30;
    spec.scale = -1.5;
  });
}

TEST_P(DeltaRuleConformance, GateDtypes) {
  check_feature([](Case& spec) {
    spec.decay_dtype = DK_BFLOAT16;
    spec.gate_dtype = DK_FLOAT32;
  });
  check_feature([](Case& spec) {
    spec.decay_dtype = DK_FLOAT16;
    spec.gate_dtype = spec.dtype == DK_BFLOAT16 ? DK_FLOAT16 : DK_BFLOAT16;
  });
}

TEST_P(DeltaRuleConformance, StateDtypesAndLayouts) {
  check_feature([](Case& spec) { spec.state_layout = DK_STATE_VK; });
  check_feature([](Case& spec) { spec.state_dtype = DK_BFLOAT16; });
  check_feature([](Case& spec) {
    spec.state_dtype = spec.dtype == DK_BFLOAT16 ? DK_BFLOAT16 : DK_FLOAT16;
    spec.state_layout = DK_STATE_VK;
    spec.batch.states = States::kInPlace;
  });
}

TEST_P(DeltaRuleConformance, StatesOfDifferentDtypesAndStrides) {
  for (const int64_t tokens : {kPrefill, int64_t{1}}) {
    for (const Case& spec : typical_delta_rules({.tokens = tokens}, small())) {
      DeltaRuleCall call(spec);
      call.initial_state = call.initial_state.as(DK_BFLOAT16);
      check(call);
      call.initial_state = call.initial_state.as(DK_FLOAT32);
      call.initial_state.strides[2] = 1;
      call.initial_state.strides[3] = spec.key_dim;
      call.description += "; transposed initial state";
      check(call);
    }
  }
}

TEST_P(DeltaRuleConformance, StepsBetweenStatesOfDifferentRowStrides) {
  for (const dk_state_layout layout : {DK_STATE_KV, DK_STATE_VK}) {
    for (Case spec : typical_delta_rules({.tokens = 1}, small())) {
      spec.state_layout = layout;
      DeltaRuleCall call(spec);
      call.initial_state.lay_out(Layout::kProjection, 2);
      call.description += "; wider rows in the initial state";
      check(call);
    }
  }
}

TEST_P(DeltaRuleConformance, GroupedAndTiledHeads) {
  for (const dk_head_order order : {DK_HEADS_GROUPED, DK_HEADS_TILED}) {
    check_feature([&](Case& spec) {
      spec.key_heads = 2;
      spec.value_heads = order == DK_HEADS_GROUPED && !small() ? 6 : 4;
      spec.head_order = order;
      spec.decay_form = DK_DECAY_SOFTPLUS;  // Its parameters go by value head.
      if (small() && spec.batch.tokens > 1) spec.batch.tokens = 18;
    });
  }
  check_feature([](Case& spec) { spec.key_heads = spec.value_heads = small() ? 2 : 3; });
}

// Rows of per-head gates are then not a multiple of 16 bytes.
TEST_P(DeltaRuleConformance, TwelveHeads) {
  for (const int64_t tokens : {small() ? 3 : kPrefill, int64_t{1}}) {
    for (Case spec : typical_delta_rules({.tokens = tokens}, /*few=*/true)) {
      spec.key_heads = spec.value_heads = 12;
      check_case(spec);
    }
  }
}

TEST_P(DeltaRuleConformance, OptionalStates) {
  for (const int64_t length : {small() ? 18 : kPrefill, int64_t{1}}) {
    for (const Batch& batch : batches_with_optional_states(length)) check_batch(batch);
  }
}

TEST_P(DeltaRuleConformance, PackedSequences) {
  for (const int64_t length : {kPrefill, int64_t{1}}) {
    for (const Batch& batch : packed_batches(length)) check_batch(batch);
  }
  if (!small()) check_batch(Batch::packed({64, 63, 65, 128, 1, 17}));
}

TEST_P(DeltaRuleConformance, Slots) {
  for (const int64_t length : {small() ? 18 : kPrefill, int64_t{1}}) {
    for (const Batch& batch : batches_with_slots(length)) check_batch(batch);
  }
}

TEST_P(DeltaRuleConformance, AsServingEnginesCallIt) {
  check_feature([](Case& spec) {
    spec.batch = batches_with_slots(spec.batch.tokens).back();
    spec.state_layout = DK_STATE_VK;
    spec.input_layout = spec.pool_layout = Layout::kProjection;
    spec.decay_form = DK_DECAY_SOFTPLUS;
    spec.gate_form = DK_GATE_SIGMOID;
    spec.normalize_qk = true;
  });
}

// Kernels may cut such a sequence into segments that run side by side.
TEST_P(DeltaRuleConformance, LongSequenceWithFewHeads) {
  const int64_t tokens = small() ? 330 : 4200;
  for (const double decay : {kNoDecay, kMildDecay}) {
    Case spec{kGdn, DK_BFLOAT16, 128, 128, {.tokens = tokens}, 1, 1};
    spec.decay = decay;
    check_case(spec);
  }
  Case slow{kKda, DK_BFLOAT16, 128, 128, Batch::packed({tokens / 2, 3, tokens / 4}), 1, 1};
  slow.decay = 1e-3;
  check_case(slow);
  check_case({kGdn2, DK_FLOAT16, 64, 64, {.tokens = tokens}, 1, 1});
  Case exact{kGdn, DK_FLOAT32, 32, 32, {.tokens = tokens}, 1, 1};
  exact.decay = 1e-3;
  check_case(exact);
}

// Chunked kernels split these across SMs, with tiles that the head sizes do not fill.
TEST_P(DeltaRuleConformance, LongSequencesOfOtherHeadSizes) {
  if (kernel().backend != "cuda") GTEST_SKIP() << "only GPU kernels split sequences";
  const int64_t tokens = small() ? 1200 : 4200;
  const auto check_size = [&](const Rule& rule, int64_t keys, int64_t values, const Batch& batch) {
    Case spec{rule, DK_BFLOAT16, keys, values, batch, 1, 1};
    spec.decay = 1e-3;
    check_case(spec);
  };
  check_size(kGdn, 88, 72, Batch::packed({5, tokens, 0, 40}));
  if (small()) return;
  check_size(kGdn, 96, 192, {.rows = 2, .tokens = tokens});
  check_size(kKda, 256, 24, {.tokens = tokens});
  check_size(kGdn2, 200, 136, {.tokens = tokens});
}

// A WebGPU launch takes a span of each sequence, and the states wait in rows of the workspace.
TEST_P(DeltaRuleConformance, SequencesAroundSpanEdges) {
  if (kernel().backend != "webgpu") GTEST_SKIP() << "only WebGPU kernels have spans";
  const int64_t span = webgpu_info().kind == DK_WEBGPU_SOFTWARE ? 128 : 1024;
  for (const Batch& batch : {Batch{.rows = 2, .tokens = 2 * span}, Batch::packed({1, span + 1}),
                             Batch::packed({span + 1, 0, span + 1, 3, span, 0, 1, 2 * span + 5})}) {
    Case spec{kGdn, DK_FLOAT32, 128, 8, batch, 1, 2};
    spec.decay = 1e-3;
    check_case(spec);
  }
}

TEST_P(DeltaRuleConformance, OnTheLeastWebGpuAdapter) {
  if (kernel().backend != "webgpu") GTEST_SKIP() << "only WebGPU adapters have such limits";
  const WebGpuLimits limits("subgroups=0,f16=0,workgroup_bytes=16384,groups=3");
  check_case({kGdn2, DK_FLOAT16, 128, 40, Batch::packed({19, 1})});
}

// There, the long sequence starts first and runs in narrower slices.
TEST_P(DeltaRuleConformance, LongSequenceAmongManyHeads) {
  if (small()) GTEST_SKIP() << "too large for an emulator or a sanitizer";
  for (const Rule& rule : {kGdn, kGdn2}) {
    check_case({rule, DK_BFLOAT16, 128, 128, Batch::packed({7, 1, 33, 0, 600, 20, 2, 9}), 4, 32});
  }
}

// More sequence-heads than a GPU has multiprocessors, where kernels may change their plan.
TEST_P(DeltaRuleConformance, LargeManyHeads) {
  if (small()) GTEST_SKIP() << "too large for an emulator or a sanitizer";
  for (const Rule& rule : {kGdn, kKda}) {
    check_case({rule, DK_BFLOAT16, 128, 128, {.rows = 1, .tokens = kPrefill}, 16, 32});
    check_case({rule, DK_BFLOAT16, 128, 128, {.rows = 9, .tokens = 1}, 16, 32});
  }
  check_case({kGdn, DK_BFLOAT16, 128, 128, Batch::packed({130, 1, 20, 65, 7}), 16, 32});
}

TEST_P(DeltaRuleConformance, RandomMixesOfFeatures) {
  // That row compiles a pipeline for nearly every mix, in half a second on a GPU.
  const bool few = small() || kernel().name == "webgpu_vectors";
  for (uint64_t seed = 1; seed <= (few ? 24 : 120); ++seed) {
    check_case(random_delta_rule(seed, small() ? 70 : 140));
  }
}

DK_TEST_EACH_KERNEL(DeltaRuleConformance, "delta_rule");

}  // namespace
}  // namespace dk::test
