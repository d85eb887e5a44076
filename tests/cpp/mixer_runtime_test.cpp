// Repeated calls, threads, fork, graphs and devices, for the kernels of the mixer.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "deltakern/runtime.h"
#include "support/cuda.h"
#include "support/mixer_server.h"

namespace dk::test {
namespace {

class MixerRuntime : public MixerTest {
 protected:
  // Four threads make the library's own pool work even on one core.
  void SetUp() override {
    MixerTest::SetUp();
    dk_set_num_threads(4);
  }
  void TearDown() override {
    dk_set_num_threads(0);
    MixerTest::TearDown();
  }

  // Calls `check` with a decode call and a mixed one, and with what each gives.
  template <class Check>
  void for_each_call(Check check) {
    for (const int64_t tokens : {1, small() ? 9 : 72}) {
      MixerServer server(fitted({.capacity = 2, .slots = 3, .dtype = DK_BFLOAT16}), kernel());
      server.frame({{.slot = 2, .tokens = tokens}, {.slot = 0}});
      const MixerOutcome first = server.call.run(kernel());
      if (first.status == DK_ERROR_UNSUPPORTED) continue;
      count_as_checked();
      ASSERT_EQ(first.status, DK_OK) << first.message;
      check(server.call, first);
    }
  }

  static std::string difference(const MixerOutcome& actual, const MixerOutcome& expected) {
    return actual.message + bit_difference(actual.y, expected.y) +
           bit_difference(actual.pools.state, expected.pools.state) +
           bit_difference(actual.pools.conv_state, expected.pools.conv_state) +
           bit_difference(actual.journal, expected.journal);
  }
};

TEST_P(MixerRuntime, IdenticalCallsGiveIdenticalBits) {
  for_each_call([](const MixerCall& call, const MixerOutcome& first) {
    for (int i = 1; i < (small() ? 2 : 30); ++i) {
      ASSERT_EQ(difference(call.run(kernel()), first), "");
    }
  });
}

TEST_P(MixerRuntime, CallsFromSeveralThreads) {
  for_each_call([](const MixerCall& call, const MixerOutcome& first) {
    MixerOutcome outcomes[3];
    std::vector<std::thread> threads;
    for (MixerOutcome& outcome : outcomes) {
      threads.emplace_back([&] { outcome = call.run(kernel()); });
    }
    for (std::thread& thread : threads) thread.join();
    for (const MixerOutcome& outcome : outcomes) EXPECT_EQ(difference(outcome, first), "");
  });
}

TEST_P(MixerRuntime, CallAfterFork) {
  if (on_gpu()) GTEST_SKIP() << "a GPU cannot be used after fork";
  for_each_call([](const MixerCall& call, const MixerOutcome& first) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      alarm(120);  // Ends a deadlock.
      _exit(difference(call.run(kernel()), first).empty() ? 0 : 1);
    }
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0) << (WIFSIGNALED(status) ? "the child hung or crashed" : "wrong result");
  });
}

DK_TEST_EACH_KERNEL(MixerRuntime, "mixer");

#ifdef DK_WITH_CUDA
using MixerCudaRuntime = MixerRuntime;

// It is captured on a side stream, with every length and slot at 0.
TEST_P(MixerCudaRuntime, AGraphReadsNewLengthsAndSlots) {
  for_each_call([](MixerCall& call, const MixerOutcome& eager) {
    call.in_graph = true;
    EXPECT_EQ(difference(call.run(kernel()), eager), "");
  });
}

TEST_P(MixerCudaRuntime, TensorsOnAnotherDeviceThanTheCurrentOne) {
  int count = 0;
  DK_TEST_CUDA(cudaGetDeviceCount(&count));
  if (count < 2) GTEST_SKIP() << "needs two CUDA devices";
  for_each_call([](const MixerCall& call, const MixerOutcome& first) {
    KernelRow elsewhere = kernel();
    elsewhere.device.index = 1;
    EXPECT_EQ(difference(call.run(elsewhere), first), "");
    int current = -1;
    DK_TEST_CUDA(cudaGetDevice(&current));
    EXPECT_EQ(current, 0);
  });
}

INSTANTIATE_TEST_SUITE_P(, MixerCudaRuntime, testing::ValuesIn(kernel_rows("mixer", "cuda")),
                         kernel_label);
#endif

}  // namespace
}  // namespace dk::test
