// The summary at the extreme values, layouts and sizes that the delta rule's tests put the rule to.
// It runs the rule's kernels without outputs, so a few calls of each kind are enough.
#include <cmath>

#include "core/error.h"
#include "support/summary_fixture.h"

namespace dk::test {
namespace {

class SummaryNumerics : public KernelTest {
 protected:
  // Only GPU kernels depend on the head size, and the reference takes its square.
  static std::vector<DeltaRuleCase> cases(const Batch& batch = {}) {
    if (on_cuda()) return typical_delta_rules(batch, /*few=*/true);
    return {{kGdn, DK_BFLOAT16, 16, 16, batch}, {kKda, DK_FLOAT32, 19, 5, batch}};
  }
};

TEST_P(SummaryNumerics, OneUnitKey) {
  for (DeltaRuleCase spec : cases({.tokens = 64})) {
    spec.decay = kNoDecay;
    spec.gate_dtype = DK_FLOAT32;
    for (const double beta : {1.0, 0.835, 1.9}) {
      SummaryCall call(spec);
      call.repeat_first_key(beta);
      call.make_keys_exact_units();
      const double limit = repeated_key_factor(spec.dtype, beta) * error_limit(spec.dtype);
      const std::optional<Outcome> outcome = run(call);
      if (outcome) expect_matches(call, *outcome, shared_reference(call), limit);
    }
  }
}

TEST_P(SummaryNumerics, DecayHasNoLowerBound) {
  using Decays = std::vector<double>;
  for (const DeltaRuleCase& spec : cases()) {
    for (const Decays& decays : {Decays{-30}, Decays{-1000}, Decays{0, -30, -1000}}) {
      SummaryCall call(spec);
      call.g.generate([&](int64_t i) { return decays[i % call.g.shape.back() % decays.size()]; });
      call.description += concat("; g starts with ", decays[0]);
      check_shared(call);
    }
  }
}

TEST_P(SummaryNumerics, ExtremeRawGatesAndTinyKeys) {
  for (DeltaRuleCase spec : cases()) {
    spec.decay_form = DK_DECAY_SOFTPLUS;
    spec.gate_form = DK_GATE_SIGMOID;
    spec.normalize_qk = true;
    SummaryCall tiny(spec);
    tiny.k.normalize_rows(1e-3);
    tiny.k.fill(1, 3, 9, 0);
    tiny.description += "; keys of length 1e-3 and 0";
    check_shared(tiny);

    SummaryCall extreme(spec);
    extreme.saturate_raw_gates();
    check_shared(extreme);
  }
}

DK_TEST_EACH_KERNEL(SummaryNumerics, kSummaryOp);

class SummarySequences : public SummaryTest {
 protected:
  // What every kernel takes, with the smallest heads that it does.
  static SummaryCall make(const Batch& batch, int64_t heads = 1) {
    const int64_t keys = kernel().name == "cuda_hopper" ? 72 : 8;
    return SummaryCall({kGdn, DK_BFLOAT16, keys, 8, batch, 1, heads});
  }

  // The results of these sequences alone.
  static Outcome pick(const Outcome& all, const Integers& sequences) {
    return {.output = all.output.take(0, sequences),
            .final_state = all.final_state.take(0, sequences)};
  }
};

TEST_P(SummarySequences, EachLayoutOfTwelveHeads) {
  for (const Layout layout : {Layout::kProjection, Layout::kOddStride, Layout::kOffByOne}) {
    SCOPED_TRACE(name_of(layout));
    SummaryCall call = make({.tokens = small() ? 5 : 65}, small() && on_cuda() ? 1 : 12);
    for (Tensor* input : call.token_inputs()) input->lay_out(layout);
    check_long(call);
  }
}

TEST_P(SummarySequences, TokensAndResultsSpanNineGigabytes) {
  if (!can_hold(kernel().device, size_t{24} << 30U)) GTEST_SKIP() << "it reserves 24 GiB";
  SummaryCall tokens = make({.tokens = 10});
  tokens.k.strides[1] = tokens.v.strides[1] = 500'000'000;
  check_shared(tokens);
  SummaryCall results = make({.rows = 2, .tokens = 5});
  results.output.strides[0] = results.final_state.strides[0] = 2'250'000'000;
  check_shared(results);
}

TEST_P(SummarySequences, OneLongAmongManyShortOnes) {
  Integers lengths(small() ? 3 : 300, 1);
  lengths[1] = small() ? 65 : 1000;
  check_long(make(Batch::packed(lengths)));
}

TEST_P(SummarySequences, NeighboursAndRowsOfNoSequenceDoNotLeak) {
  SummaryCall call = make({.tokens = 11, .cu_seqlens = {0, 3, 8}});
  const std::optional<Outcome> clean = check(call);
  if (!clean) return;
  for (Tensor* input : call.token_inputs()) {
    input->fill(1, 0, 3, NAN);
    input->fill(1, 8, 11, NAN);
  }
  expect_same_bits(call, "the second", pick(run(call).value(), {1}), pick(*clean, {1}));
}

TEST_P(SummarySequences, InvariantAloneOrInABatch) {
  SummaryCall call = make(Batch::packed({1, 72}));
  call.flags = DK_CALL_INVARIANT;
  const std::optional<Outcome> together = run(call);
  if (!together) return;
  for (Tensor* input : call.token_inputs()) *input = input->slice(1, 1, 73);
  call.cu_seqlens = {};
  call.output = call.output.take(0, {0});
  call.final_state = call.final_state.take(0, {0});
  expect_same_bits(call, "alone", run(call).value(), pick(*together, {1}));
}

DK_TEST_EACH_KERNEL(SummarySequences, kSummaryOp);

}  // namespace
}  // namespace dk::test
