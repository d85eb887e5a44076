// The mixer at the extreme values, sizes and faults that the tests of its three ops put them to.
#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "support/delta_rule_case.h"
#include "support/mixer_server.h"

namespace dk::test {
namespace {

constexpr Tensor MixerCall::*kTokenInputs[] = {&MixerCall::qkv, &MixerCall::z, &MixerCall::g,
                                               &MixerCall::beta};

// The call with these indices of its batch (axis 0) or token (axis 1) axis.
MixerCall take(MixerCall call, int axis, const Integers& indices) {
  for (const auto input : kTokenInputs) call.*input = (call.*input).take(axis, indices);
  call.y = call.y.take(axis, indices);
  return call;
}

Integers cycle(int64_t count, int64_t period, int64_t first = 0) {
  Integers indices(count);
  for (int64_t i = 0; i < count; ++i) indices[i] = first + i % period;
  return indices;
}

class MixerHardCases : public MixerTest {
 protected:
  // Nothing if the kernel refuses the call.
  std::optional<MixerOutcome> attempt(const MixerCall& call) {
    MixerOutcome outcome = call.run(kernel());
    if (outcome.status == DK_ERROR_UNSUPPORTED) return std::nullopt;
    count_as_checked();
    EXPECT_EQ(outcome.status, DK_OK) << outcome.message;
    EXPECT_EQ(outcome.error_flag, 0);
    EXPECT_EQ(outcome.stray_writes, "");
    return outcome;
  }

  // Much quicker than a server's check, but y is rounded as the call's is.
  static MixerOutcome by_reference(const MixerCall& call) {
    return call.run({"mixer", "reference", "reference"});
  }

  static void expect_as_reference(const MixerOutcome& outcome, const MixerCall& call) {
    const MixerOutcome expected = by_reference(call);
    const double limit = error_limit(call.spec.dtype);
    EXPECT_LE(relative_error(outcome.y, expected.y), limit) << call.spec.describe();
    EXPECT_LE(relative_error(outcome.pools.state, expected.pools.state), limit)
        << call.spec.describe();
  }

  // Tensor cores and the Hopper step need 16 bits. Elsewhere float32 is the sharper test.
  [[nodiscard]] std::vector<dk_dtype> dtypes() const {
    if (kernel().name == "cuda_parts") return {DK_FLOAT32, DK_BFLOAT16};
    return {fitted({}).dtype};
  }

  // A sequence for a step kernel, one for the journal, and one of more than a chunk.
  static Integers lengths() { return {1, 4, small() ? 12 : 70}; }
};

TEST_P(MixerHardCases, OneKeyRepeatedWithoutDecay) {
  constexpr double kBetas[] = {1, 0.835, 1.9};
  for (const dk_dtype dtype : dtypes()) {
    const int64_t size = dtype == DK_BFLOAT16 && !small() ? 128 : 8;
    MixerServer server(fitted({.value_heads = 3,
                               .key_dim = size,
                               .value_dim = size,
                               .slots = 1,
                               .dtype = dtype,
                               .decay_form = DK_DECAY_LOG,
                               .gate_form = DK_GATE_ACTIVATED}),
                       kernel());
    MixerCall& call = server.call;
    const int64_t channels = call.spec.channels();
    const int64_t keys = call.spec.key_dim;
    call.conv_weight.generate([](int64_t i) { return i % 4 == 3 ? 1.0 : 0.0; });
    for (const int64_t tokens : {4, 64, 16384}) {
      if (tokens > 64 && (small() || kernel().name.ends_with("_step"))) continue;
      server.frame({{.tokens = tokens, .fresh = true}});
      const std::vector<double> drawn = call.qkv.values;
      call.qkv.generate(
          [&](int64_t i) { return drawn[i % channels < 2 * keys ? i % channels % keys : i]; });
      call.g.fill(0);
      call.beta.generate([&](int64_t i) { return kBetas[i % 3]; });
      const std::optional<MixerOutcome> outcome = attempt(call);
      if (!outcome) continue;
      const Tensor expected = by_reference(call).y;
      for (int64_t head = 0; head < 3; ++head) {
        EXPECT_LE(relative_error(outcome->y.take(2, {head}), expected.take(2, {head})),
                  repeated_key_factor(dtype, kBetas[head]) * error_limit(dtype))
            << "beta " << kBetas[head] << ", " << tokens << " tokens of " << call.spec.describe();
      }
    }
  }
}

// A journal stores each token's decay, so the calls that follow must be right too.
TEST_P(MixerHardCases, DecayHasNoLowerBound) {
  using Decays = std::vector<double>;
  with_servers({.capacity = 4, .slots = 1, .decay_form = DK_DECAY_LOG}, [](MixerServer& server) {
    for (const Decays& decays : {Decays{-30}, Decays{-1000}, Decays{0, -30, -1000}}) {
      for (const int64_t tokens : lengths()) {
        server.frame({{.tokens = tokens}});
        server.call.g.generate([&](int64_t i) { return decays[i % decays.size()]; });
        server.run_framed();
      }
    }
  });
}

TEST_P(MixerHardCases, InfiniteDecayClearsTheState) {
  for (const int64_t capacity : {0, 4}) {
    const MixerCase spec = {.capacity = capacity, .slots = 1, .decay_form = DK_DECAY_LOG};
    with_servers(spec, [&](MixerServer& server) {
      for (const int64_t tokens : lengths()) {
        server.frame({{.tokens = tokens}});
        server.call.g.fill(1, tokens / 2, tokens / 2 + 1, -INFINITY);
        server.run_framed();
        // The states were just checked. One token's q can magnify their error, so the step is
        // judged from what it reads.
        server.frame({{}});
        if (const auto step = attempt(server.call)) expect_as_reference(*step, server.call);
      }
    });
  }
}

// Here the rule's output fits float16, and the state does not.
TEST_P(MixerHardCases, StateBeyondTheRangeOfFloat16) {
  for (const int64_t tokens : lengths()) {
    MixerServer server(
        {.key_dim = 64, .value_dim = 32, .capacity = 4, .slots = 1, .dtype = DK_FLOAT16}, kernel());
    server.call.pools.state.scale(1e6);
    server.frame({{.tokens = tokens}});
    if (const auto outcome = attempt(server.call)) expect_as_reference(*outcome, server.call);
  }
}

TEST_P(MixerHardCases, TwelveHeads) {
  if (small() && kernel().name == "cuda_hopper_step") GTEST_SKIP() << "too large to emulate";
  for (const int64_t key_heads : {3, 12}) {
    with_server({key_heads, 12, 8, 8, 4, 3, 0, 1}, [](MixerServer& server) {
      for (const int64_t tokens : {9, 1}) server.serve({{.tokens = tokens}});
    });
  }
}

TEST_P(MixerHardCases, OneLongAmongHundredsOfShortOnes) {
  Requests requests(small() ? 12 : 300);
  for (int64_t n = 0; n < std::ssize(requests); ++n) requests[n] = {.slot = n, .tokens = 1 + n % 3};
  requests[7].tokens = small() ? 70 : 1000;
  for (const dk_dtype dtype : dtypes()) {
    MixerServer server(
        fitted({.key_dim = 8, .value_dim = 8, .slots = std::ssize(requests), .dtype = dtype}),
        kernel());
    server.frame(requests);
    if (attempt(server.call)) server.run_framed();
  }
}

// Seven different sequences repeat, and only the last stores its states.
TEST_P(MixerHardCases, LargeNumberOfSequencesAndHeads) {
  if (small()) GTEST_SKIP() << "too large for an emulator or a sanitizer";
  constexpr int64_t kDistinct = 7;
  // The host has no grid.
  for (const auto& [count, heads] : {std::pair{on_gpu() ? 2048 : 64, 32},  //
                                     std::pair{on_gpu() ? 65540 : 500, 1}}) {
    const MixerCase spec = fitted({(heads + 1) / 2, heads, 4, 4, 4, 3, 0, kDistinct + 1});
    MixerServer server(spec, kernel());
    Requests requests(kDistinct, {.write = -1});
    for (int64_t n = 0; n < kDistinct; ++n) requests[n].slot = n;
    requests[(count - 1) % kDistinct].write = kDistinct;
    server.frame(requests, {.packed = false});
    const MixerOutcome expected = by_reference(server.call);

    MixerCall call = take(server.call, 0, cycle(count, kDistinct));
    Integers writes(count, -1);
    writes.back() = kDistinct;
    call.read_slots = Tensor::of(DK_INT32, cycle(count, kDistinct));
    call.write_slots = Tensor::of(DK_INT32, writes);
    const std::optional<MixerOutcome> outcome = attempt(call);
    if (!outcome) continue;
    const double limit = error_limit(spec.dtype);
    for (const int64_t first : {0, (count - 8) / 7 * 7}) {
      EXPECT_LE(relative_error(outcome->y.slice(0, first, first + kDistinct), expected.y), limit);
    }
    EXPECT_LE(relative_error(outcome->y, expected.y.take(0, cycle(count, kDistinct))), limit);
    EXPECT_LE(relative_error(outcome->pools.state, expected.pools.state), limit);
    EXPECT_EQ(bit_difference(outcome->pools.conv_state, expected.pools.conv_state), "");
  }
}

TEST_P(MixerHardCases, EachTokenTensorInTurnSpansNineGigabytes) {
  const bool refuses = kernel().backend == "webgpu";
  if (!refuses && !can_hold(kernel().device, size_t{12} << 30U)) GTEST_SKIP() << "it needs 12 GiB";
  KernelRow row = kernel();
  if (refuses) row.device = {};  // No buffer is that large, so these are host tensors.
  MixerServer server(fitted({.slots = 1}), kernel());
  server.frame({{.tokens = 4}});
  const std::optional<MixerOutcome> near = attempt(server.call);
  for (int which = 0; near && which < 5; ++which) {
    MixerCall call = server.call;
    Tensor& tensor = which < 4 ? call.*kTokenInputs[which] : call.y;
    tensor.strides[1] = int64_t{3} << (tensor.dtype == DK_FLOAT32 ? 28U : 29U);
    const MixerOutcome far = call.run(row);
    if (!refuses && far.status == DK_ERROR_UNSUPPORTED) continue;
    EXPECT_EQ(far.status, refuses ? DK_ERROR_UNSUPPORTED : DK_OK) << far.message;
    EXPECT_EQ(far.message.find("BindingSize") != std::string::npos, refuses) << far.message;
    if (kernel().name ==
        "cuda_parts") {  // Such strides give its ops other kernels, and other bits.
      expect_as_reference(far, server.call);
      continue;
    }
    EXPECT_EQ(bit_difference(far.y, refuses ? call.y : near->y), "") << "tensor " << which;
    EXPECT_EQ(bit_difference(far.pools.state, (refuses ? call.pools : near->pools).state), "");
  }
}

TEST_P(MixerHardCases, PackedNeighboursDoNotLeak) {
  for (const dk_dtype dtype : dtypes()) {
    for (const auto& [first, second] : {std::pair{3, 5}, {1, 1}, {3, 4}, {70, 66}}) {
      if (small() && first > 64) continue;
      MixerServer server(fitted({.capacity = second == 4 ? 4 : 0, .slots = 2, .dtype = dtype}),
                         kernel());
      server.frame({{.slot = 0, .tokens = first}, {.slot = 1, .tokens = second}});
      const std::optional<MixerOutcome> clean = attempt(server.call);
      if (!clean) continue;
      const int64_t edges[] = {0, first, first + second};
      for (const auto& [spoilt, value] : {std::pair{0, 0.0F}, {0, NAN}, {1, NAN}}) {
        SCOPED_TRACE(concat("sequence ", spoilt, " of ", first, " and ", second, " at ", value));
        MixerCall call = server.call;
        for (const auto input : kTokenInputs) {
          (call.*input).fill(1, edges[spoilt], edges[spoilt + 1], value);
        }
        call.pools.state.fill(0, spoilt, spoilt + 1, value);
        call.pools.conv_state.fill(0, spoilt, spoilt + 1, value);
        const MixerOutcome outcome = call.run(kernel());
        const int other = 1 - spoilt;
        const Integers rows = cycle(edges[other + 1] - edges[other], INT64_MAX, edges[other]);
        EXPECT_EQ(bit_difference(outcome.y.take(1, rows), clean->y.take(1, rows)), "");
        EXPECT_EQ(bit_difference(outcome.pools.slot(other).state, clean->pools.slot(other).state),
                  "");
      }
    }
  }
}

TEST_P(MixerHardCases, BadLengthsAreReported) {
  for (const Integers& boundaries :
       {Integers{0, 5, 3, 8}, Integers{0, 4, 4, 9}, Integers{-2, 4, 6, 8}, Integers{8, 4, 2, 0},
        Integers{0, int64_t{1} << 40U, 8, 8}}) {
    MixerServer server(fitted({.capacity = boundaries[0] == 0 ? 0 : 2, .slots = 3}), kernel());
    server.frame({{.slot = 0, .tokens = 3}, {.slot = 1, .tokens = 3}, {.slot = 2, .tokens = 2}});
    server.call.cu_seqlens = Tensor::of(DK_INT64, boundaries);
    const MixerOutcome outcome = server.call.run(kernel());
    if (outcome.status == DK_ERROR_UNSUPPORTED) continue;
    count_as_checked();
    SCOPED_TRACE(text_of(boundaries));
    EXPECT_EQ(outcome.status, on_gpu() ? DK_OK : DK_ERROR_VALUE) << outcome.message;
    EXPECT_EQ(outcome.error_flag, on_gpu() ? DK_FLAG_BAD_LENGTHS : 0);
    EXPECT_EQ(outcome.stray_writes, "");
    if (on_gpu()) continue;
    EXPECT_EQ(bit_difference(outcome.pools.state, server.call.pools.state), "");
  }
}

// The kernels that go token by token may be split anywhere.
TEST_P(MixerHardCases, InvariantToSplitsAndLaterTokens) {
  MixerServer server(fitted({.slots = 1, .flags = DK_CALL_INVARIANT}), kernel());
  const int64_t tokens = kernel().name.ends_with("_step") ? 4 : 72;
  server.frame({{.tokens = tokens}}, {.packed = false});
  const std::optional<MixerOutcome> whole = attempt(server.call);
  if (!whole) return;
  const int64_t kept = tokens / 2 + 1;
  MixerCall changed = server.call;
  for (const auto input : kTokenInputs) (changed.*input).fill(1, kept, tokens, 100);
  EXPECT_EQ(bit_difference(changed.run(kernel()).y.slice(1, 0, kept), whole->y.slice(1, 0, kept)),
            "");

  const int64_t split = kernel().name == "cuda_parts" ? 64 : kept;
  MixerCall rest = take(server.call, 1, cycle(tokens - split, tokens, split));
  rest.pools = take(server.call, 1, cycle(split, tokens)).run(kernel()).pools;
  const MixerOutcome joined = rest.run(kernel());
  EXPECT_EQ(bit_difference(joined.y, whole->y.slice(1, split, tokens)), "");
  EXPECT_EQ(bit_difference(joined.pools.state, whole->pools.state), "");
}

DK_TEST_EACH_KERNEL(MixerHardCases, "mixer");

}  // namespace
}  // namespace dk::test
