// What the segment summary refuses, and its workspace.
#include <array>

#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

// B = 1, T = 2, one head, K = 2, V = 3.
class SummaryValidation : public AbiFixture {
 protected:
  void SetUp() override {
    AbiFixture::SetUp();
    args_.k = reals({1, 2, 1, 2}, {1, 0, 0, 1});
    args_.v = reals({1, 2, 1, 3}, {4, 8, 12, 2, 4, 6});
    args_.beta = reals({1, 2, 1}, {0.25, 0.5});
    args_.transition = reals({1, 1, 2, 2});
    args_.offset = reals({1, 1, 2, 3});
    call_.workspace = workspace_.data();
    call_.workspace_bytes = workspace_.size();
  }

  testing::AssertionResult refused(dk_status status, const std::string& text) {
    return fails([&] { return dk_delta_rule_summary(&args_, &call_); }, status,
                 "delta_rule_summary: " + text);
  }

  alignas(DK_WORKSPACE_ALIGNMENT) std::array<char, DK_WORKSPACE_ALIGNMENT> workspace_ = {};
  dk_delta_rule_summary_args args_ = make<dk_delta_rule_summary_args>();
  dk_call call_ = make<dk_call>();
};

TEST_F(SummaryValidation, TheWrapperRunsAWorkedExample) {
  EXPECT_EQ(deltakern::plan(args_).workspace_bytes, workspace_.size());
  deltakern::run(args_, call_);
  EXPECT_EQ(contents(args_.transition), (Values{0.75, 0, 0, 0.5}));
  EXPECT_EQ(contents(args_.offset), (Values{1, 2, 3, 1, 2, 3}));
}

TEST_F(SummaryValidation, GatesOnValueChannelsHaveNoSummary) {
  args_.value_decay = reals({1, 2, 1, 3});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "value_decay: expected none, as each value channel would"));
  args_.value_decay = nullptr;
  args_.beta = reals({1, 2, 1, 3});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "beta: expected shape [B, T, Hv], as each value channel"));
}

TEST_F(SummaryValidation, InputsAreHeldToK) {
  edit(args_.v).dtype = DK_FLOAT32;
  EXPECT_TRUE(refused(DK_ERROR_DTYPE, "v: expected the dtype of k"));
  args_.k = reals({2, 2});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "k: expected shape [B, T, Hk, K]"));
  args_.k = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "k: expected a tensor"));
}

TEST_F(SummaryValidation, BadLengthsAndOptions) {
  args_.cu_seqlens = indices({0, 3});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "cu_seqlens"));
  args_.state_layout = 2;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "state_layout: expected one of"));
}

TEST_F(SummaryValidation, BadResults) {
  args_.state_layout = DK_STATE_VK;
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "offset: expected shape [N, Hv, V, K] = [1, 1, 3, 2]"));
  args_.state_layout = DK_STATE_KV;
  args_.transition = view(args_.offset, 1, {1, 1, 2, 2});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "offset: expected memory of its own"));
  args_.transition = view(args_.k, 0, {1, 1, 2, 2});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "transition: expected memory of its own"));
  edit(args_.transition).dtype = DK_BFLOAT16;
  EXPECT_TRUE(refused(DK_ERROR_DTYPE, "transition: expected a dtype among float32, float64"));
  args_.transition = reals({1, 1, 2, 3});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "transition: expected shape [N, Hv, K, K]"));
  args_.transition = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "transition: expected a tensor"));
}

TEST_F(SummaryValidation, TheWorkspaceIsRequiredAndDoesNotGrowWithT) {
  call_.workspace = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_WORKSPACE, "workspace: expected 256 bytes"));
  for (const dk_tensor* input : {args_.k, args_.v, args_.beta}) {
    edit(input).shape[1] = 1'000'000;
    edit(input).strides[1] = 0;
  }
  EXPECT_EQ(deltakern::plan(args_).workspace_bytes, 256U);
}

}  // namespace
}  // namespace dk::abi_test
