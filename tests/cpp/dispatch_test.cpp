// Selection and fallback, on an op whose rows do what each test tells them to.
#include "core/dispatch.h"

#include <array>

#include "abi/status.h"
#include "abi_fixture.h"
#include "core/error.h"

namespace dk::abi_test {
namespace {

struct Behaviour {
  Verdict verdict;
  size_t workspace_bytes = 0;
  dk_status result = DK_OK;
};

struct Script {
  std::array<Behaviour, 4> rows;
  mutable std::string trace;  // The index of each row that was run.
};

template <int kIndex>
constexpr Kernel<Script> scripted(const char* name, Backend backend, bool general) {
  return {.name = name,
          .backend = backend,
          .general = general,
          .supports = [](const Script& s, const Context&) { return s.rows[kIndex].verdict; },
          .workspace_bytes = [](const Script& s,
                                const Context&) { return s.rows[kIndex].workspace_bytes; },
          .run =
              [](const Script& s, const Context&) {
                s.trace += std::to_string(kIndex);
                if (s.rows[kIndex].result != DK_OK) fail(s.rows[kIndex].result, "out of luck");
              }};
}

constexpr Kernel<Script> kAbsent = {.name = "absent",
                                    .backend = Backend::kCpu,
                                    .unavailable = [](dk_device) { return "no such unit"; }};
constexpr Kernel<Script> kBest = scripted<0>("best", Backend::kCpu, false);
constexpr Kernel<Script> kTuned = scripted<1>("tuned", Backend::kCpu, false);
constexpr Kernel<Script> kGeneral = scripted<2>("general", Backend::kCpu, true);
constexpr Kernel<Script> kLast = scripted<3>("last", Backend::kReference, true);

class Dispatch : public AbiFixture {
 protected:
  dk_status status() {
    script_.trace.clear();
    return abi::guard("op", [&] { dispatch(op_, call(), CallProfile()); });
  }
  std::string trace() { return status() == DK_OK ? script_.trace : dk_last_error(); }
  testing::AssertionResult refused(dk_status expected, const std::string& text) {
    return fails([&] { return status(); }, expected, text);
  }
  dk_plan explain() { return plan(op_, call()); }
  Behaviour& row(int index) { return script_.rows[index]; }

  Script script_;
  dk_call options_ = make<dk_call>();
  dk_device device_ = {};
  BuiltInRow<Script> absent_{&kAbsent}, best_{&kBest}, tuned_{&kTuned}, general_{&kGeneral},
      last_{&kLast};

 private:
  Call call() { return {&script_, nullptr, &options_, make_context(options_, device_)}; }

  std::array<Row*, 5> table_ = {&absent_, &best_, &tuned_, &general_, &last_};
  Op op_ = {.name = "op", .built_in = table_};
};

TEST_F(Dispatch, RunsTheFirstRowThatAcceptsAndExplainsTheOthers) {
  EXPECT_EQ(trace(), "0");
  row(0).verdict = declines("too small");
  row(1).verdict = defers("too short");
  EXPECT_EQ(trace(), "2");
  EXPECT_STREQ(explain().kernel, "general");
  EXPECT_STREQ(explain().declined, "absent: no such unit\nbest: too small\ntuned: too short\n");
  EXPECT_TRUE(warnings_.empty());
}

TEST_F(Dispatch, ADeferringRowRunsWhenNamedOrWhenNoLaterOneCan) {
  row(0).verdict = defers("too short");
  options_.kernel = "best";
  EXPECT_EQ(trace(), "0");
  options_.kernel = nullptr;
  row(1).verdict = row(2).verdict = row(3).verdict = declines("no");
  EXPECT_EQ(trace(), "0");
  EXPECT_STREQ(explain().declined, "absent: no such unit\n");
}

TEST_F(Dispatch, TheKernelOverridesTheCallWhichOverridesTheProcess) {
  dk_set_backend("Reference");
  EXPECT_EQ(trace(), "3");
  options_.kernel = "tuned";
  EXPECT_EQ(trace(), "1");
  options_.backend = "reference";
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "kernel: expected one of back end reference, got 'tuned'"));
  options_.kernel = nullptr;
  options_.backend = "AUTO";
  EXPECT_EQ(trace(), "0");
}

TEST_F(Dispatch, ARequestIsMetOrRefused) {
  row(0).verdict = row(1).verdict = row(2).verdict = misses("odd size");
  options_.backend = "cpu";
  EXPECT_TRUE(refused(DK_ERROR_UNSUPPORTED, "general: odd size"));
  options_.backend = "cuda";
  EXPECT_TRUE(refused(DK_ERROR_DEVICE, "backend: expected one that runs on cpu"));
  options_.backend = "tpu";
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "auto, reference, cpu, cuda, webgpu, got 'tpu'"));
  options_.backend = nullptr;
  options_.kernel = "bset";
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "absent, best, tuned, general, last, got 'bset'"));
  options_.kernel = "best";
  EXPECT_TRUE(refused(DK_ERROR_UNSUPPORTED, "best cannot run this call: odd size"));
  options_.kernel = "absent";
  EXPECT_TRUE(refused(DK_ERROR_UNSUPPORTED, "no such unit"));
}

TEST_F(Dispatch, DeviceTensorsNeverReachAHostRow) {
  device_ = {DK_DEVICE_WEBGPU, 0};
  EXPECT_TRUE(backend_unavailable(Backend::kWebGpu) != nullptr
                  ? refused(DK_ERROR_DEVICE, "back end webgpu is unavailable")
                  : refused(DK_ERROR_UNSUPPORTED, "no kernel of this op runs on webgpu:0"));
  options_.backend = "reference";
  EXPECT_TRUE(refused(DK_ERROR_DEVICE, "backend: expected one that runs on webgpu:0"));
  options_.kernel = "last";
  EXPECT_TRUE(refused(DK_ERROR_DEVICE, "kernel: expected one that runs on webgpu:0"));
}

TEST_F(Dispatch, AMissWarnsOncePerReasonAndOnlyIfAGeneralRowRuns) {
  row(0).verdict = misses("odd size");
  EXPECT_EQ(trace(), "1");
  row(1).verdict = declines("no");
  explain();
  EXPECT_TRUE(warnings_.empty());
  EXPECT_EQ(trace(), "2");
  EXPECT_EQ(trace(), "2");
  ASSERT_EQ(warnings_.size(), 1U);
  EXPECT_EQ(warnings_[0],
            "op: falling back to the much slower general, as best cannot run this call: odd size");
  row(0).verdict = misses("odd stride");
  EXPECT_EQ(trace(), "2");
  EXPECT_EQ(warnings_.size(), 2U);
  dk_reset_fallbacks();
  EXPECT_EQ(trace(), "2");
  EXPECT_EQ(warnings_.size(), 3U);
}

TEST_F(Dispatch, WarningsGoToStderrWithoutAHandler) {
  dk_set_warning_handler(nullptr, nullptr);
  row(0).verdict = row(1).verdict = misses("odd size");
  testing::internal::CaptureStderr();
  EXPECT_EQ(trace(), "2");
  EXPECT_TRUE(testing::internal::GetCapturedStderr().starts_with("deltakern: warning: op: "));
}

TEST_F(Dispatch, StrictModeRefusesAMissEvenAfterItsWarning) {
  row(0).verdict = row(1).verdict = misses("odd size");
  EXPECT_EQ(trace(), "2");
  dk_set_strict(1);
  EXPECT_TRUE(refused(DK_ERROR_FALLBACK, "odd size"));
  EXPECT_EQ(script_.trace, "");
  EXPECT_STREQ(explain().kernel, "general");
  options_.kernel = "general";
  EXPECT_EQ(trace(), "2");
}

TEST_F(Dispatch, AWorkspaceErrorComesBeforeTheWarning) {
  alignas(DK_WORKSPACE_ALIGNMENT) char workspace[128] = {};
  row(0).verdict = row(1).verdict = misses("odd size");
  row(2).workspace_bytes = 100;
  EXPECT_EQ(explain().workspace_bytes, 100U);
  for (const auto& [data, bytes] :
       {std::pair<char*, size_t>{nullptr, 100}, {workspace, 99}, {workspace + 8, 100}}) {
    options_.workspace = data;
    options_.workspace_bytes = bytes;
    EXPECT_TRUE(refused(DK_ERROR_WORKSPACE, "workspace: expected 100 bytes aligned to 256"));
    EXPECT_EQ(script_.trace, "");
  }
  EXPECT_TRUE(warnings_.empty());
  options_.workspace = workspace;
  EXPECT_EQ(trace(), "2");
  EXPECT_EQ(warnings_.size(), 1U);
}

TEST_F(Dispatch, RowsThatFailToLaunchAreDisabledWithOneWarningEach) {
  row(0).result = row(1).result = DK_ERROR_LAUNCH;
  EXPECT_EQ(trace(), "012");
  EXPECT_EQ(trace(), "2");
  ASSERT_EQ(warnings_.size(), 2U);
  EXPECT_EQ(warnings_[1], "op: falling back to general, as tuned failed to launch: out of luck");
  options_.kernel = "best";
  EXPECT_TRUE(refused(DK_ERROR_UNSUPPORTED, "failed to launch: out of luck"));
}

TEST_F(Dispatch, StrictModeRefusesEveryCallOfADisabledRow) {
  dk_set_strict(1);
  row(0).result = DK_ERROR_LAUNCH;
  for (const char* ran : {"0", ""}) {
    EXPECT_TRUE(refused(DK_ERROR_FALLBACK, "best failed to launch"));
    EXPECT_EQ(script_.trace, ran);
  }
}

TEST_F(Dispatch, AFallbackSkipsRowsWhoseWorkspaceDoesNotFit) {
  row(0).result = DK_ERROR_LAUNCH;
  row(1).workspace_bytes = 1;
  EXPECT_EQ(trace(), "02");
}

TEST_F(Dispatch, ANamedRowDoesNotFallBack) {
  row(0).result = DK_ERROR_LAUNCH;
  options_.kernel = "best";
  EXPECT_TRUE(refused(DK_ERROR_LAUNCH, "best failed to launch"));
  EXPECT_EQ(script_.trace, "0");
}

TEST_F(Dispatch, TheLastRowIsNeverDisabled) {
  options_.backend = "reference";
  row(3).result = DK_ERROR_LAUNCH;
  EXPECT_TRUE(refused(DK_ERROR_LAUNCH, "last failed to launch: out of luck"));
  row(3).result = DK_OK;
  EXPECT_EQ(trace(), "3");
}

TEST_F(Dispatch, AfterAnyOtherErrorNoSecondRowRuns) {
  row(0).result = DK_ERROR_INTERNAL;
  EXPECT_TRUE(refused(DK_ERROR_INTERNAL, "out of luck"));
  EXPECT_EQ(script_.trace, "0");
  EXPECT_STREQ(explain().kernel, "best");
}

}  // namespace
}  // namespace dk::abi_test
