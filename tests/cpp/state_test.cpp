// The state object, against the float64 references of the ops that it runs.
#include "deltakern/state.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "support/devices.h"
#include "support/mixer_case.h"

namespace dk::test {
namespace {

using deltakern::make;
using deltakern::State;

class StateObject : public DeviceTest {
 protected:
  static dk_state_config config_of(const MixerCase& spec, dk_device where = device()) {
    return {
        sizeof(dk_state_config), spec.slots, spec.key_heads, spec.value_heads, spec.key_dim,
        spec.value_dim,          spec.width, where,          spec.dtype,       spec.state_layout};
  }

  // A state that holds the call's pools, at offset 7.
  State state_of(const MixerCall& call) {
    State state(config_of(call.spec));
    state.import_from(*view(call.pools.state), *view(call.pools.conv_state), 7);
    return state;
  }

  MixerStates contents(const State& state) {
    const auto blank = [&](const dk_tensor& own) -> PlacedTensor& {
      return place(Tensor(DK_FLOAT64, {own.shape, own.shape + own.ndim}, NAN), {});
    };
    PlacedTensor& recurrent = blank(state.recurrent());
    PlacedTensor& history = blank(state.history());
    state.export_to(*recurrent.descriptor(), *history.descriptor());
    return {recurrent.download(), history.download()};
  }

  void expect_holds(const State& state, const MixerStates& expected, int64_t offset) {
    const MixerStates actual = contents(state);
    EXPECT_EQ(bit_difference(actual.state, expected.state), "");
    EXPECT_EQ(bit_difference(actual.conv_state, expected.conv_state), "");
    EXPECT_EQ(state.offset(), offset);
  }

  dk_mixer_args args_of(const MixerCall& call, const PlacedTensor& y) {
    return {.struct_size = sizeof(dk_mixer_args),
            .qkv = view(call.qkv),
            .z = view(call.z),
            .g = view(call.g),
            .beta = view(call.beta),
            .conv_weight = view(call.conv_weight),
            .a_log = view(call.a_log),
            .dt_bias = view(call.dt_bias),
            .norm_weight = view(call.norm_weight),
            .y = y.descriptor(),
            .decay_form = call.spec.decay_form,
            .gate_form = call.spec.gate_form};
  }

  // Advances `rows`, the float64 states of each sequence, and returns y.
  static Tensor expected_y(const MixerCall& call, std::vector<MixerStates>& rows) {
    Tensor y(DK_FLOAT64, call.y.shape);
    auto out = y.values.begin();
    for (int64_t token = 0; token < y.shape[0] * y.shape[1]; ++token) {
      out = std::ranges::copy(call.by_parts(token, rows[token / y.shape[1]]), out).out;
    }
    return y;
  }

  static std::vector<MixerStates> rows_of(const MixerStates& states) {
    std::vector<MixerStates> rows(states.state.shape[0]);
    for (size_t row = 0; row < rows.size(); ++row) rows[row] = states.slot(row);
    return rows;
  }

  Random random_{1};
};

TEST_P(StateObject, StartsAndResetsToZeros) {
  const MixerCall call({.slots = 2, .dtype = DK_BFLOAT16, .state_layout = DK_STATE_VK}, random_);
  const MixerStates zeros = {Tensor(DK_FLOAT64, {2, 2, 24, 16}), Tensor(DK_FLOAT64, {2, 80, 3})};
  expect_holds(State(config_of(call.spec)), zeros, 0);
  State state = state_of(call);
  expect_holds(state, call.pools, 7);
  state.reset();
  expect_holds(state, zeros, 0);
  EXPECT_EQ(state.recurrent().dtype, DK_FLOAT32);
  EXPECT_EQ(state.history().dtype, DK_BFLOAT16);
  EXPECT_EQ(state.config().value_dim, 24);
  EXPECT_EQ(state.config().device.type, device().type);
}

TEST_P(StateObject, AnyMixOfStepsSnapshotsAndResetsEqualsTheReference) {
  const MixerCase cases[] = {
      {.slots = 2},
      {.key_heads = 2,
       .value_dim = 8,
       .slots = 1,
       .dtype = DK_BFLOAT16,
       .state_layout = DK_STATE_VK},
      {.key_dim = 5, .value_dim = 3, .width = 1, .columns = 0, .slots = 3, .per_channel = true}};
  for (const MixerCase& spec : cases) {
    SCOPED_TRACE(spec.describe());
    MixerCall call(spec, random_);
    State state = state_of(call);
    State snapshot = state.clone();
    const auto zeros = rows_of(contents(State(config_of(spec))));
    auto rows = rows_of(contents(state));
    auto saved_rows = rows;
    int64_t offset = 7;
    int64_t saved_offset = offset;
    for (int step = 0; step < 10; ++step) {
      const int64_t tokens = step == 0 ? 20 : random_.pick<int64_t>({0, 1, 1, 3});
      call.draw_tokens(spec.slots, tokens, random_);
      PlacedTensor& y = place(call.y);
      state.mix(args_of(call, y));
      expect_close(y.download(), expected_y(call, rows), error_limit(spec.dtype));
      EXPECT_EQ(state.offset(), offset += tokens);
      if (step % 4 == 1) snapshot.restore(state), saved_rows = rows, saved_offset = offset;
      if (step % 4 == 3) state.restore(snapshot), rows = saved_rows, offset = saved_offset;
      if (step == 6) state.reset(), rows = zeros, offset = 0;
    }
    const auto actual = rows_of(contents(state));
    for (size_t row = 0; row < rows.size(); ++row) {
      expect_close(actual[row].state, rows[row].state, error_limit(spec.dtype));
      EXPECT_EQ(bit_difference(actual[row].conv_state, rows[row].conv_state), "");
    }
  }
}

TEST_P(StateObject, ConvolveAndExecuteEachAdvanceTheirOwnPart) {
  MixerCall call({.slots = 1, .state_layout = DK_STATE_VK}, random_);
  State state = state_of(call);
  MixerStates expected = contents(state);
  int64_t offset = 7;
  for (const int64_t tokens : {5, 1}) {
    call.draw_tokens(1, tokens, random_);
    PlacedTensor& mixed = place(call.qkv);
    state.convolve({.struct_size = sizeof(dk_causal_conv_args),
                    .x = view(call.qkv),
                    .weight = view(call.conv_weight),
                    .y = mixed.descriptor(),
                    .activation = DK_ACTIVATION_SILU});
    EXPECT_EQ(state.offset(), offset);

    const auto heads = [&](int64_t first, int64_t count, int64_t size) {
      dk_tensor part = deltakern::tensor(mixed.descriptor()->data, DK_FLOAT32,
                                         {1, tokens, count, size}, device(), {0, 80, size, 1});
      part.byte_offset = 4 * first;
      return part;
    };
    const dk_tensor q = heads(0, 1, 16);
    const dk_tensor k = heads(16, 1, 16);
    const dk_tensor v = heads(32, 2, 24);
    PlacedTensor& y = place(call.y);
    state.execute({.struct_size = sizeof(dk_delta_rule_args),
                   .q = &q,
                   .k = &k,
                   .v = &v,
                   .g = view(call.g),
                   .beta = view(call.beta),
                   .a_log = view(call.a_log),
                   .dt_bias = view(call.dt_bias),
                   .o = y.descriptor(),
                   .decay_form = DK_DECAY_SOFTPLUS,
                   .gate_form = DK_GATE_SIGMOID,
                   .normalize_qk = 1});
    EXPECT_EQ(state.offset(), offset += tokens);
    deltakern::run(dk_gated_norm_args{.struct_size = sizeof(dk_gated_norm_args),
                                      .x = y.descriptor(),
                                      .z = view(call.z),
                                      .weight = view(call.norm_weight),
                                      .y = y.descriptor()});

    std::vector rows = {expected};
    expect_close(y.download(), expected_y(call, rows), error_limit(DK_FLOAT32));
    expected = rows[0];
    expect_close(contents(state).state, expected.state, error_limit(DK_FLOAT32));
    EXPECT_EQ(bit_difference(contents(state).conv_state, expected.conv_state), "");
  }
}

TEST_P(StateObject, MovesBetweenDevicesLayoutsAndDtypes) {
  MixerCall call({.slots = 2, .dtype = DK_BFLOAT16}, random_);
  State on_host(config_of(call.spec, {}));
  on_host.restore(state_of(call));
  State back(config_of(call.spec));
  back.restore(on_host);
  back.restore(back);
  expect_holds(back, call.pools, 7);

  for (const Layout layout : {Layout::kChannelFirst, Layout::kReversed, Layout::kSpread}) {
    MixerStates wide = {call.pools.state.as(DK_FLOAT64), call.pools.conv_state.as(DK_FLOAT32)};
    wide.state.lay_out(layout);
    wide.conv_state.lay_out(layout);
    State state(config_of(call.spec));
    state.import_from(*view(wide.state, {}), *view(wide.conv_state, {}), 3);
    expect_holds(state, call.pools, 3);

    wide.conv_state.fill(NAN);
    PlacedTensor& history = place(wide.conv_state, {});
    state.export_to(*view(wide.state, {}), *history.descriptor());
    EXPECT_EQ(bit_difference(history.download(), call.pools.conv_state), "");
    EXPECT_FALSE(history.has_stray_writes());
  }
}

TEST_P(StateObject, ARefusedCallChangesNothing) {
  MixerCall call({.slots = 2}, random_);
  State state = state_of(call);
  call.draw_tokens(2, 3, random_);
  const dk_mixer_args good = args_of(call, place(call.y));
  const auto refuses = [&](dk_status status, const char* text, auto change) {
    dk_mixer_args args = good;
    change(args);
    expect_refusal(status, text, [&] { state.mix(args); });
  };
  using Args = dk_mixer_args;
  refuses(DK_ERROR_VALUE, "state: expected none", [](Args& args) { args.state = args.z; });
  refuses(DK_ERROR_VALUE, "journal: expected none", [](Args& args) { args.journal = args.z; });
  refuses(DK_ERROR_VALUE, "cu_seqlens: expected none",
          [](Args& args) { args.cu_seqlens = args.g; });
  refuses(DK_ERROR_VALUE, "key_heads: expected 0 or", [](Args& args) { args.key_heads = 2; });
  refuses(DK_ERROR_VALUE, "state_layout: ", [](Args& args) { args.state_layout = DK_STATE_VK; });
  refuses(DK_ERROR_VALUE, "qkv: expected a tensor", [](Args& args) { args.qkv = nullptr; });
  refuses(DK_ERROR_SHAPE, "y: expected shape", [](Args& args) { args.y = args.g; });
  call.draw_tokens(1, 3, random_);
  refuses(DK_ERROR_SHAPE, "state: ", [&](Args& args) { args = args_of(call, place(call.y)); });

  // The first tensor is sound each time.
  const dk_tensor zeros = *view(Tensor(DK_FLOAT32, call.pools.state.shape));
  Tensor history = call.pools.conv_state;
  expect_refusal(DK_ERROR_SHAPE, "history: expected shape [B, C, W - 1] = [2, 80, 3]",
                 [&] { state.import_from(zeros, *view(history.slice(2, 0, 2)), 0); });
  expect_refusal(DK_ERROR_VALUE, "offset: expected 0 or more",
                 [&] { state.import_from(zeros, *view(history), -1); });
  if (on_gpu()) {
    expect_refusal(DK_ERROR_DTYPE, "history: expected float32 on ",
                   [&] { state.import_from(zeros, *view(history.as(DK_FLOAT16)), 0); });
    history.lay_out(Layout::kChannelFirst);
    expect_refusal(DK_ERROR_SHAPE, "history: expected a dense tensor",
                   [&] { state.import_from(zeros, *view(history), 0); });
  }
  expect_refusal(DK_ERROR_SHAPE, "from: expected the Hk, Hv, K, V and W",
                 [&] { state.restore(State(config_of({.width = 3, .slots = 2}))); });
  expect_refusal(DK_ERROR_SHAPE, "from: expected the batch",
                 [&] { state.restore(State(config_of({.slots = 1}))); });
  expect_refusal(DK_ERROR_DTYPE, "from: expected the dtype",
                 [&] { state.restore(State(config_of({.slots = 2, .dtype = DK_FLOAT16}))); });
  expect_holds(state, call.pools, 7);

  state.set_offset(INT64_MAX - 2);
  expect_refusal(DK_ERROR_VALUE, "offset: expected a count that does not overflow",
                 [&] { state.mix(good); });
  expect_holds(state, call.pools, INT64_MAX - 2);
  state.set_offset(INT64_MAX - 3);
  state.mix(good);
  EXPECT_EQ(state.offset(), INT64_MAX);
}

TEST_P(StateObject, RefusesBadConfigurations) {
  const auto refuses = [&](dk_status status, const char* text, const dk_state_config& config) {
    expect_refusal(status, text, [&] { return State(config); });
  };
  constexpr int64_t kHuge = int64_t{1} << 32;
  refuses(DK_ERROR_SHAPE, "of 1 or more", config_of({.key_dim = 0}));
  refuses(DK_ERROR_SHAPE, "config.batch", config_of({.slots = -1}));
  refuses(DK_ERROR_SHAPE, "divides Hv = 2", config_of({.key_heads = 3}));
  refuses(DK_ERROR_SHAPE, "do not overflow", config_of({.key_dim = kHuge, .value_dim = kHuge}));
  refuses(DK_ERROR_SHAPE, "do not overflow", config_of({.width = INT64_MAX}));
  refuses(DK_ERROR_DTYPE, "config.dtype", config_of({.dtype = DK_INT32}));
  refuses(DK_ERROR_VALUE, "config.state_layout", config_of({.state_layout = 2}));
  refuses(DK_ERROR_DEVICE, "config.device", config_of({}, {DK_DEVICE_WEBGPU + 1, 0}));
  refuses(DK_ERROR_DEVICE, "cuda:1000", config_of({}, {DK_DEVICE_CUDA, 1000}));
  if (on_gpu()) refuses(DK_ERROR_DTYPE, "got float64", config_of({.dtype = DK_FLOAT64}));
  EXPECT_EQ(dk_state_reset(nullptr, nullptr), DK_ERROR_VALUE);
  EXPECT_STREQ(dk_last_error(), "state_reset: state: expected a pointer, got NULL");
  dk_state_destroy(nullptr);
}

TEST_P(StateObject, UsesTheCallersWorkspaceAndStream) {
  MixerCall call({.slots = 1}, random_);
  State state = state_of(call);
  auto rows = rows_of(contents(state));
  call.draw_tokens(1, 20, random_);
  PlacedTensor& y = place(call.y);
  const dk_mixer_args args = args_of(call, y);
  const Memory workspace(device(), state.plan(args).workspace_bytes);
  auto options = make<dk_call>();
  options.workspace = workspace.data();
  options.workspace_bytes = workspace.size();
  if (workspace.size() > 0) {
    dk_call tight = options;
    --tight.workspace_bytes;
    expect_refusal(DK_ERROR_WORKSPACE, "workspace: ", [&] { state.mix(args, tight); });
  }
  if (!on_cuda()) {
    state.mix(args, options);
  } else {
#ifdef DK_WITH_CUDA
    const State snapshot = state.clone();
    synchronize(device());
    run_twice_in_graph([&](void* stream) {
      options.stream = stream;
      state.reset(stream);
      state.restore(snapshot, stream);
      state.mix(args, options);
    });
#endif
  }
  expect_close(y.download(), expected_y(call, rows), error_limit(DK_FLOAT32));
  EXPECT_EQ(state.offset(), 27);
}

DK_TEST_EACH_DEVICE(StateObject);

}  // namespace
}  // namespace dk::test
