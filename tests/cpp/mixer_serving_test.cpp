// Every kernel of the mixer and its commit, against the three ops run on each sequence alone.
#include <algorithm>
#include <cmath>
#include <vector>

#include "deltakern/runtime.h"
#include "support/mixer_server.h"
#include "support/webgpu.h"

#ifdef DK_CUDA_EMULATED
#include "faults.h"
#endif

namespace dk::test {
namespace {

using Mixer = MixerTest;
using MixerCommit = MixerTest;

void prefill_then_decode(MixerServer& server) {
  server.serve({{.slot = 2, .tokens = 11}, {.slot = 0, .tokens = 2, .fresh = true}});
  server.serve({{.slot = 0}, {.slot = 2}}, {.packed = false});
}

TEST_P(Mixer, Options) {
  for (const MixerCase& spec : std::vector<MixerCase>{
           {.dtype = DK_FLOAT64, .state_dtype = DK_FLOAT64},
           {.dtype = DK_FLOAT16, .gate_dtype = DK_FLOAT32, .conv_bias = true},
           {.dtype = DK_BFLOAT16, .state_dtype = DK_BFLOAT16, .index_dtype = DK_INT64},
           {.state_dtype = DK_BFLOAT16, .state_layout = DK_STATE_VK},
           {.state_dtype = DK_FLOAT16, .norm_weight = false},
           {.key_heads = 2, .value_heads = 4, .head_order = DK_HEADS_TILED},
           {.key_heads = 2, .value_heads = 6, .other_constants = true},
           {.per_channel = true, .decay_form = DK_DECAY_BOUNDED, .norm_gate = DK_NORM_GATE_SIGMOID},
           {.decay_form = DK_DECAY_LOG, .gate_form = DK_GATE_ACTIVATED},
           {.value_heads = 1, .gate_form = DK_GATE_TWICE_SIGMOID},
           {.width = 1, .columns = 0},
           {.width = 2, .columns = 4},
           {.key_dim = 5, .value_dim = 3, .width = 6, .columns = 7}}) {
    with_server(spec, prefill_then_decode);
  }
}

TEST_P(Mixer, Layouts) {
  for (const Layout layout : {Layout::kProjection, Layout::kOddStride, Layout::kOffByOne,
                              Layout::kChannelFirst, Layout::kReversed, Layout::kSpread}) {
    with_server({.dtype = DK_BFLOAT16, .token_layout = layout, .history_layout = layout},
                prefill_then_decode);
    with_server({.slots = 3, .pool_layout = layout}, prefill_then_decode);
  }
  for (const int64_t columns : {3, 4}) {
    with_server({.columns = columns, .slots = 3, .history_layout = Layout::kChannelFirst},
                prefill_then_decode);
  }
}

TEST_P(Mixer, HeadsOfRealModels) {
  for (MixerCase spec : std::vector<MixerCase>{
           {.key_dim = 128, .value_dim = 128, .capacity = 4},
           {.value_heads = 1, .key_dim = 128, .value_dim = 128, .per_channel = true},
           {.value_heads = 1, .key_dim = 96, .value_dim = 192}}) {
    spec.slots = 3;
    spec.dtype = DK_BFLOAT16;
    with_server(spec, [](MixerServer& server) {
      server.serve({{.slot = 1,
                     .tokens = small()     ? 9
                               : on_cuda() ? 300
                                           : 40},
                    {.slot = 2, .tokens = 3}});
      server.serve({{.slot = 1, .tokens = 2}, {.slot = 2, .tokens = 2}}, {.packed = false});
    });
  }
}

// With more heads, a relay's scan takes wider slices and leaves fewer blocks to the other ops.
TEST_P(Mixer, LongPrefillsEndAnywhereInATile) {
  if (kernel().name != "cuda_parts" && kernel().name != "cuda_hopper_relay") {
    GTEST_SKIP() << "only the rows for prefill on CUDA work in tiles of this size";
  }
  const int64_t whole = small() ? 32 : 608;
  for (const bool per_channel : {false, true}) {
    for (const int64_t heads : {1, 12, 24}) {
      if (small() && heads > 1) continue;
      const MixerCase spec = {.key_heads = (heads + 3) / 4,
                              .value_heads = heads,
                              .key_dim = 128,
                              .value_dim = heads == 12 ? 72 : 128,
                              .slots = 3,
                              .dtype = DK_BFLOAT16,
                              .per_channel = per_channel};
      with_server(spec, [&](MixerServer& server) {
        server.serve({{.slot = 2, .tokens = whole + 17},
                      {.slot = -1, .tokens = 40},
                      {.slot = 0, .tokens = 33, .fresh = true},
                      {.slot = 1, .tokens = 16}},
                     {.unused_before = 3, .unused_after = 5});
        server.serve(
            {{.slot = 0, .tokens = whole / heads + 6}, {.slot = 2, .tokens = whole / heads + 6}},
            {.packed = false});
      });
    }
  }
}

// On an H100, the number of sequences chooses between two builds. Padding makes it up cheaply.
TEST_P(Mixer, UsualHeadsAtEachBatchSize) {
  for (const int64_t count : {3, 133}) {
    for (int variant = 0; variant < (on_cuda() && !small() ? 8 : 2); ++variant) {
      const MixerCase spec = {.key_heads = 1 + variant / 4,
                              .value_heads = variant < 4 ? 2 : 6,
                              .key_dim = 128,
                              .value_dim = 128,
                              .columns = 3 + (variant + count) % 2,
                              .capacity = variant % 3 == 0 ? 6 : 0,
                              .slots = 3,
                              .dtype = DK_BFLOAT16,
                              .state_dtype = variant % 4 < 2 ? DK_FLOAT32 : DK_BFLOAT16,
                              .index_dtype = variant % 2 == 0 ? DK_INT32 : DK_INT64,
                              .per_channel = variant % 2 != count % 2,
                              .state_layout = variant % 2 == 0 ? DK_STATE_VK : DK_STATE_KV,
                              .head_order = variant < 6 ? DK_HEADS_GROUPED : DK_HEADS_TILED};
      if (!kernel().name.ends_with("_step") && (count > 3 || variant > 1)) continue;
      with_server(spec, [&](MixerServer& server) {
        Requests requests(count, {.slot = -1, .tokens = 0});
        requests[0] = {.slot = 1, .tokens = 5};
        requests[1].tokens = 1;
        server.serve(requests);
        if (spec.capacity > 0) {
          requests[0] = {.slot = 1, .tokens = 4, .rejected = 2};
        } else {
          requests[0] = {.slot = 1, .tokens = 2, .token_slots = {1, 0}};
        }
        server.serve(requests);
      });
    }
  }
}

TEST_P(Mixer, OffsetsPast32Bits) {
  constexpr int64_t kHidden = int64_t{1}
                              << 22;  // Slots of 768 elements: 12 GiB, and 4 GiB of histories
  if (small() || !can_hold(kernel().device, size_t{20} << 30U)) GTEST_SKIP() << "it needs 20 GiB";
  MixerServer server({.slots = 2}, kernel());
  server.frame({{.slot = 1, .tokens = 9}, {.slot = 0}});
  MixerCall far = server.call;
  far.pools.state.hidden = far.pools.conv_state.hidden = kHidden;
  far.read_slots = Tensor::of(DK_INT32, {kHidden + 1, kHidden});
  const MixerOutcome outcome = far.run(kernel());
  if (outcome.status == DK_ERROR_UNSUPPORTED) return;
  count_as_checked();
  server.run_framed();
  EXPECT_EQ(bit_difference(outcome.y, server.call.y), "");
  EXPECT_EQ(bit_difference(outcome.pools.state, server.call.pools.state), "");
  EXPECT_EQ(bit_difference(outcome.pools.conv_state, server.call.pools.conv_state), "");
}

TEST_P(Mixer, WithoutStatesOrSlots) {
  const Requests rows = {{.slot = 0, .tokens = 9}, {.slot = 1, .tokens = 9}};
  for (const int64_t slots : {0, 2}) {
    with_servers({.slots = slots}, [&](MixerServer& server) {
      server.serve(rows, {.packed = false, .indexed = false});
      server.serve(rows, {.indexed = false, .unused_before = 2, .unused_after = 1});
      server.serve({{.slot = 0}, {.slot = 1}}, {.packed = false, .indexed = false});
    });
  }
}

TEST_P(Mixer, PrefillDecodeEmptyAndPaddingRowsTogether) {
  with_servers({.slots = 8, .first_valid_slot = 1}, [](MixerServer& server) {
    server.call.pools.state.fill(0, 3, 4, NAN);
    server.call.pools.conv_state.fill(0, 3, 4, NAN);
    server.call.in_graph = on_cuda();
    server.serve({{.slot = 0, .tokens = 6},
                  {.slot = 3, .tokens = small() ? 20 : 150, .fresh = true},
                  {.slot = 1, .write = 2},
                  {.slot = 1, .tokens = 0, .write = 4},
                  {.slot = -1},
                  {.slot = 5, .tokens = 7, .write = -1},
                  {.slot = 6, .tokens = 0, .fresh = true},
                  {.slot = 7}},
                 {.unused_before = 1, .unused_after = 2});
  });
}

TEST_P(Mixer, NoSequencesOrNoTokens) {
  with_server({}, [](MixerServer& server) {
    server.serve({}, {.unused_after = 9});
    server.serve({}, {.packed = false});
    server.serve({{.slot = 1, .tokens = 0, .write = 2}}, {.packed = false});
  });
}

TEST_P(Mixer, DraftsAreTakenBack) {
  with_servers({.capacity = 6}, [](MixerServer& server) {
    server.serve({{.slot = 1, .tokens = 4}, {.slot = 2, .tokens = 4}}, {.packed = false});
    server.serve({{.slot = 1, .tokens = 4, .rejected = 3}, {.slot = 2, .tokens = 4}});
    server.serve(
        {{.slot = 1, .tokens = 6, .rejected = 4}, {.slot = 2, .tokens = 15, .rejected = 1}});
    server.serve({{.slot = 1, .write = 3, .rejected = 2}, {.slot = 1, .tokens = 9, .write = 4}});
  });
}

TEST_P(Mixer, AJournalDefersTheStatesUntilItIsFull) {
  with_servers({.capacity = 3, .slots = 1}, [](MixerServer& server) {
    for (int step = 0; step < 7; ++step) {
      const Tensor before = server.call.pools.state;
      server.serve({{}}, {.packed = false, .indexed = false});
      EXPECT_EQ(bit_difference(server.call.pools.state, before).empty(), step != 3 && step != 6);
    }
  });
}

TEST_P(Mixer, APrefillStartsFromTheJournalInEitherLayout) {
  for (const dk_state_layout layout : {DK_STATE_KV, DK_STATE_VK}) {
    const MixerCase spec = {
        .key_dim = 12, .value_dim = 20, .capacity = 3, .per_channel = true, .state_layout = layout};
    with_server(spec, [](MixerServer& server) {
      server.serve({{.slot = 1, .tokens = 3}});
      server.serve({{.slot = 1, .tokens = 10, .rejected = 1}});
    });
  }
}

TEST_P(Mixer, AStateForEachToken) {
  with_servers({.slots = 8}, [](MixerServer& server) {
    server.serve({{.slot = 0, .tokens = 5, .token_slots = {0, 1, -1, 2, 3}},
                  {.slot = 4, .tokens = 12, .token_slots = {5}},
                  {.slot = 6, .tokens = 1, .token_slots = {7}}});
    server.serve({{.slot = 1, .tokens = 3, .token_slots = {0, 1, 2}}}, {.packed = false});
  });
}

TEST_P(Mixer, Checkpoints) {
  const int64_t length = small() ? 19 : 200;
  for (const bool own_pools : {false, true}) {
    const MixerCase spec = {
        .capacity = own_pools ? 2 : 0, .slots = 8, .own_checkpoint_pools = own_pools};
    with_servers(spec, [&](MixerServer& server) {
      server.serve({{.slot = 0, .tokens = 2}});
      server.serve({{.slot = 0,
                     .tokens = length,
                     .checkpoint_positions = {0, 2, length - 7, length},
                     .checkpoint_slots = {3, 4, 5, 6}},
                    {.slot = 1, .tokens = 7},
                    {.slot = 2, .checkpoint_positions = {1}, .checkpoint_slots = {7}}});
      server.serve({{.slot = 5, .tokens = 6, .checkpoint_positions = {4}, .checkpoint_slots = {1}},
                    {.slot = 6, .tokens = 6, .checkpoint_positions = {5}, .checkpoint_slots = {2}}},
                   {.packed = false});
    });
  }
}

// A WebGPU launch takes a span of each sequence.
TEST_P(Mixer, CheckpointsAroundSpanEdges) {
  if (kernel().backend != "webgpu") GTEST_SKIP() << "only WebGPU kernels have spans";
  const int64_t span = webgpu_info().kind == DK_WEBGPU_SOFTWARE ? 128 : 1024;
  with_server({.capacity = 2, .slots = 8, .own_checkpoint_pools = true}, [&](MixerServer& server) {
    server.serve({{.slot = 0, .tokens = 2}});
    server.serve({{.slot = 1},
                  {.slot = 0,
                   .tokens = 2 * span,
                   .rejected = 1,
                   .checkpoint_positions = {span - 1, span, span, span + 1, 2 * span},
                   .checkpoint_slots = {3, 4, 5, 6, 7}},
                  {.slot = 2, .tokens = span + 1},
                  {.slot = 3, .tokens = 2},
                  {.slot = 4, .tokens = 0}});
  });
}

TEST_P(Mixer, ExtremeGatesAndZeroKeys) {
  with_servers({.capacity = 4}, [](MixerServer& server) {
    for (const int64_t tokens : {4, 4, 12}) {
      server.frame({{.slot = 1, .tokens = tokens}});
      server.call.a_log.fill(100);
      server.call.g.fill(-200);
      server.call.g.fill(1, 1, 2, 200);
      server.call.beta.fill(1, 2, 3, -200);
      server.call.conv_weight.fill(0, 16, 32, tokens == 12 ? 0 : 1e-4);
      server.run_framed();
    }
  });
}

TEST_P(Mixer, InvariantCallsDoNotDependOnSplitsOrNeighbours) {
  for (const int64_t capacity : {0, 70}) {
    with_server({.capacity = capacity, .flags = DK_CALL_INVARIANT}, [](MixerServer& server) {
      server.frame({{.slot = 1, .tokens = 66}, {.slot = 2, .tokens = 3}});
      MixerCall part = server.call;
      const MixerCall whole = server.call;
      server.run_framed();
      part.cu_seqlens = Tensor();
      part.read_slots = Tensor::of(DK_INT32, {1});
      for (const auto& [begin, end] : {std::pair{0, 64}, std::pair{64, 66}}) {
        for (const auto tensor : std::initializer_list<Tensor MixerCall::*>{
                 &MixerCall::qkv, &MixerCall::z, &MixerCall::g, &MixerCall::beta, &MixerCall::y}) {
          part.*tensor = (whole.*tensor).slice(1, begin, end);
        }
        const MixerOutcome outcome = part.run(kernel());
        if (server.taken() == 0) return;
        EXPECT_EQ(bit_difference(outcome.y, server.call.y.slice(1, begin, end)), "");
        static_cast<MixerMemory&>(part) = outcome;
      }
    });
  }
}

// The host refuses each. A GPU sets the flag, and leaves out the sequence, or that one copy.
TEST_P(Mixer, FaultyIndices) {
  struct Fault {
    Request request;
    int64_t capacity;
    int32_t flag;
    bool skips_sequence;
  };
  for (const int64_t tokens : {2, 12}) {
    for (Fault fault : std::vector<Fault>{
             {{.slot = 6}, 0, DK_FLAG_BAD_SLOT, true},
             {{.slot = 1, .write = 6}, 0, DK_FLAG_BAD_SLOT, true},
             {{.slot = 1, .rejected = 1}, 4, DK_FLAG_BAD_LENGTHS, true},
             {{.slot = 1, .rejected = -1}, 4, DK_FLAG_BAD_LENGTHS, true},
             {{.slot = 5}, 4, DK_FLAG_BAD_LENGTHS, true},  // Its journal is NaN.
             {{.slot = 1, .token_slots = Integers(tokens, 6)}, 0, DK_FLAG_BAD_SLOT, false},
             {{.slot = 1, .checkpoint_positions = {13}, .checkpoint_slots = {2}},
              0,
              DK_FLAG_BAD_LENGTHS,
              false},
             {{.slot = 1, .checkpoint_positions = {1}, .checkpoint_slots = {6}},
              0,
              DK_FLAG_BAD_SLOT,
              false}}) {
      MixerServer server(fitted({.capacity = fault.capacity}), kernel());
      fault.request.tokens = tokens;
      server.frame({fault.request});
      if (server.call.journal) server.call.journal.fill(0, 5, 6, NAN);
      const MixerOutcome outcome = server.call.run(kernel());
      if (outcome.status == DK_ERROR_UNSUPPORTED) continue;
      count_as_checked();
      EXPECT_EQ(outcome.status, on_gpu() ? DK_OK : DK_ERROR_VALUE) << outcome.message;
      EXPECT_EQ(outcome.error_flag, on_gpu() ? fault.flag : 0);
      EXPECT_EQ(outcome.stray_writes, "");
      EXPECT_EQ(bit_difference(outcome.journal, server.call.journal), "");
      const int64_t first_kept = on_gpu() && !fault.skips_sequence ? 2 : 0;
      for (const auto pool : {&MixerStates::state, &MixerStates::conv_state}) {
        EXPECT_EQ(bit_difference((outcome.pools.*pool).slice(0, first_kept, 6),
                                 (server.call.pools.*pool).slice(0, first_kept, 6)),
                  "");
      }
      if (on_cuda()) {
        EXPECT_EQ(std::ranges::count(outcome.y.values, 0.0) == outcome.y.size(),
                  fault.skips_sequence);
      }
    }
  }
}

#ifdef DK_CUDA_EMULATED
TEST(MixerLaunches, AFailureOfAnyOneChangesNoState) {
  MixerServer server({.capacity = 4}, {"mixer", "cuda_parts", "cuda", "", {DK_DEVICE_CUDA}});
  server.serve({{.slot = 0, .tokens = 3}});
  server.frame({{.slot = 0, .tokens = 9, .rejected = 1}, {.slot = 1}});
  int failures = 0;
  for (;; ++failures) {
    emulator::fail_launches_after(failures);
    const MixerOutcome outcome = server.call.run({"mixer", "", "cuda", "", {DK_DEVICE_CUDA}});
    emulator::fail_launches_after(-1);
    dk_reset_fallbacks();
    if (outcome.status == DK_OK) break;
    ASSERT_EQ(outcome.status, DK_ERROR_LAUNCH) << outcome.message;
    EXPECT_EQ(bit_difference(outcome.pools.state, server.call.pools.state), "");
    EXPECT_EQ(bit_difference(outcome.pools.conv_state, server.call.pools.conv_state), "");
    EXPECT_EQ(bit_difference(outcome.journal, server.call.journal), "");
  }
  EXPECT_GE(failures, 5);
  server.run_framed();
}
#endif

TEST_P(MixerCommit, LeavesStatesThatStandAlone) {
  with_servers(
      {.key_heads = 2, .value_heads = 4, .capacity = 5, .head_order = DK_HEADS_TILED},
      [](MixerServer& server) {
        server.serve(
            {{.slot = 0, .tokens = 5}, {.slot = 1, .tokens = 2}, {.slot = 2, .tokens = 3}});
        server.commit({{.slot = 0, .rejected = 1}, {.slot = -1}, {.slot = 1, .write = 3}});
        server.serve({{.slot = 0}, {.slot = 1, .rejected = 2}, {.slot = 3}});
        server.commit(
            {{.slot = 0}, {.slot = 1}, {.slot = 2}, {.slot = 3}, {.slot = 4}, {.slot = 5}},
            {.packed = false, .indexed = false});
      });
}

DK_TEST_EACH_KERNEL(Mixer, "mixer");
DK_TEST_EACH_KERNEL(MixerCommit, "mixer_commit");

}  // namespace
}  // namespace dk::test
