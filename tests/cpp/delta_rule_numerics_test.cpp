// Values at which a delta-rule kernel can overflow, cancel or drift.
#include <array>
#include <cmath>
#include <cstdio>
#include <functional>

#include "core/error.h"
#include "support/delta_rule_case.h"
#include "support/fixture.h"

namespace dk::test {
namespace {

using Case = DeltaRuleCase;

// Gives every token the first one's key, as its query too, with a constant beta and no decay.
DeltaRuleCall repeated_key_call(Case spec, int64_t tokens, double beta) {
  spec.batch = {.tokens = tokens, .states = States::kFinal};
  spec.value_heads = 1;
  spec.decay = kNoDecay;
  spec.gate_dtype = DK_FLOAT32;
  DeltaRuleCall call(spec);
  call.repeat_first_key(beta);
  return call;
}

double repeated_key_limit(dk_dtype dtype, double beta) {
  return repeated_key_factor(dtype, beta) * error_limit(dtype);
}

class DeltaRuleNumerics : public KernelTest {
 protected:
  // Visits each typical case, for prefill and for decode.
  static void for_each_case(const std::function<void(Case)>& visit) {
    for (const Batch& batch :
         {Batch{.tokens = small() ? 70 : 150}, Batch{.rows = 4, .tokens = 1}}) {
      for (const Case& spec : typical_delta_rules(batch, small())) visit(spec);
    }
  }

  void check_unit_key(const Case& spec, int64_t tokens, double beta) {
    DeltaRuleCall call = repeated_key_call(spec, tokens, beta);
    call.make_keys_exact_units();
    const std::optional<Outcome> outcome = run(call);
    if (!outcome) return;
    const double limit = repeated_key_limit(spec.dtype, beta);
    expect_matches(call, *outcome, shared_reference(call), limit);
    if (beta != 1) return;
    Tensor scaled = call.v.as(DK_FLOAT64);
    scaled.scale(1 / std::sqrt(spec.key_dim));
    expect_close(call, "output against scale * v", outcome->output, scaled, limit);
  }
};

TEST_P(DeltaRuleNumerics, OneUnitKeyReadsBackEachValue) {
  for (const double beta : {1.0, 0.835, 1.9}) {
    for (const Case& spec : typical_delta_rules({}, small())) check_unit_key(spec, 64, beta);
  }
}

TEST_P(DeltaRuleNumerics, LargeRunOfOneUnitKey) {
  if (small()) GTEST_SKIP() << "16,384 tokens are too many for an emulator or a sanitizer";
  // Only GPU kernels depend on the head size, and the reference takes its square.
  const int64_t size = on_cuda() ? 128 : 16;
  for (const double beta : {1.0, 0.835, 1.9}) {
    check_unit_key({beta == 0.835 ? kKda : kGdn, DK_BFLOAT16, size, size}, 16384, beta);
    check_unit_key({kGdn, DK_FLOAT32, 16, 16}, 16384, beta);
  }
}

TEST_P(DeltaRuleNumerics, RepeatedKeyAccuracy) {
  const int64_t tokens = small() ? 192 : 2048;
  for (const Rule* rule : {&kGdn, &kKda}) {
    for (const double beta : {1.0, 1.9}) {
      const DeltaRuleCall call = repeated_key_call({*rule}, tokens, beta);
      const std::optional<Outcome> outcome = run(call);
      if (!outcome) continue;
      const Outcome& expected = shared_reference(call);
      expect_matches(call, *outcome, expected, repeated_key_limit(call.dtype, beta));
      printf("%s, %s, bf16, one key %d times, beta %.1f: output error %.2e, state error %.2e\n",
             kernel().name.c_str(), rule == &kGdn ? "GDN" : "KDA", static_cast<int>(tokens), beta,
             relative_error(outcome->output, expected.output),
             relative_error(outcome->final_state, expected.final_state));
    }
  }
}

TEST_P(DeltaRuleNumerics, DecayHasNoLowerBound) {
  for_each_case([&](const Case& spec) {
    for (const double g : {-30.0, -1000.0}) {
      DeltaRuleCall call(spec);
      call.g.fill(g);
      call.description += concat("; g = ", g);
      check_shared(call);
    }
    DeltaRuleCall by_channel(spec);
    by_channel.g.generate([&](int64_t i) {
      return std::array{0.0, -30.0, -1000.0}[i % by_channel.g.shape.back() % 3];
    });
    by_channel.description += "; g = 0, -30, -1000 along its last axis";
    check_shared(by_channel);

    // The mild decays after a huge one are lost in a running sum of too few digits.
    DeltaRuleCall scattered(spec);
    Random random(2);
    scattered.g.generate(
        [&](int64_t i) { return random.chance(0.1) ? -1000 : scattered.g.values[i]; });
    scattered.description += "; a tenth of g at -1000";
    check_shared(scattered);
  });
}

TEST_P(DeltaRuleNumerics, InfiniteDecayClearsTheState) {
  for_each_case([&](const Case& spec) {
    for (const int64_t token : {0, 21, 63, 64}) {
      if (token >= spec.batch.tokens || (small() && token > 21)) continue;
      DeltaRuleCall call(spec);
      call.g.fill(1, token, token + 1, -INFINITY);
      // Were the least part of this state left, it would drown the result.
      if (token == 0) call.initial_state.scale(1e4);
      call.description += concat("; g = -inf at token ", token);
      check_shared(call);
    }
  });
}

TEST_P(DeltaRuleNumerics, ExtremeRawGatesStayFinite) {
  for (const dk_decay_form form : {DK_DECAY_SOFTPLUS, DK_DECAY_BOUNDED}) {
    for_each_case([&](Case spec) {
      spec.decay_form = form;
      spec.gate_form = DK_GATE_SIGMOID;
      DeltaRuleCall call(spec);
      call.saturate_raw_gates();
      check_shared(call);
    });
  }
}

TEST_P(DeltaRuleNumerics, StateBeyondTheRangeOfFloat16) {
  for_each_case([&](Case spec) {
    spec.dtype = DK_FLOAT16;
    DeltaRuleCall call(spec);
    Random random(4);
    call.initial_state.generate([&](int64_t) {
      return random.pick({-1, 1}) * random.uniform(9e4, 1.1e5);
    });
    call.description += "; state entries near 1e5";
    std::optional<Outcome> outcome = run(call);
    if (!outcome) return;
    Outcome expected = shared_reference(call);
    for (int64_t i = 0; i < expected.output.size(); ++i) {
      const bool fits = std::abs(expected.output.values[i]) < 65000;
      if (!fits) outcome->output.values[i] = expected.output.values[i] = 0;
    }
    expect_matches(call, *outcome, expected);
  });
}

// The values are near fp16's smallest normal number, and the scale keeps the outputs above it.
TEST_P(DeltaRuleNumerics, SmallValuesKeepTheirPrecision) {
  for_each_case([&](Case spec) {
    spec.scale = 1000;
    spec.batch.states = States::kFinal;
    DeltaRuleCall call(spec);
    Random random(5);
    call.v.generate([&](int64_t) { return random.uniform(-1e-4, 1e-4); });
    call.description += "; values below 1e-4";
    const std::optional<Outcome> outcome = run(call);
    if (outcome) expect_matches(call, *outcome, shared_reference(call));
  });
}

TEST_P(DeltaRuleNumerics, EpsilonIsInsideTheSquareRoot) {
  for_each_case([&](Case spec) {
    spec.normalize_qk = true;
    spec.decay = kNoDecay;
    spec.batch.states = States::kFinal;
    DeltaRuleCall call(spec);
    call.k.normalize_rows(1e-3);
    // Only the first token writes, so each column of the state is its normalised key.
    call.v.fill(1);
    for (Tensor* gate : {&call.beta, &call.erase, &call.write}) {
      gate->fill(0);
      gate->fill(1, 0, 1, 1);
    }
    call.description += "; keys of length 1e-3";
    const std::optional<Outcome> outcome = run(call);
    if (!outcome) return;
    const Tensor key = outcome->final_state.take(0, {0}).take(1, {0}).take(3, {0});
    double squares = 0;
    for (const double entry : key.values) squares += entry * entry;
    EXPECT_NEAR(std::sqrt(squares), std::sqrt(0.5), error_limit(spec.dtype)) << call.description;
  });
}

TEST_P(DeltaRuleNumerics, TinyAndZeroKeysAndQueries) {
  for_each_case([&](Case spec) {
    spec.normalize_qk = true;
    DeltaRuleCall call(spec);
    call.q.normalize_rows(1e-3);
    call.k.normalize_rows(1e-3);
    call.description += "; q and k of length 1e-3";
    check_shared(call);
    call.k.fill(0);
    if (spec.batch.tokens > 1) call.q.fill(1, 1, 2, 0);
    call.description += "; then k = 0";
    check_shared(call);
  });
}

TEST_P(DeltaRuleNumerics, AbsentDecayIsZeroDecay) {
  for_each_case([&](Case spec) {
    spec.decay = kNoDecay;
    const DeltaRuleCall zero(spec);
    DeltaRuleCall absent = zero;
    absent.g = {};
    absent.description += "; g absent";
    if (const auto outcome = run(absent)) expect_matches(absent, *outcome, shared_reference(zero));
  });
}

DK_TEST_EACH_KERNEL(DeltaRuleNumerics, "delta_rule");

}  // namespace
}  // namespace dk::test
