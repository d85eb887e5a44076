// Every row of the segment summary against the float64 reference, and that against the delta rule.
#include <algorithm>
#include <cmath>

#include "support/batches.h"
#include "support/cuda.h"
#include "support/summary_fixture.h"

namespace dk::test {
namespace {

using Case = DeltaRuleCase;

constexpr int64_t kPrefill = 70;

Tensor identities(const Integers& shape) {
  Tensor tensor(DK_FLOAT64, shape);
  tensor.generate([&](int64_t at) { return at / shape[3] % shape[3] == at % shape[3] ? 1 : 0; });
  return tensor;
}

class SummaryConformance : public SummaryTest {
 protected:
  void check_case(const Case& spec) { check_shared(SummaryCall(spec)); }

  template <class Edit>
  void check_feature(Edit edit, const Batch& batch = {.tokens = kPrefill}) {
    for (Case spec : typical_delta_rules(batch, /*few=*/true)) {
      edit(spec);
      check_case(spec);
    }
  }
};

TEST_P(SummaryConformance, TypicalCases) {
  for (const Batch& batch : {Batch{.tokens = kPrefill}, Batch{.rows = 2, .tokens = 1}}) {
    for (const Case& spec : typical_delta_rules(batch, small())) check_case(spec);
  }
}

TEST_P(SummaryConformance, UnequalHeadSizes) {
  check_case({kGdn, DK_BFLOAT16, 128, 64});
  check_case({kGdn2, DK_BFLOAT16, 96, 192});
  check_case({kKda, DK_FLOAT32, 1, 5});
  check_case({kGdn2, DK_FLOAT32, 33, 1});
}

TEST_P(SummaryConformance, Float64) {
  for (const Rule& rule : {kGdn, kKda, kGdn2}) {
    check_case({.rule = rule,
                .dtype = DK_FLOAT64,
                .key_dim = 19,
                .value_dim = 37,
                .state_dtype = DK_FLOAT64});
  }
}

TEST_P(SummaryConformance, NoDecayAndStrongDecay) {
  check_feature([](Case& spec) { spec.decay = kNoDecay; });
  check_feature([](Case& spec) { spec.decay = kStrongDecay; });
}

// Around the point where a transition leaves the range of float16.
TEST_P(SummaryConformance, SmallTransitions) {
  for (const double decay : {0.2, 0.25}) check_feature([&](Case& spec) { spec.decay = decay; });
}

Case undecayed(const Rule& rule, int64_t tokens) {
  return {rule, DK_BFLOAT16, 128, 64, {.tokens = tokens}, 1, 1, DK_HEADS_GROUPED, kNoDecay};
}

TEST_P(SummaryConformance, HundredsOfTokensWithoutDecay) { check_case(undecayed(kGdn, 900)); }

// Long enough for the chunked kernels to split it.
TEST_P(SummaryConformance, ThousandsOfTokensWithoutDecay) {
  for (const Rule& rule : {kGdn, kKda}) check_long(SummaryCall(undecayed(rule, 2100)));
}

TEST_P(SummaryConformance, RawGates) {
  for (const dk_decay_form form : {DK_DECAY_SOFTPLUS, DK_DECAY_BOUNDED}) {
    check_feature([&](Case& spec) {
      spec.decay_form = form;
      spec.gate_form = form == DK_DECAY_SOFTPLUS ? DK_GATE_SIGMOID : DK_GATE_TWICE_SIGMOID;
      spec.normalize_qk = true;
      spec.qk_eps = 0.5;
    });
  }
}

TEST_P(SummaryConformance, AbsentGates) {
  check_case({Rule{}});
  check_case({.rule = {.write = Gate::kPerChannel}, .gate_form = DK_GATE_SIGMOID});
}

TEST_P(SummaryConformance, TransposedAndStridedResults) {
  check_feature([](Case& spec) {
    spec.state_layout = DK_STATE_VK;
    spec.input_layout = spec.pool_layout = Layout::kProjection;
  });
  check_feature([](Case& spec) { spec.pool_layout = Layout::kSpread; });
}

TEST_P(SummaryConformance, Packed) {
  for (const Batch& batch : packed_batches(kPrefill)) {
    check_feature([](Case& spec) { spec.value_heads = 1; }, batch);
  }
}

TEST_P(SummaryConformance, AnEmptySequenceChangesNothing) {
  for (const Batch& batch : {Batch::packed({0, 5}), Batch{.tokens = 0}}) {
    for (const Case& spec : typical_delta_rules(batch, /*few=*/true)) {
      const SummaryCall call(spec);
      const auto outcome = run(call);
      if (!outcome) continue;
      const Tensor transition = outcome->output.slice(0, 0, 1);
      expect_close(call, "transition", transition, identities(transition.shape), 0);
      expect_zero(call, "offset", outcome->final_state.slice(0, 0, 1));
    }
  }
}

TEST_P(SummaryConformance, NoSequences) {
  check_case({.batch = {.rows = 0}});
  check_case({.batch = {.tokens = 3, .cu_seqlens = {0}}});
}

TEST_P(SummaryConformance, AGateAtMinusInfinityLeavesNoTransition) {
  for (const Case& spec : typical_delta_rules({.tokens = kPrefill}, /*few=*/true)) {
    SummaryCall call(spec);
    call.g.fill(1, 40, 41, -INFINITY);
    const auto outcome = run(call);
    if (!outcome) continue;
    EXPECT_LT(norm_of(outcome->output), 0x1p-24) << call.description;
    expect_close(call, "offset", outcome->final_state, shared_reference(call).final_state,
                 error_limit(call.dtype));
  }
}

#ifdef DK_WITH_CUDA
class CudaSummary : public SummaryConformance {};

TEST_P(CudaSummary, GraphReadsNewLengths) {
  SummaryCall call({.batch = Batch::packed({64, 64})});
  Launch launch(call, kernel());
  if (!accepts(launch, call)) return;
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  DK_TEST_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  DK_TEST_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  EXPECT_EQ(launch.start(stream), DK_OK) << launch.message();
  DK_TEST_CUDA(cudaStreamEndCapture(stream, &graph));
  DK_TEST_CUDA(cudaGraphInstantiate(&replay, graph, 0));

  call.cu_seqlens = Tensor::of(DK_INT32, {0, 58, 128});
  launch.upload();  // Also poisons the workspace, so the graph must write the identity itself.
  DK_TEST_CUDA(cudaGraphLaunch(replay, stream));
  expect_matches(call, launch.finish(), reference(call));
  DK_TEST_CUDA(cudaGraphExecDestroy(replay));
  DK_TEST_CUDA(cudaGraphDestroy(graph));
  DK_TEST_CUDA(cudaStreamDestroy(stream));
}

TEST_P(CudaSummary, ABadLengthIsFlaggedAndSkipped) {
  SummaryCall call({.batch = Batch::packed({30, 40})});
  const Outcome expected = reference(call);
  call.cu_seqlens = Tensor::of(DK_INT32, {0, 30, 71});
  Launch launch(call, kernel());
  if (!accepts(launch, call)) return;
  const Outcome outcome = launch.run();
  EXPECT_EQ(outcome.error_flag, DK_FLAG_BAD_LENGTHS);
  EXPECT_EQ(outcome.stray_writes, "");
  expect_close(call, "good transition", outcome.output.slice(0, 0, 1),
               expected.output.slice(0, 0, 1), error_limit(call.dtype));
  expect_same_bits(call, "bad transition", outcome.output.slice(0, 1, 2),
                   call.output.slice(0, 1, 2));
  expect_same_bits(call, "bad offset", outcome.final_state.slice(0, 1, 2),
                   call.final_state.slice(0, 1, 2));
}

INSTANTIATE_TEST_SUITE_P(, CudaSummary, testing::ValuesIn(kernel_rows(kSummaryOp, "cuda")),
                         kernel_label);
#endif

DK_TEST_EACH_KERNEL(SummaryConformance, kSummaryOp);

// Each rule in each layout, with every option that the summary passes on.
std::vector<Case> algebra_cases(const Batch& batch) {
  std::vector<Case> cases;
  for (const Rule& rule : {kGdn, kKda, kGdn2}) {
    Case spec{rule, DK_FLOAT64, 7, 5, batch, 2, 4};
    cases.push_back(spec);
    spec.state_layout = DK_STATE_VK;
    spec.head_order = DK_HEADS_TILED;
    spec.decay_form = rule.g == Gate::kPerHead ? DK_DECAY_SOFTPLUS : DK_DECAY_BOUNDED;
    spec.gate_form = DK_GATE_TWICE_SIGMOID;
    spec.normalize_qk = true;
    spec.qk_eps = 0.5;
    cases.push_back(spec);
  }
  return cases;
}

TEST(SummaryReference, ActsOnAStateAsTheDeltaRuleDoes) {
  for (const Case& spec : algebra_cases(Batch::packed({9, 0, 1, 20}))) {
    const DeltaRuleCall rule(spec);
    const Outcome summary = reference_of(SummaryCall(spec), kSummaryOp);
    const Tensor state =
        apply_summary(summary.output, rule.initial_state, summary.final_state, spec.state_layout);
    EXPECT_LE(relative_error(state, reference_of(rule, "delta_rule").final_state), 1e-12)
        << rule.description;
  }
}

TEST(SummaryReference, TwoSegmentsComposeIntoOne) {
  for (Case spec : algebra_cases({.tokens = 20})) {
    const auto summarise = [&](int64_t begin, int64_t end) {
      spec.batch.cu_seqlens = {begin, end};
      return reference_of(SummaryCall(spec), kSummaryOp);
    };
    const Outcome first = summarise(0, 7);
    const Outcome second = summarise(7, 20);
    const Outcome whole = summarise(0, 20);
    const Tensor transition = apply_summary(second.output, first.output, {}, spec.state_layout);
    const Tensor offset =
        apply_summary(second.output, first.final_state, second.final_state, spec.state_layout);
    EXPECT_LE(relative_error(transition, whole.output), 1e-12) << spec.describe();
    EXPECT_LE(relative_error(offset, whole.final_state), 1e-12) << spec.describe();
  }
}

}  // namespace
}  // namespace dk::test
