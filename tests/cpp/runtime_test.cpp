// Repeated calls, threads, fork, streams, graphs and devices, for the kernels of every op.
#include "deltakern/runtime.h"

#include <sys/wait.h>
#include <unistd.h>

#include <list>
#include <thread>

#include "support/cuda.h"
#include "support/fixture.h"

namespace dk::test {
namespace {

class Runtime : public KernelTest {
 protected:
  // Four threads make the library's own pool work even on one core.
  void SetUp() override {
    KernelTest::SetUp();
    dk_set_num_threads(4);
  }
  void TearDown() override {
    dk_set_num_threads(0);
    KernelTest::TearDown();
  }

  // For prefill, plain and packed, and for decode.
  static Calls mixed_calls() {
    const int64_t tokens = small() ? 24 : 72;
    Calls all;
    for (const Batch& batch : {Batch{.rows = 2, .tokens = tokens}, Batch::packed({tokens, 1, 7}),
                               Batch{.rows = 3, .tokens = 1, .states = States::kInPlace}}) {
      for (auto& call : calls(batch, /*few=*/true)) all.push_back(std::move(call));
    }
    return all;
  }

  static void expect_identical(const Call& call, const Outcome& actual, const Outcome& expected) {
    expect_clean(call, actual);
    expect_same_bits(call, "repeated", actual, expected);
  }
};

TEST_P(Runtime, IdenticalCallsGiveIdenticalBits) {
  for (const auto& call : mixed_calls()) {
    Launch launch(*call, kernel());
    if (!accepts(launch, *call)) continue;
    const Outcome first = launch.run();
    // The reference is too slow to repeat often.
    const int repeats = small() || kernel().backend == "reference" ? 2 : 30;
    for (int i = 1; i < repeats && !HasFailure(); ++i) {
      launch.upload();
      expect_identical(*call, launch.run(), first);
    }
  }
}

TEST_P(Runtime, CallsFromSeveralThreads) {
  const Calls all = mixed_calls();
  std::list<Launch> launches;
  std::vector<const Call*> taken;
  for (const auto& call : all) {
    if (accepts(launches.emplace_back(*call, kernel()), *call)) {
      taken.push_back(call.get());
    } else {
      launches.pop_back();
    }
  }
  std::vector<std::thread> threads;
  for (Launch& launch : launches) threads.emplace_back([&launch] { launch.start(); });
  for (std::thread& thread : threads) thread.join();
  auto launch = launches.begin();
  for (const Call* call : taken) {
    const Outcome outcome = (launch++)->finish();
    expect_clean(*call, outcome);
    expect_matches(*call, outcome, shared_reference(*call));
  }
}

TEST_P(Runtime, CallAfterFork) {
  if (on_gpu()) GTEST_SKIP() << "CUDA cannot be used after fork";
  const Calls all = calls({.rows = 4, .tokens = small() ? 72 : 512}, /*few=*/true);
  const Call& call = *all[0];
  const std::optional<Outcome> parent = run(call);
  if (!parent) return;
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(120);  // Ends a deadlock.
    const Outcome outcome = Launch(call, kernel()).run();
    _exit(outcome.status == DK_OK && bit_difference(outcome.output, parent->output).empty() ? 0
                                                                                            : 1);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0) << (WIFSIGNALED(status) ? "the child hung or crashed" : "wrong result");
}

DK_TEST_EACH_KERNEL(Runtime, "");
INSTANTIATE_TEST_SUITE_P(Summary, Runtime, testing::ValuesIn(kernel_rows("delta_rule_summary")),
                         kernel_label);

#ifdef DK_WITH_CUDA
class CudaRuntime : public Runtime {
 protected:
  void SetUp() override {
    Runtime::SetUp();
    if (!IsSkipped()) DK_TEST_CUDA(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }
  void TearDown() override {
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
    Runtime::TearDown();
  }

  // Captures the call, overwrites one of its index tensors, and replays.
  void check_replay(Call& call, Tensor& indices, const Integers& replacement) {
    Launch launch(call, kernel());
    if (!accepts(launch, call)) return;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    DK_TEST_CUDA(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    EXPECT_EQ(launch.start(stream_), DK_OK) << launch.message();
    DK_TEST_CUDA(cudaStreamEndCapture(stream_, &graph));
    DK_TEST_CUDA(cudaGraphInstantiate(&replay, graph, 0));
    expect_same_bits(call, "output before any replay", launch.finish().output, call.output);

    indices = Tensor::of(indices.dtype, replacement);
    call.description += "; replayed with " + text_of(replacement);
    launch.upload();
    DK_TEST_CUDA(cudaGraphLaunch(replay, stream_));
    const Outcome replayed = launch.finish();
    DK_TEST_CUDA(cudaGraphExecDestroy(replay));
    DK_TEST_CUDA(cudaGraphDestroy(graph));
    expect_identical(call, replayed, check(call).value());
  }

  cudaStream_t stream_ = nullptr;
};

TEST_P(CudaRuntime, GraphReadsNewLengths) {
  for (const auto& call : calls(Batch::packed({64, 64}), /*few=*/true)) {
    check_replay(*call, call->cu_seqlens, {0, 1, 128});
  }
}

TEST_P(CudaRuntime, GraphReadsNewSlots) {
  for (const int64_t tokens : {1, 8}) {
    const Batch batch{
        .rows = 2, .tokens = tokens, .states = States::kInPlace, .slots = 3, .read_slots = {0, 1}};
    for (const auto& call : calls(batch, /*few=*/true))
      check_replay(*call, call->read_slots, {-1, 2});
  }
}

TEST_P(CudaRuntime, SideStream) {
  for (const auto& call : mixed_calls()) {
    Launch launch(*call, kernel());
    if (!accepts(launch, *call)) continue;
    launch.start(stream_);
    const Outcome outcome = launch.finish();
    expect_clean(*call, outcome);
    expect_matches(*call, outcome, shared_reference(*call));
  }
}

TEST_P(CudaRuntime, TensorsOnAnotherDeviceThanTheCurrentOne) {
  int count = 0;
  DK_TEST_CUDA(cudaGetDeviceCount(&count));
  if (count < 2) GTEST_SKIP() << "needs two CUDA devices";
  KernelRow elsewhere = kernel();
  elsewhere.device.index = 1;
  for (const auto& call : mixed_calls()) {
    Launch launch(*call, elsewhere);
    if (!accepts(launch, *call)) continue;
    const Outcome outcome = launch.run();
    expect_clean(*call, outcome);
    expect_matches(*call, outcome, shared_reference(*call));
    int current = -1;
    DK_TEST_CUDA(cudaGetDevice(&current));
    EXPECT_EQ(current, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(, CudaRuntime, testing::ValuesIn(kernel_rows("", "cuda")), kernel_label);
#endif

}  // namespace
}  // namespace dk::test
