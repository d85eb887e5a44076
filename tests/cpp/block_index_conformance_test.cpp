// Every kernel of the block index against the float64 reference, and against values by hand.
#include <algorithm>
#include <cmath>

#include "deltakern/block_index.h"
#include "support/block_index_case.h"
#include "support/fixture.h"
#include "support/topk_by_sorting.h"

namespace dk::test {
namespace {

using IndexCases = std::initializer_list<BlockIndexCase>;
using Reals = std::vector<double>;

// Whether the two have their NaNs and infinities in the same places. Those then become zeros.
bool remove_specials(Tensor& actual, Tensor& expected) {
  bool same = true;
  for (int64_t i = 0; i < actual.size(); ++i) {
    double& a = actual.values[i];
    double& b = expected.values[i];
    if (std::isfinite(b)) continue;
    same = same && (a == b || (std::isnan(a) && std::isnan(b)));
    a = b = 0;
  }
  return same;
}

class BlockIndex : public KernelTest {
 protected:
  static BlockIndexCall make(const BlockIndexCase& spec) { return {kernel().op, spec}; }

  void verify(IndexCases cases) {
    for (const BlockIndexCase& spec : cases) verify(make(spec));
  }

  void verify(BlockIndexCall call) {
    const bool topk = kernel().op == "block_topk";
    if (topk && !on_gpu()) call.out("scores").dtype = DK_FLOAT64;  // As they were compared.
    const auto outcome = run(call);
    if (!outcome) return;
    const Outcome& expected = shared_reference(call);
    const auto compare = [&](const char* name, Tensor actual, Tensor right) {
      const auto limit = call.backward ? gradient_limit : error_limit;
      const dk_dtype arithmetic = call.dtype == DK_FLOAT64 ? DK_FLOAT64 : DK_FLOAT32;
      EXPECT_TRUE(remove_specials(actual, right)) << name << " in " << call.description;
      expect_close(call, name, actual, right, std::max(limit(actual.dtype), limit(arithmetic)));
    };
    if (call.final_state) compare("final_state", outcome->final_state, expected.final_state);
    for (const Gradient& each : outcome->gradients) {
      if (is_floating(each.tensor.dtype)) {
        compare(each.name, each.tensor, expected.gradient(each.name));
      }
    }
    if (!topk) return;

    // Rounding may swap scores that are nearly equal, so the order follows the kernel's own.
    const Tensor& indices = outcome->gradient("indices");
    expect_same_bits(call, "indices", indices,
                     indices_by_sorting(call.spec, outcome->gradient("scores")));
    if (call.spec.coarse && call.spec.penalty == 0) {
      expect_same_bits(call, "exact indices", indices, expected.gradient("indices"));
    }
    call.drop("scores");
    if (const auto lean = run(call)) {
      expect_same_bits(call, "indices without scores", lean->gradient("indices"), indices);
    }
  }

  // One output of a call whose every row has one channel that counts: the others are copies.
  void expect_values(BlockIndexCall call, const std::map<std::string, Reals>& inputs,
                     const char* name, const Reals& values) {
    const auto spread = [](Tensor& tensor, const Reals& from) {
      tensor.generate([&](int64_t i) { return from[i * std::ssize(from) / tensor.size()]; });
    };
    for (const auto& [input, from] : inputs) spread(call.in.at(input), from);
    const auto outcome = run(call);
    if (!outcome) return;
    Tensor actual = outcome->gradient(name);
    Tensor expected = actual;
    spread(expected, values);
    EXPECT_TRUE(remove_specials(actual, expected)) << name << " in " << call.description;
    expect_close(call, name, actual, expected, error_limit(DK_FLOAT32));
  }
};

TEST_P(BlockIndex, Shapes) {
  verify({{.tokens = 0},
          {.tokens = 0, .offset = 6},
          {.batch = 0},
          {.heads = 0},
          {.batch = 1, .heads = 1, .tokens = 1},
          {.tokens = 9, .channels = 1, .block_size = 1},
          {.tokens = 9, .channels = 7, .pad_zeros = true, .strict = true},
          {.batch = 1, .heads = 1, .tokens = 5, .channels = 256},
          {.batch = 1, .heads = 2, .tokens = 5, .channels = 264, .dtype = DK_BFLOAT16},
          {.batch = 1, .heads = 1, .tokens = 128, .channels = 8, .block_size = 64},
          {.batch = 1,
           .heads = 1,
           .tokens = 193,
           .channels = 8,
           .block_size = 150,
           .pad_zeros = true,
           .strict = true},
          {.tokens = 9, .block_size = int64_t{1} << 40, .pad_zeros = true, .strict = true},
          {.tokens = 9, .blocks = 6}});
}

TEST_P(BlockIndex, DtypesAndLayouts) {
  const dk_dtype dtypes[] = {DK_FLOAT32, DK_BFLOAT16, DK_FLOAT16, DK_FLOAT64};
  for (const dk_dtype dtype : dtypes) {
    verify({{.batch = 1, .channels = 72, .dtype = dtype},
            {.tokens = 9,
             .dtype = dtype,
             .other_dtype = dtype == DK_FLOAT32 ? DK_BFLOAT16 : DK_FLOAT32,
             .index_dtype = DK_INT32}});
  }
  for (int layout = 1; layout <= static_cast<int>(Layout::kSpread); ++layout) {
    verify({{.tokens = 11, .dtype = dtypes[layout % 3], .layout = static_cast<Layout>(layout)}});
  }
}

TEST_P(BlockIndex, SeededMixes) {
  Random random(6);
  for (uint64_t seed = 0; seed < (small() ? 6 : 60); ++seed) {
    BlockIndexCase spec = {
        .heads = random.integer(1, 5),
        .tokens = random.integer(1, small() ? 20 : 150),
        .channels = random.pick({3, 8, 24, 64}),
        .block_size = random.pick({1, 3, 16, 64}),
        .top_k = random.pick({1, 8, 32, 40}),
        .offset = random.pick({0, 0, 64, 301}),
        .offsets = random.chance(0.5) ? Integers{} : Integers{random.integer(-1, 9), 70},
        .pad_zeros = random.pick<uint64_t>({0, 1}) == 1,
        .penalty = random.pick({0.0, 0.5, -0.5}),
        .gates = static_cast<Gates>(random.integer(0, 4)),
        .coarse = random.chance(0.3),
        .dtype = random.pick({DK_FLOAT32, DK_BFLOAT16, DK_FLOAT16}),
        .seed = seed};
    spec.strict = spec.pad_zeros;  // No op reads both.
    verify({spec});
  }
}

TEST_P(BlockIndex, NanAndInfinityStayWhereTheyBelong) {
  for (const dk_dtype dtype : {DK_FLOAT32, DK_BFLOAT16}) {
    BlockIndexCall call = make({.tokens = 20, .block_size = 2, .dtype = dtype});
    for (const char* name : {"keys", "centroids", "sparse"}) {
      if (!call.in.contains(name)) continue;
      Reals& values = call.in[name].values;
      values[17] = values[100] = NAN;
      values[50] = INFINITY;
      values[67] = values[83] = -INFINITY;
    }
    // Whether infinities cancel there depends on the order of the terms.
    call.drop(gradient_name(call.spec.gates));
    verify(call);
  }
}

TEST_P(BlockIndex, RowsPast32Bits) {
  if (small() || !can_hold(kernel().device, size_t{16} << 30U)) {
    GTEST_SKIP() << "it reserves 8 GiB";
  }
  BlockIndexCall call = make({.tokens = 9, .dtype = DK_BFLOAT16, .index_dtype = DK_INT32});
  for (const char* name : {"keys", "q", "local"}) {
    if (call.in.contains(name)) call.in[name].set_stride(0, (int64_t{1} << 32) + 16);
  }
  verify(call);
}

std::vector<KernelRow> rows_of(std::initializer_list<const char*> ops) {
  std::vector<KernelRow> rows;
  for (const char* op : ops) std::ranges::copy(kernel_rows(op), std::back_inserter(rows));
  return rows;
}

INSTANTIATE_TEST_SUITE_P(, BlockIndex,
                         testing::ValuesIn(rows_of({"block_centroids", "block_centroids_backward",
                                                    "block_topk", "superposition",
                                                    "superposition_backward"})),
                         kernel_label);

class BlockCentroids : public BlockIndex {};

TEST_P(BlockCentroids, ValuesByHand) {
  for (const bool pads : {false, true}) {
    expect_values(make({.batch = 1, .tokens = 5, .block_size = 3, .pad_zeros = pads}),
                  {{"keys", {1, 2, 6, -1, -5}}}, "centroids", {4.5, pads != 0 ? -1.0 : -2.0});
  }
}

TEST_P(BlockCentroids, AnySplitIntoCallsGivesTheBitsOfOne) {
  // The reference rounds only what it stores.
  const dk_dtype dtype = kernel().backend == "reference" ? DK_FLOAT64 : DK_BFLOAT16;
  for (const bool pads : {false, true}) {
    const BlockIndexCall whole = make({.tokens = 150,
                                       .block_size = 40,
                                       .pad_zeros = pads,
                                       .dtype = dtype,
                                       .other_dtype = DK_FLOAT32});
    const auto expected = run(whole);
    if (!expected) return;
    BlockIndexCall part = whole;
    part.initial_state = whole.final_state;
    part.in_place = pads == 0;
    int64_t begin = 0;
    for (const int64_t end : {1, 2, 2, 39, 40, 41, 149, 150}) {
      part.in["keys"] = whole.in.at("keys").slice(1, begin, end);
      part.in["offsets"] = Tensor::of(DK_INT32, {begin, begin});
      const Outcome outcome = run(part).value_or(Outcome{});
      part.initial_state = outcome.final_state;
      part.out("centroids") = outcome.gradient("centroids");
      begin = end;
    }
    expect_same_bits(whole, "centroids", part.out("centroids"), expected->gradient("centroids"));
    expect_same_bits(whole, "state", part.initial_state, expected->final_state);
  }
}

TEST_P(BlockCentroids, ARowWithoutRoomIsRefusedOrSkipped) {
  const BlockIndexCall call = make({.tokens = 3, .blocks = 2, .offsets = {6, 5}});
  Launch launch(call, kernel());
  count_as_checked();
  const Outcome outcome = launch.run();
  EXPECT_EQ(outcome.status, on_gpu() ? DK_OK : DK_ERROR_SHAPE);
  EXPECT_EQ(outcome.error_flag, on_gpu() ? DK_FLAG_BAD_LENGTHS : 0);
  EXPECT_EQ(outcome.stray_writes, "");
  expect_same_bits(call, "centroids", outcome.gradient("centroids").take(0, {0}),
                   call.gradients[0].tensor.take(0, {0}));
  expect_same_bits(call, "state", outcome.final_state.take(0, {0}), call.final_state.take(0, {0}));
}

DK_TEST_EACH_KERNEL(BlockCentroids, "block_centroids");

class BlockCentroidsBackward : public BlockIndex {};

TEST_P(BlockCentroidsBackward, TiesShareTheMaximum) {
  const std::map<std::string, Reals> inputs = {{"keys", {5, 5, 1, 0, -1}},
                                               {"grad_centroids", {12, 12}}};
  expect_values(make({.batch = 1, .tokens = 5, .block_size = 3}), inputs, "grad_keys",
                {5, 5, 2, 9, 3});
  expect_values(make({.batch = 1, .tokens = 5, .block_size = 3, .pad_zeros = true}), inputs,
                "grad_keys", {5, 5, 2, 5, 2});
  verify({{.tokens = 150,
           .block_size = 100,
           .pad_zeros = true,
           .coarse = true,
           .dtype = DK_BFLOAT16}});
}

DK_TEST_EACH_KERNEL(BlockCentroidsBackward, "block_centroids_backward");

class BlockTopk : public BlockIndex {};

TEST_P(BlockTopk, ValuesByHand) {
  const std::map<std::string, Reals> inputs = {{"q", {1}}, {"centroids", {1, 0.75, 2, 9}}};
  const auto call = [](bool strict = false, bool fill_future = false) {
    return make({.batch = 1,
                 .tokens = 1,
                 .blocks = 4,
                 .top_k = 4,
                 .offset = 9,
                 .strict = strict,
                 .fill_future = fill_future});
  };
  const double far = 4 - std::log(3) / 2;
  const double near = 3 - std::log(2) / 2;
  expect_values(call(), inputs, "scores", {far, near, 8, -INFINITY});
  expect_values(call(/*strict=*/true), inputs, "scores", {far, near, INFINITY, -INFINITY});
  expect_values(call(), inputs, "indices", {2, 0, 1, -1});
  expect_values(call(/*strict=*/false, /*fill_future=*/true), inputs, "indices", {2, 0, 1, 3});
  expect_values(call(), {{"centroids", {-INFINITY, NAN, INFINITY, NAN}}, {"q", {1}}}, "indices",
                {1, 2, 0, -1});
  expect_values(call(/*strict=*/true), {{"centroids", {INFINITY, NAN, -5, NAN}}, {"q", {1}}},
                "indices", {2, 1, 0, -1});
}

TEST_P(BlockTopk, SlotsAndPositions) {
  verify({{.tokens = 9, .top_k = 0},
          {.tokens = 9, .top_k = 1, .strict = true},
          {.tokens = 9, .top_k = 70},
          {.tokens = 9, .blocks = 0, .strict = true},
          {.top_k = 10, .fill_future = true},
          {.tokens = 9, .blocks = 7, .offsets = {-1, 10}, .strict = true, .fill_future = true},
          {.tokens = 9, .blocks = 3, .offset = 9, .strict = true},
          {.tokens = 3, .blocks = 40, .offset = int64_t{1} << 40, .strict = true},
          {.tokens = 2, .blocks = 1200, .top_k = 33, .offsets = {7, 4600}},
          {.batch = 1, .tokens = 1, .top_k = 70, .offset = 9000, .strict = true},
          {.batch = 1, .tokens = 70, .block_size = 1, .top_k = 32, .offset = 90, .penalty = -2}});
  if (small()) return;
  verify({{.tokens = 700, .channels = 64, .top_k = 32, .offset = 1500, .dtype = DK_BFLOAT16},
          {.batch = 1, .tokens = 3, .block_size = 64, .top_k = 32, .offset = 1 << 20}});
}

TEST_P(BlockTopk, TiesGoToTheLowerIndex) {
  for (const dk_dtype dtype : {DK_FLOAT32, DK_FLOAT16}) {
    const BlockIndexCase spec = {.batch = 1,
                                 .tokens = 5,
                                 .channels = 3,
                                 .top_k = dtype == DK_FLOAT32 ? 32 : 45,
                                 .offset = 4500,
                                 .penalty = 0,
                                 .coarse = true,
                                 .dtype = dtype};
    BlockIndexCall call = make(spec);
    call.in["q"].fill(1, 0, 1, 0);  // Every score of this query is a zero, of either sign.
    call.scale = dtype == DK_FLOAT32 ? 0.25 : -0.25;
    verify(call);
  }
}

TEST_P(BlockTopk, TheLastBitOfAScoreCounts) {
  BlockIndexCall call =
      make({.batch = 1, .tokens = 1, .channels = 1, .offset = 400, .penalty = 0, .coarse = true});
  call.in["q"].fill(1);
  call.in["centroids"].generate([](int64_t n) { return 1 + 0x1p-23 * (n * 37 % 101); });
  verify(call);
}

// On a GPU, prefill and decode are two kernels.
TEST_P(BlockTopk, DecodeEqualsPrefill) {
  for (const dk_dtype dtype : {DK_FLOAT32, DK_BFLOAT16}) {
    const BlockIndexCall whole = make(
        {.batch = 1, .tokens = 40, .channels = 64, .offset = 270, .strict = true, .dtype = dtype});
    const auto expected = run(whole);
    if (!expected) return;
    KernelRow decoder = kernel();
    if (decoder.name == "cuda_tiles") decoder.name = "cuda_decode";
    if (decoder.name == "webgpu_tiles") decoder.name = "webgpu_decode";
    for (const int64_t t : {0, 1, 2, 39}) {
      BlockIndexCall step = whole;
      step.in["q"] = whole.in.at("q").take(1, {t});
      step.in["offsets"] = Tensor::of(DK_INT64, {t});
      step.in["centroids"].fill(1, (270 + t) / 4, whole.spec.blocks, NAN);  // Not complete yet.
      for (Gradient& each : step.gradients) each.tensor = each.tensor.take(1, {t});
      expect_same_bits(whole, "one token", Launch(step, decoder).run(), expected->take(1, {t}));
    }
  }
}

DK_TEST_EACH_KERNEL(BlockTopk, "block_topk");

class Superposition : public BlockIndex {};

TEST_P(Superposition, ValuesByHand) {
  const auto check_gates = [&](Gates gates, const char* name, const Reals& values, double result) {
    std::map<std::string, Reals> inputs = {{"local", {1}}, {"sparse", {10}}, {"compressed", {100}}};
    if (name != nullptr) inputs[name] = values;
    expect_values(make({.batch = 1, .heads = 1, .tokens = 1, .gates = gates}), inputs, "output",
                  {result});
  };
  check_gates(Gates::kNone, nullptr, {}, 37);
  check_gates(Gates::kWeights, "weights", {2, -1, 3}, 292);
  check_gates(Gates::kSharedLogits, "logits", {0, std::log(2), std::log(7)}, 72.1);
  check_gates(Gates::kLogits, "logits", {1e4, 1e4, -INFINITY}, 5.5);
}

TEST_P(Superposition, InPlace) {
  BlockIndexCall call = make({.layout = Layout::kHeadsFirst});
  call.out("output") = call.in["local"];
  call.in_place = true;
  verify(call);
}

DK_TEST_EACH_KERNEL(Superposition, "superposition");

class SuperpositionBackward : public BlockIndex {};

TEST_P(SuperpositionBackward, EachGradientIsOptional) {
  for (const char* name : {"grad_local", "grad_sparse", "grad_compressed", "grad_logits"}) {
    BlockIndexCall call = make({.tokens = 5, .gates = Gates::kLogits});
    call.drop(name);
    call.description += name;
    verify(call);
  }
}

DK_TEST_EACH_KERNEL(SuperpositionBackward, "superposition_backward");

}  // namespace
}  // namespace dk::test
