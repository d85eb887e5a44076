#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>
#include <ostream>
#include <vector>

#include "simd_probe.h"

namespace dk::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Isa {
  const char* name;
  const char* (*missing)(dk_device);
  const Probe* probe;
};

std::ostream& operator<<(std::ostream& out, const Isa& isa) { return out << isa.name; }

class Simd : public testing::TestWithParam<Isa> {
 protected:
  void SetUp() override {
    if (const char* reason = GetParam().missing({})) GTEST_SKIP() << reason;
  }

  static const Probe& probe() { return *GetParam().probe; }

  static float apply(Function function, float x) {
    std::vector<float> values(probe().lanes, x);
    probe().apply(function, values.data(), probe().lanes);
    return values.back();
  }

  template <class Exact>
  static void expect_accurate(Function function, Exact exact) {
    constexpr int kCount = 16384;
    std::vector<float> inputs(kCount);
    for (int i = 0; i < kCount; ++i) {
      inputs[i] = static_cast<float>(86 * std::pow(2.0 * i / kCount - 1, 3));
    }
    std::vector<float> outputs = inputs;
    probe().apply(function, outputs.data(), kCount);
    for (int i = 0; i < kCount; ++i) {
      const double expected = exact(inputs[i]);
      ASSERT_NEAR(outputs[i], expected, 4e-7 * std::abs(expected)) << "at " << inputs[i];
    }
    EXPECT_TRUE(std::isnan(apply(function, NAN)));
  }

  // Every value of T, then the floats on and beside each midpoint between two of them.
  template <class T>
  static void expect_scalar_conversions(dk_dtype dtype) {
    constexpr int kCount = 65536;
    std::vector<T> narrow(kCount);
    for (int i = 0; i < kCount; ++i) narrow[i].bits = i;
    const Tile tile{narrow.data(), dtype, {}, {kCount, 1}};
    std::vector<float> wide(kCount);
    probe().load_tile(tile, wide.data(), 0);
    for (int i = 0; i < kCount; ++i) ASSERT_TRUE(same(wide[i], to_float(narrow[i]))) << i;

    const uint32_t half_step = dtype == DK_BFLOAT16 ? 0x8000 : 0x1000;
    for (const uint32_t nudge : {0U, half_step - 1, half_step, half_step + 1, 0x400000U}) {
      std::vector<float> nudged = wide;
      for (float& x : nudged) x = bit_cast<float>(bit_cast<uint32_t>(x) + nudge);
      probe().store_tile(tile, nudged.data(), 0);
      for (int i = 0; i < kCount; ++i) {
        ASSERT_TRUE(same(to_float(narrow[i]), to_float(from_float<T>(nudged[i])))) << nudged[i];
      }
    }
  }

  static bool same(float a, float b) {
    return bit_cast<uint32_t>(a) == bit_cast<uint32_t>(b) || (std::isnan(a) && std::isnan(b));
  }

  // The memory has the tile's exact extent, so a sanitizer sees any access beyond it.
  static void expect_round_trip(dk_dtype dtype, Axis rows, Axis columns) {
    const int64_t extent = (rows.size - 1) * rows.stride + (columns.size - 1) * columns.stride + 1;
    std::vector<char> source(extent * size_of(dtype));
    std::vector<char> copy = source;
    const View<2> view{source.data(), dtype, {rows.stride, columns.stride}};
    const int64_t stride = round_up(columns.size, probe().lanes);
    std::vector<float> expected(rows.size * stride);
    for (int64_t i = 0; i < rows.size; ++i) {
      for (int64_t j = 0; j < columns.size; ++j) {
        expected[i * stride + j] = static_cast<float>((i * 41 + j) % 251 + 1);
        view.store(view.offset(i, j), expected[i * stride + j]);
      }
    }
    std::vector<float> staged(expected.size(), NAN);
    probe().load_tile({source.data(), dtype, rows, columns}, staged.data(), stride);
    ASSERT_EQ(staged, expected);
    probe().store_tile({copy.data(), dtype, rows, columns}, staged.data(), stride);
    ASSERT_EQ(copy, source);
    fill_with_zeros({copy.data(), dtype, rows, columns});
    ASSERT_EQ(copy, std::vector<char>(copy.size()));
  }
};

TEST_P(Simd, FunctionsAreAccurate) {
  expect_accurate(Function::kExp, [](double x) { return std::exp(x); });
  expect_accurate(Function::kSigmoid, [](double x) { return 1 / (1 + std::exp(-x)); });
  expect_accurate(Function::kSilu, [](double x) { return x / (1 + std::exp(-x)); });
  expect_accurate(Function::kSoftplus, [](double x) { return std::log1p(std::exp(x)); });
}

TEST_P(Simd, FunctionsReachTheirLimits) {
  EXPECT_EQ(apply(Function::kExp, 0), 1);
  EXPECT_EQ(apply(Function::kSilu, -200), 0);
  for (const float large : {200.0F, 1e30F, kInfinity}) {
    EXPECT_EQ(apply(Function::kExp, -large), 0);
    EXPECT_EQ(apply(Function::kExp, large), kInfinity);
    EXPECT_EQ(apply(Function::kSigmoid, -large), 0);
    EXPECT_EQ(apply(Function::kSigmoid, large), 1);
    EXPECT_EQ(apply(Function::kSilu, large), large);
    EXPECT_EQ(apply(Function::kSoftplus, -large), 0);
    EXPECT_EQ(apply(Function::kSoftplus, large), large);
  }
}

TEST_P(Simd, SumsEachLaneOnce) {
  const int64_t lanes = probe().lanes;
  std::vector<float> values(2 * lanes);
  for (int i = 0; i < lanes; ++i) {
    values[i] = std::ldexp(1.0F, i);
    values[lanes + i] = -3 * values[i];
  }
  float sums[2] = {};
  probe().sum_lanes(values.data(), sums);
  EXPECT_EQ(sums[0], std::accumulate(values.begin(), values.begin() + lanes, 0.0F));
  EXPECT_EQ(sums[1], -3 * sums[0]);
}

TEST_P(Simd, ConvertsAsScalarCodeDoes) {
  expect_scalar_conversions<BFloat16>(DK_BFLOAT16);
  expect_scalar_conversions<Float16>(DK_FLOAT16);
}

TEST_P(Simd, CopiesTilesOfAnyLayout) {
  for (const dk_dtype dtype : {DK_FLOAT32, DK_BFLOAT16, DK_FLOAT16, DK_FLOAT64}) {
    for (const int64_t rows : {1, 2, 3, 4, 5, 16, 35}) {
      for (const int64_t columns : {1, 7, 16, 37}) {
        SCOPED_TRACE(testing::Message() << "dtype " << dtype << ", " << rows << " x " << columns);
        expect_round_trip(dtype, {rows, columns + 1}, {columns, 1});
        expect_round_trip(dtype, {rows, 1}, {columns, rows});
        expect_round_trip(dtype, {rows, 1}, {columns, rows + 1});
        expect_round_trip(dtype, {rows, 2 * columns}, {columns, 2});
      }
    }
  }
}

TEST(EmptyTile, HasNoAddress) {
  const View<3> history = {nullptr, DK_FLOAT32, {8, 1, 0}};
  const Tile tile = tile_at(history, history.offset(2), {8, 1}, {0, 0});
  EXPECT_EQ(tile.data, nullptr);
  EXPECT_EQ(tile.part(4, 4, 0, 0).data, nullptr);
}

#define DK_ISA_CASE(isa) Isa{#isa, isa##_missing, &isa::kProbe},
constexpr Isa kIsas[] = {DK_FOR_EACH_ISA(DK_ISA_CASE)};
INSTANTIATE_TEST_SUITE_P(, Simd, testing::ValuesIn(kIsas), testing::PrintToStringParamName());

}  // namespace
}  // namespace dk::cpu
