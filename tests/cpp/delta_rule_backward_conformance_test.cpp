// Every kernel of the delta rule's backward pass against the float64 reference, one feature at a
// time.
#include <cmath>
#include <functional>

#include "deltakern/runtime.h"
#include "support/batches.h"
#include "support/delta_rule_backward_case.h"
#include "support/fixture.h"
#include "support/gate_mixes.h"

namespace dk::test {
namespace {

using Case = DeltaRuleCase;

constexpr int64_t kTokens = 70;  // A whole chunk of 64 and a part of one.

class DeltaRuleBackwardConformance : public KernelTest {
 protected:
  // For features that do not depend on where chunks end.
  static int64_t few_tokens() { return small() ? 18 : kTokens; }
  static std::vector<Case> typical(const Batch& batch) {
    return typical_delta_rule_backwards(batch, small());
  }

  void check_case(const Case& spec) { check_shared(DeltaRuleBackwardCall(spec)); }

  void check_batch(const Batch& batch) {
    for (const Case& spec : typical(batch)) check_case(spec);
  }

  // Tries `edit` on each typical case.
  void check_feature(int64_t tokens, const std::function<void(Case&)>& edit) {
    for (Case spec : typical({.tokens = tokens})) {
      edit(spec);
      check_case(spec);
    }
  }

  // Tries `rule` once at each typical dtype and size.
  void check_rule(const Rule& rule) {
    check_case({rule, DK_BFLOAT16, 128, 128, {.tokens = few_tokens()}});
    if (!small()) check_case({rule, DK_FLOAT16, 64, 64});
    Case odd{rule, DK_FLOAT32, 19, 37, {.tokens = few_tokens()}};
    if (rule.g != Gate::kAbsent) odd.decay_form = DK_DECAY_SOFTPLUS;
    if (rule.beta != Gate::kAbsent || rule.erase != Gate::kAbsent)
      odd.gate_form = DK_GATE_TWICE_SIGMOID;
    check_case(odd);
  }

  // The three rules in every dtype, or each in one.
  void check_head_size(int64_t key_dim, int64_t value_dim) {
    const Rule rules[] = {kGdn, kKda, kGdn2};
    const dk_dtype dtypes[] = {DK_BFLOAT16, DK_FLOAT16, DK_FLOAT32};
    const bool wide = key_dim * value_dim > int64_t{128} * 192;
    for (int rule = 0; rule < 3; ++rule) {
      for (int dtype = 0; dtype < 3; ++dtype) {
        if (small() && (key_dim / 32 + rule) % 3 != dtype) continue;
        Case spec{rules[rule], dtypes[dtype], key_dim, value_dim};
        if (small() || wide) spec.value_heads = 1;
        if ((small() && wide) || key_dim > 256) spec.batch.tokens = 18;
        if (dtype == 1) spec.state_layout = DK_STATE_VK;
        check_case((rule + dtype) % 2 == 0 ? spec : with_raw_inputs(spec));
      }
    }
  }
};

TEST_P(DeltaRuleBackwardConformance, HeadSize64) { check_head_size(64, 64); }
TEST_P(DeltaRuleBackwardConformance, HeadSize128) { check_head_size(128, 128); }
TEST_P(DeltaRuleBackwardConformance, HeadSize256) { check_head_size(256, 256); }
TEST_P(DeltaRuleBackwardConformance, HeadSize96By192) { check_head_size(96, 192); }

TEST_P(DeltaRuleBackwardConformance, HeadSize512) {
  const Batch batch{.tokens = small() ? 2 : 18};
  check_case(with_raw_inputs({kKda, DK_BFLOAT16, 512, small() ? 40 : 512, batch, 1, 1}));
  check_case({kGdn, DK_FLOAT32, small() ? 40 : 512, 512, batch, 1, 1});
}

TEST_P(DeltaRuleBackwardConformance, UnequalHeadSizes) {
  check_head_size(64, 128);
  check_head_size(128, 64);
  if (small()) return;
  check_head_size(128, 256);
  check_head_size(192, 96);
}

TEST_P(DeltaRuleBackwardConformance, OddHeadSizes) {
  check_head_size(7, 5);
  check_head_size(48, 80);
  check_head_size(129, 17);
  if (!small()) check_head_size(509, 9);
  check_case({kGdn2, DK_FLOAT32, 1, 33});
  check_case({kGdn2, DK_FLOAT32, 33, 1});
}

TEST_P(DeltaRuleBackwardConformance, KeysAbove512RunOnTheHostAlone) {
  const DeltaRuleBackwardCall call({kGdn, DK_BFLOAT16, 515, 9});
  if (!on_cuda()) return check_shared(call);
  const Launch launch(call, kernel());
  EXPECT_EQ(launch.status(), DK_ERROR_UNSUPPORTED);
  EXPECT_NE(launch.backend_refusal().find("512"), std::string::npos) << launch.backend_refusal();
  count_as_checked();
}

TEST_P(DeltaRuleBackwardConformance, Float64) {
  for (const Rule& rule : {kGdn, kKda, kGdn2}) {
    Case spec{rule, DK_FLOAT64, 19, 37};
    check_case(spec);
    spec.decay_dtype = spec.state_dtype = DK_FLOAT64;
    check_case(with_raw_inputs(spec));
  }
}

TEST_P(DeltaRuleBackwardConformance, LengthsAroundChunkEdges) {
  const Integers all = {1, 2, 3, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 200};
  for (const int64_t tokens : small() ? Integers{1, 16, 17, 33, 64, 65, 129} : all) {
    check_feature(tokens, [](Case& spec) { spec.value_heads = 1; });
  }
}

TEST_P(DeltaRuleBackwardConformance, AbsentGates) {
  for (const Rule& rule : kAbsentGates) check_rule(rule);
}

TEST_P(DeltaRuleBackwardConformance, MixedGateShapes) {
  for (const Rule& rule : kMixedGateShapes) check_rule(rule);
}

TEST_P(DeltaRuleBackwardConformance, GatesOnValueChannels) {
  check_rule({.g = Gate::kPerHead, .beta = Gate::kPerChannel});
  check_rule({.g = Gate::kPerChannel, .beta = Gate::kPerChannel});
  for (Rule rule : {kGdn, kGdn2, Rule{.beta = Gate::kPerChannel}}) {
    rule.value_decay = true;
    check_rule(rule);
  }
}

TEST_P(DeltaRuleBackwardConformance, NoDecay) {
  check_feature(kTokens, [](Case& spec) {
    spec.decay_form = DK_DECAY_LOG;
    spec.decay = kNoDecay;
  });
}

TEST_P(DeltaRuleBackwardConformance, StrongDecay) {
  check_feature(kTokens, [](Case& spec) { spec.decay = kStrongDecay; });
}

TEST_P(DeltaRuleBackwardConformance, BetaUpToTwo) {
  check_feature(kTokens, [](Case& spec) {
    spec.largest_beta = 2;
    if (spec.gate_form != DK_GATE_ACTIVATED) spec.gate_form = DK_GATE_TWICE_SIGMOID;
  });
}

TEST_P(DeltaRuleBackwardConformance, RawGates) {
  check_feature(kTokens, [](Case& spec) {
    spec.decay_form = DK_DECAY_BOUNDED;
    spec.gate_form = DK_GATE_TWICE_SIGMOID;
  });
  check_feature(few_tokens(), [](Case& spec) {
    spec.decay_form = DK_DECAY_SOFTPLUS;
    spec.decay_dtype = spec.dtype;
    spec.has_dt_bias = false;
  });
  for (const Case& spec : typical({.tokens = few_tokens()})) {
    DeltaRuleBackwardCall call(with_raw_inputs(spec));
    call.a_log = {};
    call.leave_out("grad_a_log");
    call.dt_bias = Tensor(DK_FLOAT32, {spec.value_heads}, -2);
    call.gradients.back().tensor = Tensor(DK_FLOAT32, call.dt_bias.shape, NAN);
    call.description += "; no a_log, and dt_bias per head";
    check_shared(call);
  }
}

TEST_P(DeltaRuleBackwardConformance, NormalizationAndScale) {
  check_feature(kTokens, [](Case& spec) { spec.normalize_qk = !spec.normalize_qk; });
  check_feature(few_tokens(), [](Case& spec) {
    spec.normalize_qk = true;
    spec.qk_eps = 30;
    spec.scale = -1.5;
  });
}

TEST_P(DeltaRuleBackwardConformance, GateAndStateDtypes) {
  check_feature(few_tokens(), [](Case& spec) {
    spec.decay_dtype = spec.state_dtype = DK_BFLOAT16;
    spec.gate_dtype = DK_FLOAT32;
  });
  check_feature(few_tokens(), [](Case& spec) {
    spec.decay_dtype = spec.state_dtype = DK_FLOAT16;
    spec.gate_dtype = spec.dtype == DK_BFLOAT16 ? DK_FLOAT16 : DK_BFLOAT16;
    spec.state_layout = DK_STATE_VK;
  });
}

TEST_P(DeltaRuleBackwardConformance, GradientsInOtherDtypesThanTheirTensors) {
  for (const Case& spec : typical({.tokens = few_tokens()})) {
    DeltaRuleBackwardCall call(spec);
    for (auto& [name, tensor, per_token] : call.gradients) {
      const bool fixed = std::string(name) == "grad_q" || std::string(name) == "grad_k";
      if (!fixed) tensor = tensor.as(tensor.dtype == DK_FLOAT32 ? DK_BFLOAT16 : DK_FLOAT32);
    }
    call.grad_final_state = call.grad_final_state.as(DK_BFLOAT16);
    call.final_state.strides[2] = 1;
    call.final_state.strides[3] = spec.key_dim;
    check_shared(call);
  }
}

TEST_P(DeltaRuleBackwardConformance, EachOptionalGradientAlone) {
  for (const Case& spec : typical({.tokens = few_tokens()})) {
    const DeltaRuleBackwardCall all(with_raw_inputs(spec));
    // The first two are those of q and k. Keeping one of them keeps no optional one.
    for (size_t kept = 1; kept < all.gradients.size(); ++kept) {
      SCOPED_TRACE(all.gradients[kept].name);
      DeltaRuleBackwardCall call = all;
      call.final_state = {};
      call.gradients.resize(2);
      if (kept > 1) call.gradients.push_back(all.gradients[kept]);
      if (const auto outcome = run(call)) expect_matches(call, *outcome, shared_reference(all));
    }
  }
}

TEST_P(DeltaRuleBackwardConformance, GroupedAndTiledHeads) {
  for (const dk_head_order order : {DK_HEADS_GROUPED, DK_HEADS_TILED}) {
    check_feature(few_tokens(), [&](Case& spec) {
      spec = with_raw_inputs(spec);
      spec.key_heads = 2;
      spec.value_heads = order == DK_HEADS_GROUPED && !small() ? 6 : 4;
      spec.head_order = order;
    });
  }
  check_feature(few_tokens(), [](Case& spec) { spec.key_heads = spec.value_heads = 2; });
  if (!small()) check_case({kGdn, DK_BFLOAT16, 128, 128, {.tokens = 130}, 1, 8});
}

// Rows of per-head gates are then not a multiple of 16 bytes.
TEST_P(DeltaRuleBackwardConformance, TwelveHeads) {
  for (Case spec : typical_delta_rule_backwards({.tokens = small() ? 3 : kTokens}, /*few=*/true)) {
    spec.key_heads = spec.value_heads = 12;
    check_case(spec);
  }
}

TEST_P(DeltaRuleBackwardConformance, OptionalStates) {
  for (const Batch& batch : batches_with_optional_states(few_tokens())) check_batch(batch);
}

TEST_P(DeltaRuleBackwardConformance, PackedSequences) {
  for (const Batch& batch : packed_batches(kTokens)) check_batch(batch);
  if (!small()) check_batch(Batch::packed({64, 63, 65, 128, 1, 17}));
}

TEST_P(DeltaRuleBackwardConformance, Slots) {
  for (const Batch& batch : batches_with_slots(few_tokens())) check_batch(batch);
}

// Kernels may cut such a sequence into segments that run side by side.
TEST_P(DeltaRuleBackwardConformance, LongSequenceWithFewHeads) {
  // The host's kernels do not depend on the head size, and the reference takes its square.
  const int64_t size = on_cuda() ? 128 : 32;
  const int64_t tokens = small() ? 330 : 4200;
  for (const double decay : {kNoDecay, kMildDecay}) {
    Case spec{kGdn, DK_BFLOAT16, size, size, {.tokens = tokens}, 1, 1};
    spec.decay = decay;
    check_case(spec);
  }
  Case slow{kKda, DK_BFLOAT16, size, size, Batch::packed({tokens / 2, 3, tokens / 4}), 1, 1};
  slow.decay = 1e-3;
  check_case(with_raw_inputs(slow));
  check_case({kGdn2, DK_FLOAT16, size / 2, size / 2, {.tokens = tokens}, 1, 1});
  Case exact{kGdn, DK_FLOAT32, 24, 24, {.tokens = tokens}, 1, 1};
  exact.decay = 1e-3;
  check_case(with_raw_inputs(exact));
}

// One thread takes a key head's value heads in turns, and many take them side by side.
TEST_P(DeltaRuleBackwardConformance, ThreadCountDoesNotChangeBits) {
  if (on_cuda()) GTEST_SKIP() << "only host kernels use threads";
  // The first sequence has two segments of checkpoints in the vector rows.
  Case spec = with_raw_inputs({kKda, DK_FLOAT32, 9, 5, Batch::packed({530, 0, 20}), 2, 6});
  spec.decay = 1e-3;
  for (const dk_head_order order : {DK_HEADS_GROUPED, DK_HEADS_TILED}) {
    spec.head_order = order;
    const DeltaRuleBackwardCall call(spec);
    dk_set_num_threads(1);
    const std::optional<Outcome> alone = run(call);
    dk_set_num_threads(5);
    const std::optional<Outcome> shared = run(call);
    dk_set_num_threads(0);
    if (!alone || !shared) return;
    expect_matches(call, *alone, shared_reference(call));
    expect_same_bits(call, "on five threads", *shared, *alone);
  }
}

// Normalising leaves little more than the sign, so its gradient is a difference of equal terms.
TEST_P(DeltaRuleBackwardConformance, NormalizedKeysOfOneChannel) {
  if (on_cuda()) GTEST_SKIP() << "GPU kernels are right only to the rounding of those terms";
  check_case(with_raw_inputs({kGdn, DK_FLOAT32, 1, 33, {.tokens = 18}}));
}

// With tiles that the head sizes do not fill, and with heads that share their keys.
TEST_P(DeltaRuleBackwardConformance, LongSequencesOfOtherShapes) {
  if (!on_cuda()) GTEST_SKIP() << "only GPU kernels split sequences";
  const int64_t tokens = small() ? 1200 : 4200;
  const auto check_shape = [&](const Rule& rule, int64_t keys, int64_t values, const Batch& batch,
                               int64_t value_heads = 1) {
    Case spec{rule, DK_BFLOAT16, keys, values, batch, 1, value_heads};
    spec.decay = 1e-3;
    check_case(spec);
  };
  check_shape(kGdn, 88, 72, Batch::packed({5, tokens, 0, 40}));
  if (small()) return;
  check_shape(kGdn, 128, 128, Batch::packed({tokens, 70}), 2);
  check_shape(kGdn, 96, 192, {.rows = 2, .tokens = tokens / 2});
  check_shape(kKda, 256, 24, {.tokens = tokens});
  check_shape(kGdn2, 200, 136, {.tokens = tokens / 2});
}

// Kernels may change their plan with about as many sequence-heads as a GPU has multiprocessors.
TEST_P(DeltaRuleBackwardConformance, LargeManyHeads) {
  if (small()) GTEST_SKIP() << "too large for an emulator or a sanitizer";
  const int64_t size = on_cuda() ? 128 : 16;
  for (const Rule& rule : {kGdn, kKda}) {
    check_case(with_raw_inputs({rule, DK_BFLOAT16, size, size, {.tokens = kTokens}, 16, 32}));
  }
  check_case({kGdn, DK_BFLOAT16, size, size, Batch::packed({7, 1, 33, 0, 260, 20}), 16, 32});
}

TEST_P(DeltaRuleBackwardConformance, RandomMixesOfFeatures) {
  for (uint64_t seed = 1; seed <= (small() ? 12 : 80); ++seed) {
    check_case(random_delta_rule(seed, small() ? 70 : 140));
  }
}

DK_TEST_EACH_KERNEL(DeltaRuleBackwardConformance, "delta_rule_backward");

}  // namespace
}  // namespace dk::test
