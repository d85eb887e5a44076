// Linear attention worked by hand, and what it and its backward pass refuse.
#include <cmath>

#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

// B = 1, T = 2, H = 2, K = V = 1. Only head 0 has a query.
class LinearAttentionValidation : public AbiFixture {
 protected:
  void SetUp() override {
    AbiFixture::SetUp();
    args_.q = reals({1, 2, 2, 1}, {1, 0, 2, 0});
    args_.v = reals({1, 2, 1, 1}, {4, 8});
    args_.decay = reals({2}, {0.5, 0});
    args_.initial_state = reals({1, 2, 1, 1}, {16, 0});
    args_.o = reals({1, 2, 2, 1});
    args_.final_state = reals({1, 2, 1, 1});
    args_.history = reals({1, 2, 2, 1, 1});
    backward_.forward = &args_;
    backward_.grad_o = reals({1, 2, 2, 1}, {0, 0, 1, 0});
    backward_.grad_q = reals({1, 2, 2, 1});
    backward_.grad_v = reals({1, 2, 1, 1});
    backward_.grad_decay = reals({2});
    call_.kernel = "reference";
  }

  testing::AssertionResult refused(dk_status status, const std::string& text) {
    return fails([&] { return dk_linear_attention(&args_, nullptr); }, status,
                 "linear_attention: " + text);
  }

  testing::AssertionResult backward_refused(dk_status status, const std::string& text) {
    return fails([&] { return dk_linear_attention_backward(&backward_, nullptr); }, status,
                 "linear_attention_backward: " + text);
  }

  dk_linear_attention_args args_ = make<dk_linear_attention_args>();
  dk_linear_attention_backward_args backward_ = make<dk_linear_attention_backward_args>();
  dk_call call_ = make<dk_call>();
};

TEST_F(LinearAttentionValidation, EachOrderByHand) {
  struct Worked {
    bool strict, decay_last;
    double first, second, between, last;  // Two outputs, then the states after their tokens.
  };
  for (const Worked& right : {Worked{false, false, 12, 44, 12, 22},
                              {true, false, 8, 12, 12, 22},
                              {false, true, 20, 52, 10, 13},
                              {true, true, 16, 20, 10, 13}}) {
    args_.strict = right.strict;
    args_.decay_last = right.decay_last;
    deltakern::run(args_, call_);
    EXPECT_EQ(contents(args_.o), (Values{right.first, 0, right.second, 0}));
    EXPECT_EQ(contents(args_.history), (Values{16, 0, right.between, 0}));
    EXPECT_EQ(contents(args_.final_state), (Values{right.last, 0}));
  }
}

// The loss is q_1 gamma (16 + q_0 v_0).
TEST_F(LinearAttentionValidation, GradientsByHand) {
  args_.strict = args_.decay_last = 1;
  EXPECT_EQ(deltakern::plan(backward_, call_).kernel, "reference");
  deltakern::run(backward_, call_);
  EXPECT_EQ(contents(backward_.grad_q), (Values{4, 0, 10, 0}));
  EXPECT_EQ(contents(backward_.grad_v), (Values{1, 0}));
  EXPECT_EQ(contents(backward_.grad_decay), (Values{40, 0}));
}

TEST_F(LinearAttentionValidation, TheShapeChoosesTheKernel) {
  // Planning reads no data, so tensors may claim any size, at addresses far apart.
  const auto chosen = [&](int64_t tokens, int64_t keys, int64_t values, bool has_state) {
    int64_t offset = 0;
    const auto claim = [&](const Shape& shape) {
      dk_tensor* tensor = view(args_.q, offset += int64_t{1} << 32U, shape);
      tensor->dtype = DK_FLOAT32;
      return tensor;
    };
    auto args = make<dk_linear_attention_args>();
    args.q = claim({1, tokens, 1, keys});
    args.v = claim({1, tokens, 1, values});
    args.o = claim({1, tokens, 1, values});
    if (has_state) args.initial_state = args.final_state = claim({1, 1, keys, values});
    const std::string name = deltakern::plan(args).kernel;
    return name.substr(name.rfind('_') + 1);
  };
  EXPECT_EQ(chosen(1, 8192, 256, true), "recurrent");
  EXPECT_EQ(chosen(512, 8192, 256, false), "wide");
  EXPECT_EQ(chosen(512, 128, 128, false), "chunked");
  EXPECT_EQ(chosen(8192, 8192, 256, false), "chunked");
}

TEST_F(LinearAttentionValidation, BadTokens) {
  args_.v = reals({1, 2, 3, 1});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "v: expected H = 2 heads or one, got shape [1, 2, 3, 1]"));
  args_.v = reals({1, 2, 2, 0});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "v: expected V >= 1"));
  edit(args_.v).dtype = DK_FLOAT32;
  EXPECT_TRUE(refused(DK_ERROR_DTYPE, "v: expected the dtype of q"));
  args_.k = reals({1, 2, 1, 1});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "k: expected shape [B, T, H, K] = [1, 2, 2, 1]"));
  args_.q = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "q: expected a tensor"));
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "q: expected a tensor"));
}

TEST_F(LinearAttentionValidation, BadDecaysAndScale) {
  const double scale = NAN;
  args_.scale = &scale;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "scale: expected a finite number"));
  args_.decay = reals({1});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "decay: expected shape [H] = [2], got [1]"));
  args_.g = reals({3});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "decay: expected none beside g"));
  args_.decay = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "g: expected shape [H] = [2]"));
  args_.g = reals({1, 2, 2, 1});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "g: expected shape [B, T, H] = [1, 2, 2]"));
}

TEST_F(LinearAttentionValidation, BadStatesAndResults) {
  args_.history = reals({1, 2, 2, 1});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "history: expected shape [B, T, H, K, V]"));
  args_.final_state = view(args_.initial_state, 1, {1, 2, 1, 1}, {2, -1, 1, 1});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "final_state: expected the same view as initial_state or"));
  args_.o = reals({1, 2, 1, 1});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "o: expected shape [B, T, H, V] = [1, 2, 2, 1]"));
  args_.o = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "o: expected a tensor"));
  args_.cu_seqlens = indices({0, 1, 2});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "initial_state: expected shape [N, H, K, V] = [2, 2, 1, 1]"));
}

TEST_F(LinearAttentionValidation, BadGradients) {
  backward_.grad_initial_state = args_.initial_state;
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "grad_initial_state: expected memory of its own"));
  backward_.grad_decay = reals({1, 2, 2});
  EXPECT_TRUE(backward_refused(DK_ERROR_SHAPE, "grad_decay: expected shape [H]"));
  backward_.grad_g = reals({2});
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "grad_g: expected none without its input"));
  backward_.grad_v = reals({1, 2, 2, 1});
  EXPECT_TRUE(backward_refused(DK_ERROR_SHAPE, "grad_v: expected shape [B, T, 1, V]"));
  backward_.grad_history = reals({1, 2, 1, 1});
  EXPECT_TRUE(backward_refused(DK_ERROR_SHAPE, "grad_history: expected shape [B, T, H, K, V]"));
  args_.k = args_.q;
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "grad_k: expected a tensor"));
  args_.k = nullptr;
  backward_.grad_k = reals({1, 2, 2, 1});
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "grad_k: expected none without its input"));
  backward_.forward = nullptr;
  EXPECT_TRUE(backward_refused(DK_ERROR_VALUE, "forward"));
}

}  // namespace
}  // namespace dk::abi_test
