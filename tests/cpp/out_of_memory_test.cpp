// Running out of host memory, device memory or threads is an error that leaves states whole.
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <functional>
#include <optional>
#include <thread>

#include "core/error.h"
#include "deltakern/layer.hpp"
#include "support/allocations.h"
#include "support/devices.h"
#include "support/mixer_server.h"
#include "support/webgpu_limits.h"

#ifdef DK_CUDA_EMULATED
#include "faults.h"
#endif

namespace dk::test {
namespace {

using deltakern::State;

// Empty if host allocations can be made to fail in calls on that device.
std::string why_no_failures([[maybe_unused]] dk_device device) {
#ifdef DK_CUDA_EMULATED
  if (device.type == DK_DEVICE_CUDA) return "the emulator itself allocates in every launch";
#endif
  return AllocationFailure::is_possible() ? "" : "a sanitizer has replaced operator new";
}

// Fails each host allocation of `attempt` in turn: alone, and with all that follow it. A call may
// also do without. `inspect` learns whether it succeeded, as the last attempt of each kind must.
void fail_each_allocation(dk_device device, const std::function<dk_status()>& attempt,
                          const std::function<void(bool)>& inspect) {
  for (const bool for_good : {false, true}) {
    bool struck = true;
    for (int64_t n = 0; struck && !testing::Test::HasFailure(); ++n) {
      SCOPED_TRACE(concat("allocation ", n, for_good ? " and the later ones" : " alone"));
      std::optional<AllocationFailure> failure;
      failure.emplace(n, for_good, device.type == DK_DEVICE_CPU);
      const dk_status status = attempt();
      struck = AllocationFailure::has_struck();
      failure.reset();
      EXPECT_TRUE(status == DK_OK || (struck && status == DK_ERROR_MEMORY)) << dk_last_error();
      inspect(status == DK_OK);
    }
  }
}

void expect_same_states(const MixerStates& actual, const MixerStates& expected) {
  EXPECT_EQ(bit_difference(actual.state, expected.state), "");
  EXPECT_EQ(bit_difference(actual.conv_state, expected.conv_state), "");
}

class OutOfMemory : public MixerTest {
 protected:
  void SetUp() override {
    MixerTest::SetUp();
    const std::string reason = why_no_failures(kernel().device);
    if (!IsSkipped() && !reason.empty()) GTEST_SKIP() << reason;
  }
};

TEST_P(OutOfMemory, ACallFailsWholeOrSucceeds) {
  for (const int64_t tokens : {1, on_cuda() ? 72 : 5}) {
    const Calls all = calls({.tokens = tokens, .states = States::kInPlace}, /*few=*/true);
    const Call& call = *all[0];
    Launch launch(call, kernel());
    if (!accepts(launch, call)) continue;
    const Outcome right = launch.run();  // Also builds its shaders: their compiler cannot recover.
    launch.upload();
    // Reading a GPU after each failure would be slow. Any harm shows in the next success.
    const auto inspect = [&](bool succeeded) {
      if (!succeeded && on_gpu()) return;
      expect_same_bits(call, "afterwards", launch.finish(),
                       succeeded ? right : Outcome::before(call));
      if (succeeded) launch.upload();
    };
    fail_each_allocation(
        kernel().device, [&] { return launch.start(); }, inspect);
  }
}

DK_TEST_EACH_KERNEL(OutOfMemory, "");
// It has no state to keep whole, and its reference may fail between its two results.
INSTANTIATE_TEST_SUITE_P(Summary, OutOfMemory,
                         testing::ValuesIn(kernel_rows("delta_rule_summary", "cpu")), kernel_label);

// In a new process, so that the thread pool is made halfway through the call: the convolution has
// one task, and the rule several.
class MixerOutOfMemory : public OutOfMemory {
 protected:
  void SetUp() override {
    OutOfMemory::SetUp();
    dk_set_num_threads(2);
  }
  void TearDown() override {
    dk_set_num_threads(0);
    OutOfMemory::TearDown();
  }

  // Ends with 0 if the call fails whole or gives `right`, and adds 2 if `prepare` has struck.
  static int run_in_child(const MixerCall& call, const MixerOutcome& right,
                          const std::function<void()>& prepare) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(120);  // Ends a deadlock.
      prepare();
      const MixerOutcome outcome = call.run(kernel());
      if (outcome.status != DK_ERROR_MEMORY) {
        EXPECT_EQ(bit_difference(outcome.y, right.y), "") << outcome.message;
      }
      expect_same_states(outcome.pools, outcome.status == DK_OK ? right.pools : call.pools);
      _exit((HasFailure() ? 1 : 0) + (AllocationFailure::has_struck() ? 2 : 0));
    }
    int status = 0;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }
};

TEST_P(MixerOutOfMemory, ACallFailsWholeOrSucceeds) {
  for (const int64_t capacity : {0, 2}) {
    MixerServer server(fitted({.capacity = capacity, .slots = 2}), kernel());
    server.frame({{.slot = 1, .tokens = 4}, {.slot = 0}});
    const MixerCall& call = server.call;
    const MixerOutcome right = call.run(kernel());
    if (right.status == DK_ERROR_UNSUPPORTED) continue;
    count_as_checked();
    MixerOutcome outcome;
    const auto inspect = [&](bool succeeded) {
      const MixerMemory& expected = succeeded ? static_cast<const MixerMemory&>(right) : call;
      expect_same_states(outcome.pools, expected.pools);
      EXPECT_EQ(bit_difference(outcome.journal, expected.journal), "");
      EXPECT_EQ(bit_difference(outcome.y, expected.y), "");
    };
    fail_each_allocation(
        kernel().device, [&] { return (outcome = call.run(kernel())).status; }, inspect);
    if (GetParam().backend == "webgpu") break;  // A journal adds no launch there.
  }
}

TEST_P(MixerOutOfMemory, ThePoolOrItsThreadsCannotBeMade) {
  if (on_gpu()) GTEST_SKIP() << "only the host's kernels use the thread pool";
  MixerServer server({.key_heads = 2, .slots = 1}, kernel());
  server.frame({{.slot = 0, .tokens = 9}});
  const MixerOutcome right = server.call.run(kernel());
  ASSERT_EQ(right.status, DK_OK) << right.message;
  count_as_checked();
  std::optional<AllocationFailure> failure;
  int result = 2;
  for (int64_t n = 0; result == 2; ++n) {
    result = run_in_child(server.call, right, [&] { failure.emplace(n, true, true); });
  }
  EXPECT_EQ(result, 0);

  const auto deny_threads = [&] {
    failure.emplace(INT64_MAX, false, false);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, size_t{1} << 60U);
    pthread_setattr_default_np(&attributes);
    EXPECT_ANY_THROW(std::thread([] {}).join());
  };
  EXPECT_EQ(run_in_child(server.call, right, deny_threads), 0);
}

DK_TEST_EACH_KERNEL(MixerOutOfMemory, "mixer");

// A layer, and a state of it that has seen some tokens.
class ObjectsOutOfMemory : public DeviceTest {
 protected:
  static constexpr int64_t kHidden = 32;

  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    const Integers shapes[] = {
        {24, kHidden}, {8, kHidden}, {2, kHidden}, {2, kHidden}, {kHidden, 8}};
    for (int i = 0; i < 5; ++i) parts_[i] = {sizeof(dk_projection), draw(shapes[i])};
    weights_ = {sizeof(weights_), parts_,        parts_ + 1, parts_ + 2, parts_ + 3,
                parts_ + 4,       draw({24, 4}), draw({2}),  draw({2}),  draw({4})};
    config_ = {sizeof(config_), kHidden, 1, 2, 8, 4, 4, nullptr, nullptr, device()};
    layer_.emplace(config_, weights_);
    state_.emplace(layer_->make_state());
    args_ = {sizeof(args_), draw({1, 3, kHidden}), draw({1, 3, kHidden})};
    ASSERT_EQ(forward(), DK_OK) << dk_last_error();
  }

  const dk_tensor* draw(const Integers& shape, dk_device where = device()) {
    Tensor tensor(DK_FLOAT32, shape);
    tensor.generate([&](int64_t) { return random_.normal(); });
    return view(tensor, where);
  }

  dk_status forward() { return dk_layer_forward(layer_->get(), state_->get(), &args_, nullptr); }

  // Its recurrent state, its history and its offset, in a row.
  std::vector<float> contents() {
    std::vector<float> all(64 + 72);
    state_->export_to(deltakern::tensor(all.data(), DK_FLOAT32, {1, 2, 8, 4}),
                      deltakern::tensor(all.data() + 64, DK_FLOAT32, {1, 24, 3}));
    all.push_back(static_cast<float>(state_->offset()));
    return all;
  }

  void expect_all_or_nothing(const std::function<dk_status()>& change) {
    const State snapshot = state_->clone();
    const std::vector<float> before = contents();
    ASSERT_EQ(change(), DK_OK) << dk_last_error();
    const std::vector<float> after = contents();
    ASSERT_NE(after, before);
    state_->restore(snapshot);
    const auto inspect = [&](bool succeeded) {
      EXPECT_EQ(contents(), succeeded ? after : before);
      if (succeeded) state_->restore(snapshot);
    };
    fail_each_allocation(
        device(), [&] { return in_library(change); }, inspect);
  }

  // Makes a layer and a state, and destroys them. A sanitizer sees what a failure leaks.
  dk_status create_both() {
    dk_layer* layer = nullptr;
    dk_state* state = nullptr;
    dk_status status = dk_layer_create(&config_, &weights_, &layer);
    dk_state_config sizes = {sizeof(sizes)};
    if (status == DK_OK) status = dk_layer_get_state_config(layer, &sizes);
    if (status == DK_OK) status = dk_state_create(&sizes, &state);
    const bool as_reported = (state != nullptr) == (status == DK_OK);
    dk_state_destroy(state);
    dk_layer_destroy(layer);
    return as_reported ? status : DK_ERROR_INTERNAL;
  }

  Random random_{1};
  dk_projection parts_[5] = {};
  dk_layer_weights weights_ = {};
  dk_layer_config config_ = {};
  dk_layer_args args_ = {};
  std::optional<deltakern::GatedDeltaLayer> layer_;
  std::optional<State> state_;
};

TEST_P(ObjectsOutOfMemory, OnTheHostAStateChangesWhollyOrNotAtAll) {
  if (const std::string reason = why_no_failures(device()); !reason.empty()) GTEST_SKIP() << reason;
  const State zeros = layer_->make_state();
  const dk_tensor* recurrent = draw({1, 2, 8, 4}, {});
  const dk_tensor* history = view(Tensor(DK_FLOAT64, {1, 24, 3}, 1), {});
  dk_state* state = state_->get();
  expect_all_or_nothing([&] { return forward(); });
  expect_all_or_nothing([&] { return dk_state_reset(state, nullptr); });
  expect_all_or_nothing([&] { return dk_state_copy(state, zeros.get(), nullptr); });
  expect_all_or_nothing([&] { return dk_state_import(state, recurrent, history, 9, nullptr); });
  fail_each_allocation(
      device(), [&] { return in_library([&] { return create_both(); }); }, [](bool) {});
}

// On WebGPU, a step that has succeeded still waits to be submitted.
TEST_P(ObjectsOutOfMemory, AFailedReadLosesNoEarlierStep) {
  if (const std::string reason = why_no_failures(device()); !reason.empty()) GTEST_SKIP() << reason;
  const State snapshot = state_->clone();
  ASSERT_EQ(forward(), DK_OK);
  const std::vector<float> after = contents();
  const dk_tensor* recurrent = draw({1, 2, 8, 4}, {});
  const dk_tensor* history = draw({1, 24, 3}, {});
  const auto step_and_read = [&] {
    state_->restore(snapshot);
    EXPECT_EQ(forward(), DK_OK);
    return in_library([&] { return dk_state_export(state_->get(), recurrent, history, nullptr); });
  };
  fail_each_allocation(device(), step_and_read, [&](bool) { EXPECT_EQ(contents(), after); });
}

TEST_P(ObjectsOutOfMemory, SizesThatNoDeviceHoldsAreAnError) {
  if (!AllocationFailure::is_possible()) GTEST_SKIP() << "a sanitizer would end the process";
  const std::vector<float> before = contents();
  dk_state_config sizes = state_->config();
  sizes.batch = int64_t{1} << 42U;
  dk_state* state = nullptr;
  EXPECT_EQ(dk_state_create(&sizes, &state), DK_ERROR_MEMORY) << dk_last_error();
  EXPECT_EQ(state, nullptr);

  // One token repeats. The workspace is refused before y, at an address of no one's, is touched.
  dk_tensor x = *args_.x;
  dk_tensor y = *args_.y;
  x.shape[1] = y.shape[1] = int64_t{1} << 42U;
  x.strides[1] = 0;
  y.byte_offset += int64_t{1} << 60U;
  const dk_layer_args args = {sizeof(args), &x, &y};
  const dk_status status = dk_layer_forward(layer_->get(), state_->get(), &args, nullptr);
  EXPECT_TRUE(status == DK_ERROR_MEMORY || (on_gpu() && status == DK_ERROR_UNSUPPORTED))
      << dk_last_error();
  EXPECT_EQ(contents(), before);
  EXPECT_EQ(forward(), DK_OK) << dk_last_error();  // The device has kept no error.
}

TEST_P(ObjectsOutOfMemory, TheDeviceRefusesEachAllocation) {
  // A state that has yet to make its workspace.
  State unused = state_->clone();
  state_.emplace(std::move(unused));
  const std::vector<float> before = contents();
  if (GetParam() == DK_DEVICE_WEBGPU) {
    const WebGpuLimits limits("buffer_bytes=280");  // Enough for the recurrent state alone.
    const dk_state_config sizes = state_->config();
    dk_state* state = nullptr;
    EXPECT_EQ(dk_state_create(&sizes, &state), DK_ERROR_MEMORY);
    EXPECT_EQ(create_both(), DK_ERROR_MEMORY);
    EXPECT_EQ(forward(), DK_ERROR_MEMORY);
  } else {
#ifdef DK_CUDA_EMULATED
    if (!on_cuda()) GTEST_SKIP() << "the host's allocations have a test of their own";
    int granted = 0;
    for (dk_status status = DK_ERROR_MEMORY; status != DK_OK; ++granted) {
      emulator::fail_allocations_after(granted);
      status = create_both();
      emulator::fail_allocations_after(-1);
      ASSERT_TRUE(status == DK_OK || status == DK_ERROR_MEMORY) << dk_last_error();
    }
    EXPECT_GE(granted, 8);
    emulator::fail_allocations_after(0);
    EXPECT_EQ(forward(), DK_ERROR_MEMORY);
    emulator::fail_allocations_after(-1);
#else
    GTEST_SKIP() << "only WebGPU and the CUDA emulator can be told to refuse";
#endif
  }
  EXPECT_EQ(contents(), before);
  EXPECT_EQ(forward(), DK_OK) << dk_last_error();
}

DK_TEST_EACH_DEVICE(ObjectsOutOfMemory);

}  // namespace
}  // namespace dk::test
