// What the mixer and its commit refuse. A refusal names the argument and changes no tensor.
#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

// Hk = 1, Hv = 2, K = 2, V = 3, W = 3, and sequences of 2 and 3 tokens in slots 1 and 2 of 6.
class MixerValidation : public AbiFixture {
 protected:
  void SetUp() override {
    AbiFixture::SetUp();
    reset();
  }

  void reset() {
    slots_ = make<dk_slots>();
    slots_.read = indices({1, 2});
    args_ = make<dk_mixer_args>();
    args_.qkv = reals({1, 5, 10});
    args_.z = reals({1, 5, 2, 3});
    args_.g = reals({1, 5, 2});
    args_.beta = reals({1, 5, 2});
    args_.conv_weight = reals({10, 3});
    args_.cu_seqlens = indices({0, 2, 5});
    args_.y = reals({1, 5, 2, 3});
    args_.state = reals({6, 2, 2, 3});
    args_.conv_state = reals({6, 10, 2});
    args_.slots = &slots_;
    args_.key_heads = 1;
  }

  const dk_tensor* journal() {
    int64_t width = 0;
    deltakern::check(dk_mixer_journal_width(1, 2, 2, 3, 0, &width));
    return reals({6, 1, 4, width}, Values(width * 6 * 4, 0));
  }

  void add_checkpoints(const Shape& positions, const Shape& slots) {
    checkpoints_ = {sizeof(checkpoints_), indices(positions, {2, 2}), indices(slots, {2, 2}),
                    args_.state, args_.conv_state};
    args_.checkpoints = &checkpoints_;
  }

  dk_call with_workspace() {
    auto call = make<dk_call>();
    call.workspace = workspace_;
    call.workspace_bytes = sizeof(workspace_);
    return call;
  }

  // Applies `change` to valid arguments.
  template <class Change>
  void expect_refused(dk_status status, const char* text, Change change) {
    reset();
    change();
    const dk_call call = with_workspace();
    EXPECT_TRUE(fails([&] { return dk_mixer(&args_, &call); }, status, text)) << text;
  }

  dk_mixer_args args_ = {};
  dk_slots slots_ = {};
  dk_checkpoints checkpoints_ = {};
  alignas(DK_WORKSPACE_ALIGNMENT) char workspace_[1 << 16] = {};
};

TEST_F(MixerValidation, TheBaseCallsRun) {
  add_checkpoints({1, 2, 3, 0}, {0, 3, 4, -1});
  EXPECT_NO_THROW(deltakern::run(args_, with_workspace()));
  EXPECT_NE(contents(args_.y)[0], kFill);
  EXPECT_TRUE(fails([&] { return dk_mixer(&args_, nullptr); }, DK_ERROR_WORKSPACE, "workspace"));
}

TEST_F(MixerValidation, PoolsApartMayRepeatSlotsWithoutAHistory) {
  args_.conv_weight = reals({10, 1});
  args_.conv_state = reals({6, 10, 0});
  add_checkpoints({2, 2, 3, 3}, {1, -1, 2, -1});
  checkpoints_.state = reals({6, 2, 2, 3});
  checkpoints_.conv_state = reals({6, 10, 0});
  ASSERT_NO_THROW(deltakern::run(args_, with_workspace()));
  EXPECT_EQ(contents(checkpoints_.state), contents(args_.state));
}

TEST_F(MixerValidation, MissingAndMisplacedArguments) {
  const auto refused = [&](const char* text, auto change) {
    expect_refused(DK_ERROR_VALUE, text, change);
  };
  refused("qkv: expected a tensor", [&] { args_.qkv = nullptr; });
  refused("z: expected a tensor", [&] { args_.z = nullptr; });
  refused("g: expected a tensor", [&] { args_.g = nullptr; });
  refused("beta: expected a tensor", [&] { args_.beta = nullptr; });
  refused("conv_weight: expected a tensor", [&] { args_.conv_weight = nullptr; });
  refused("y: expected a tensor", [&] { args_.y = nullptr; });
  refused("conv_state: expected a tensor", [&] { args_.conv_state = nullptr; });
  refused("slots: expected none without state", [&] { args_.state = args_.conv_state = nullptr; });
  refused("rejected: expected none without journal", [&] { args_.rejected = indices({0, 0}); });
  refused("a_log: expected none", [&] { args_.a_log = reals({2}); });
  refused("weight_shift: expected none without", [&] { args_.weight_shift = 1; });
  refused("norm_gate: expected one of", [&] { args_.norm_gate = 2; });
  refused("reserved: expected 0", [&] { args_.reserved = 1; });
  refused("y: expected memory of its own", [&] { args_.y = args_.z; });
  const double negative = -1;
  refused("qk_eps: expected a finite number", [&] { args_.qk_eps = &negative; });
  refused(" eps: expected a finite number", [&] { args_.eps = &negative; });
  refused("checkpoints.state: expected memory of its own", [&] {
    args_.journal = journal();
    add_checkpoints({1, 2, 3, 3}, {0, 3, 4, 5});
  });
  refused("token_slots: expected none beside journal", [&] {
    args_.journal = journal();
    args_.token_slots = indices({0, 3}, {2, 1});
  });
}

TEST_F(MixerValidation, ShapesAndDTypes) {
  const auto refused = [&](const char* text, auto change) {
    expect_refused(DK_ERROR_SHAPE, text, change);
  };
  refused("key_heads: expected an Hk that divides Hv = 2, got 0", [&] { args_.key_heads = 0; });
  refused("qkv: expected C = 2 Hk K + Hv V = 2 K + 6", [&] { args_.qkv = reals({1, 5, 9}); });
  refused("beta: expected shape [B, T, Hv]", [&] { args_.beta = reals({1, 5, 2, 3}); });
  refused("norm_weight: expected shape [V] = [3]", [&] { args_.norm_weight = reals({6}); });
  refused("state: expected shape [slots, Hv, V, K]", [&] { args_.state_layout = DK_STATE_VK; });
  refused("conv_state: expected S >= W - 1 = 2", [&] { args_.conv_state = reals({6, 10, 1}); });
  refused("conv_state: expected shape", [&] { args_.conv_state = reals({5, 10, 2}); });
  refused("journal: expected shape", [&] { args_.journal = reals({6, 1, 4, 3}); });
  expect_refused(DK_ERROR_DTYPE, "z: expected the dtype of qkv",
                 [&] { edit(args_.z).dtype = DK_FLOAT32; });
  expect_refused(DK_ERROR_DTYPE, "checkpoints.state: expected a dtype among float32, float64", [&] {
    add_checkpoints({1, 2, 3, 3}, {0, 3, 4, 5});
    edit(args_.state).dtype = DK_BFLOAT16;
  });
}

TEST_F(MixerValidation, IndicesThatMeetOrRunBackwards) {
  const auto refused = [&](const char* text, auto change) {
    expect_refused(DK_ERROR_VALUE, text, change);
  };
  refused("checkpoints.positions: expected values that never decrease", [&] {
    add_checkpoints({2, 1, 0, 0}, {0, 3, 4, 5});
  });
  refused("got slot 0 for sequence 0", [&] { add_checkpoints({1, 2, 0, 0}, {0, 0, 4, 5}); });
  refused("got slot 1 for sequence 0", [&] { add_checkpoints({1, 2, 0, 0}, {0, 1, 4, 5}); });
  refused("token_slots: expected a slot with no other use, got slot 2", [&] {
    args_.token_slots = indices({2, 0, -1, 3, 4, 5}, {2, 3});
  });
  refused("journal: expected zeros or what earlier calls left in slot 1", [&] {
    args_.journal = reals({6, 1, 4, journal()->shape[3]});
  });
  refused("rejected: expected 0 to the 0 tokens in the journal of slot 2, got 1", [&] {
    args_.journal = journal();
    args_.rejected = indices({0, 1});
  });
}

TEST_F(MixerValidation, Commit) {
  auto args = make<dk_mixer_commit_args>();
  const dk_call call = with_workspace();
  const auto commit = [&] { return dk_mixer_commit(&args, &call); };
  args.state = args_.state;
  args.conv_state = args_.conv_state;
  EXPECT_TRUE(fails(commit, DK_ERROR_VALUE, "journal: expected a tensor"));
  args.journal = reals({6, 3, 4, 24});
  EXPECT_TRUE(fails(commit, DK_ERROR_SHAPE, "journal: expected an Hk that divides Hv = 2, got 3"));
  args.journal = journal();
  EXPECT_NO_THROW(deltakern::run(args, call));
  args.rejected = indices({0, 0});
  EXPECT_TRUE(fails(commit, DK_ERROR_SHAPE, "rejected: expected shape [N] = [6]"));
}

TEST_F(MixerValidation, JournalWidth) {
  int64_t width = 0;
  EXPECT_EQ(dk_mixer_journal_width(3, 4, 8, 8, 0, &width), DK_ERROR_SHAPE);
  EXPECT_EQ(dk_mixer_journal_width(1, 1, 0, 8, 0, &width), DK_ERROR_SHAPE);
  EXPECT_EQ(dk_mixer_journal_width(1, 1, INT64_MAX, 8, 0, &width), DK_ERROR_SHAPE);
  EXPECT_EQ(dk_mixer_journal_width(1, 1, 8, 8, 0, nullptr), DK_ERROR_VALUE);
  EXPECT_EQ(width, 0);
}

TEST_F(MixerValidation, ANarrowPoolDoesNotRoundWhatItsJournalHolds) {
  const auto output_of = [&](const char* kernel, dk_dtype dtype) {
    reset();
    std::vector<float> zeros(size_t{6} * 2 * 2 * 3);
    const dk_tensor state = deltakern::tensor(zeros.data(), dtype, {6, 2, 2, 3});
    Values inputs(50);
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = static_cast<double>(i % 7);
    args_.qkv = reals({1, 5, 10}, inputs);
    args_.state = &state;
    args_.journal = journal();
    dk_call call = with_workspace();
    deltakern::run(args_, call);  // Both sequences fit their journals.
    args_.cu_seqlens = indices({0, 5, 5});
    call.kernel = kernel;
    deltakern::run(args_, call);
    return contents(args_.y);
  };
  for (const dk_dtype dtype : {DK_FLOAT32, DK_BFLOAT16, DK_FLOAT16}) {
    const Values expected = output_of("reference", dtype);
    const Values got = output_of("cpu_parts", dtype);
    for (size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], expected[i], 1e-13) << dtype;
  }
}

}  // namespace
}  // namespace dk::abi_test
