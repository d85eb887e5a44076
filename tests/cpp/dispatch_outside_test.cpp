// Kernels registered from outside the library, and the status and counters that they show up in.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <thread>

#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

using deltakern::Registration;

struct Probe {
  const char* reason = nullptr;
  dk_status result = DK_OK;
  std::function<void()> during_run;
  std::atomic<int> runs = 0;
  std::atomic<int> releases = 0;

  dk_kernel kernel(const char* name = "probe", const char* backend = "cpu") {
    return {.struct_size = sizeof(dk_kernel),
            .op = "causal_conv",
            .name = name,
            .backend = backend,
            .self = this,
            .supports = [](void* self, const void*,
                           const dk_call*) { return static_cast<Probe*>(self)->reason; },
            .run =
                [](void* self, const void*, const dk_call*, const char** message) {
                  Probe& probe = *static_cast<Probe*>(self);
                  ++probe.runs;
                  if (probe.during_run) probe.during_run();
                  *message = "out of luck";
                  return probe.result;
                },
            .release = [](void* self) { ++static_cast<Probe*>(self)->releases; }};
  }
};

class OutsideKernel : public AbiFixture {
 protected:
  dk_status call() { return dk_causal_conv(&args_, nullptr); }

  static dk_kernel_info info(const std::string& name) {
    for (const dk_kernel_info& kernel : deltakern::kernels()) {
      if (kernel.name == name) return kernel;
    }
    throw std::out_of_range(name);
  }

  Probe probe_;
  dk_causal_conv_args args_ = small_conv();
};

TEST_F(OutsideKernel, RanksFirstWhileRegisteredTheLatestOnTop) {
  const size_t built_in = dk_kernel_count();
  {
    const Registration first(probe_.kernel("first"));
    Probe later = {.reason = "not today"};
    const Registration second(later.kernel("second"));
    EXPECT_EQ(dk_kernel_count(), built_in + 2);
    EXPECT_EQ(deltakern::plan(args_).declined, "second: not today\n");
    EXPECT_EQ(call(), DK_OK);
  }
  EXPECT_EQ(probe_.releases, 1);
  EXPECT_EQ(dk_kernel_count(), built_in);
  EXPECT_EQ(call(), DK_OK);
  EXPECT_EQ(probe_.runs, 1);
}

TEST_F(OutsideKernel, SeesOnlyValidCallsOnItsDevice) {
  const Registration registration(probe_.kernel("probe", "webgpu"));
  EXPECT_EQ(call(), DK_OK);
  EXPECT_EQ(probe_.runs, 0);
  relabel_tensors({DK_DEVICE_WEBGPU, 0});
  EXPECT_EQ(call(), DK_OK);
  args_.activation = 9;
  EXPECT_EQ(call(), DK_ERROR_VALUE);
  EXPECT_EQ(probe_.runs, 1);
}

TEST_F(OutsideKernel, BadRegistrationsAreRefusedWithoutARelease) {
  const Registration registration(probe_.kernel());
  const std::pair<const char*, void (*)(dk_kernel&)> faults[] = {
      {"does not have yet, got 'probe'", [](dk_kernel& k) { k.name = "probe"; }},
      {"does not have yet, got 'reference'", [](dk_kernel& k) { k.name = "reference"; }},
      {"name: expected", [](dk_kernel& k) { k.name = nullptr; }},
      {"name: expected", [](dk_kernel& k) { k.name = "a: b"; }},
      {"op: expected one of delta_rule, ", [](dk_kernel& k) { k.op = "conv"; }},
      {"backend: expected", [](dk_kernel& k) { k.backend = "auto"; }},
      {"backend: expected", [](dk_kernel& k) { k.backend = nullptr; }},
      {"run: expected", [](dk_kernel& k) { k.run = nullptr; }}};
  for (const auto& [text, spoil] : faults) {
    dk_kernel kernel = probe_.kernel("other");
    spoil(kernel);
    EXPECT_TRUE(fails([&] { return dk_register_kernel(&kernel); }, DK_ERROR_VALUE, text));
  }
  EXPECT_EQ(dk_unregister_kernel("causal_conv", "reference"), DK_ERROR_VALUE);
  EXPECT_EQ(probe_.releases, 0);
}

TEST_F(OutsideKernel, AFailedLaunchShowsInTheStatusAndAdvancesTheStateOnce) {
  const Registration registration(probe_.kernel());
  probe_.result = DK_ERROR_LAUNCH;
  args_.initial_state = args_.final_state = reals({1, 1, 4}, {6, 7, 8, 9});
  EXPECT_EQ(call(), DK_OK);
  EXPECT_EQ(contents(args_.final_state), (Values{9, 1, 2, 3}));
  EXPECT_STREQ(info("probe").unavailable, "failed to launch: out of luck");
  dk_reset_fallbacks();
  EXPECT_EQ(info("probe").unavailable, nullptr);
}

TEST_F(OutsideKernel, OtherErrorsAndExceptionsBecomeAStatus) {
  const Registration registration(probe_.kernel());
  const auto action = [&] { return call(); };
  probe_.result = DK_ERROR_VALUE;
  EXPECT_TRUE(fails(action, DK_ERROR_VALUE, "causal_conv: kernel probe failed: out of luck"));
  probe_.during_run = [] { throw std::bad_alloc(); };
  EXPECT_TRUE(fails(action, DK_ERROR_MEMORY, "causal_conv: out of host memory"));
  probe_.during_run = [] { throw std::logic_error("a bug"); };
  EXPECT_TRUE(fails(action, DK_ERROR_INTERNAL, "causal_conv: a bug"));
}

TEST_F(OutsideKernel, CountersRunOnlyWhileProfiling) {
  const Registration registration(probe_.kernel());
  call();
  EXPECT_EQ(info("probe").launches, 0U);
  dk_set_profiling(1);
  call();
  call();
  deltakern::plan(args_);
  EXPECT_EQ(info("probe").launches, 2U);
  EXPECT_GT(info("probe").dispatch_ns, 0U);
  dk_reset_counters();
  EXPECT_EQ(info("probe").launches + info("probe").dispatch_ns, 0U);
}

TEST_F(OutsideKernel, IsReleasedOnlyAfterItsLastCall) {
  const Registration registration(probe_.kernel());
  probe_.during_run = [&] {
    EXPECT_EQ(dk_unregister_kernel("causal_conv", "probe"), DK_OK);
    EXPECT_EQ(probe_.releases, 0);
  };
  EXPECT_EQ(call(), DK_OK);
  EXPECT_EQ(probe_.releases, 1);
}

TEST_F(OutsideKernel, SurvivesRegistrationDuringCalls) {
  constexpr int kRounds = 500;
  std::thread churn([&] {
    for (int i = 0; i < kRounds; ++i) const Registration registration(probe_.kernel());
  });
  for (int i = 0; i < kRounds; ++i) EXPECT_EQ(call(), DK_OK);
  churn.join();
  EXPECT_EQ(probe_.releases, kRounds);
}

TEST_F(OutsideKernel, RunsInAChildForkedWhileAnotherThreadCalls) {
  const Registration registration(probe_.kernel());
  const std::jthread caller([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) call();
  });
  while (probe_.runs == 0) std::this_thread::yield();
  for (int i = 0; i < 20; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);  // Turns a deadlock into a failure.
      _exit(call());
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace dk::abi_test
