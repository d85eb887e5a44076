// The affine matrix product's format in worked examples, and what it refuses.
#include <cstdint>
#include <vector>

#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

// M = 1, N = 2, K = 64, in 3 bits and groups of 32.
class AffineMatmulValidation : public AbiFixture {
 protected:
  void SetUp() override {
    AbiFixture::SetUp();
    args_.x = reals({1, 64}, Values(64, 1));
    args_.weight = &weight_;
    args_.scales = reals({2, 2}, {1, 10, 100, 1000});
    args_.biases = reals({2, 2}, {0, 0, 0.5, -0.25});
    args_.y = reals({1, 2});
    args_.bits = 3;
    args_.group_size = 32;
  }

  testing::AssertionResult refused(dk_status status, const std::string& text) {
    return fails([&] { return dk_affine_matmul(&args_, nullptr); }, status,
                 "affine_matmul: " + text);
  }

  std::vector<uint32_t> words_ = std::vector<uint32_t>(12);
  dk_tensor weight_ = deltakern::tensor(words_.data(), DK_UINT32, {2, 6});
  dk_affine_matmul_args args_ = make<dk_affine_matmul_args>();
};

TEST_F(AffineMatmulValidation, CodesStraddleWordsAndAreUnsigned) {
  words_[0] = 0x80000003;   // Code 0 is 3. Code 10 has 0b10 here,
  words_[1] = 0x00000001;   // and its top bit here: 6.
  words_[11] = 0xe0000000;  // The last code of row 1 is 7.
  for (const dk_dtype dtype : {DK_UINT32, DK_INT32}) {
    weight_.dtype = dtype;
    args_.y = reals({1, 2});
    EXPECT_EQ(deltakern::plan(args_).workspace_bytes, 0U);
    deltakern::run(args_);
    EXPECT_EQ(contents(args_.y), (Values{3 + 6, 7000 + 32 * 0.5 - 32 * 0.25}));
  }
}

TEST_F(AffineMatmulValidation, DenseWeightsComeAlone) {
  args_.x = reals({1, 2}, {1, 10});
  args_.weight = reals({2, 2}, {1, 2, 3, 4});
  args_.bits = 0;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "scales: expected none without bits"));
  args_.scales = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "biases: expected none without bits"));
  args_.biases = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "group_size: expected none without bits"));
  args_.group_size = 0;
  deltakern::run(args_);
  EXPECT_EQ(contents(args_.y), (Values{21, 43}));
  args_.weight = reals({2, 3});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "weight: expected shape [N, K] = [any, 2], got [2, 3]"));
  args_.weight = &weight_;
  EXPECT_TRUE(refused(DK_ERROR_DTYPE, "weight: expected a dtype among float32"));
}

TEST_F(AffineMatmulValidation, BadOptions) {
  for (const int32_t size : {0, -32, 16, 96, 256}) {
    args_.group_size = size;
    EXPECT_TRUE(refused(DK_ERROR_VALUE, "group_size: expected 32, 64 or 128, got "));
  }
  for (const int32_t bits : {-4, 1, 7, 16}) {
    args_.bits = bits;
    EXPECT_TRUE(refused(DK_ERROR_VALUE, "bits: expected 2, 3, 4, 5, 6 or 8, got "));
  }
}

TEST_F(AffineMatmulValidation, EachTensorIsRequiredAndHeldToTheOthers) {
  const std::pair<std::string, const dk_tensor**> tensors[] = {{"x", &args_.x},
                                                               {"weight", &args_.weight},
                                                               {"scales", &args_.scales},
                                                               {"biases", &args_.biases},
                                                               {"y", &args_.y}};
  for (const auto& [name, field] : tensors) {
    const dk_tensor* good = *field;
    *field = nullptr;
    EXPECT_TRUE(refused(DK_ERROR_VALUE, name + ": expected a tensor"));
    dk_tensor bad = *good;
    *field = &bad;
    bad.dtype = DK_INT64;
    EXPECT_TRUE(refused(DK_ERROR_DTYPE, name + ": expected"));
    bad = *good;
    bad.ndim = 1;
    EXPECT_TRUE(refused(DK_ERROR_SHAPE, name + ": expected shape"));
    bad = *good;
    --bad.shape[1];
    EXPECT_TRUE(refused(DK_ERROR_SHAPE, name + ": expected"));
    *field = good;
  }
}

TEST_F(AffineMatmulValidation, MismatchedFormats) {
  args_.group_size = 128;
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "x: expected K to be a multiple of group_size = 128"));
  args_.group_size = 64;
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "scales: expected shape [N, K / group_size] = [2, 1]"));
  args_.group_size = 32;
  edit(args_.biases).dtype = DK_FLOAT32;
  EXPECT_TRUE(refused(DK_ERROR_DTYPE, "biases: expected the dtype of scales"));
  args_.bits = 4;
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "weight: expected shape [N, K * bits / 32] = [any, 8]"));
  weight_.dtype = DK_FLOAT32;
  EXPECT_TRUE(refused(DK_ERROR_DTYPE, "weight: expected a dtype among int32, uint32, got float32"));
}

TEST_F(AffineMatmulValidation, EmptyMatricesAndOverlap) {
  args_.y = view(args_.x, 62, {1, 2});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "y: expected memory of its own"));
  weight_.shape[0] = 0;
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "weight: expected N >= 1"));
  edit(args_.x).shape[1] = 0;
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "x: expected K >= 1"));
}

}  // namespace
}  // namespace dk::abi_test
