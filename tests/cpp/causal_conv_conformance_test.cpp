// Every kernel of the convolution and of its backward pass against the float64 reference, one
// feature at a time.
#include <functional>

#include "support/batches.h"
#include "support/causal_conv_case.h"
#include "support/fixture.h"

namespace dk::test {
namespace {

using Case = CausalConvCase;

constexpr Layout kBothLayouts[] = {Layout::kDense, Layout::kChannelFirst};

// Ids in runs of 1 to `longest` tokens. Some are negative, and some come back after another.
Integers random_ids(Random& random, const Batch& batch, int64_t longest) {
  Integers ids;
  while (std::ssize(ids) < batch.rows * batch.tokens) {
    const int64_t length = random.integer(1, longest);
    ids.insert(ids.end(), length, random.integer(-1, 3));
  }
  ids.resize(batch.rows * batch.tokens);
  return ids;
}

class CausalConvConformance : public KernelTest {
 protected:
  static std::unique_ptr<CausalConvCall> make_call(const Case& spec) {
    return make_causal_conv(kernel().op, spec);
  }

  void check_case(const Case& spec) { check_shared(*make_call(spec)); }

  void check_batches(std::vector<Batch> (*batches)(int64_t)) {
    for (const int64_t length : {72, 69, 2, 1}) {
      for (const Batch& batch : batches(length)) {
        for (const Case& spec : typical_causal_convs(batch, small())) check_case(spec);
      }
    }
  }

  // Tries `edit` on each typical case: at an aligned length, an odd one, one below the width, and
  // as an update in place.
  void check_feature(const std::function<void(Case&)>& edit) {
    for (const Batch& batch : {Batch{.rows = 2, .tokens = 72}, Batch{.rows = 2, .tokens = 37},
                               Batch{.rows = 2, .tokens = 2},
                               Batch{.rows = 2, .tokens = 1, .states = States::kInPlace}}) {
      for (Case spec : typical_causal_convs(batch, small())) {
        edit(spec);
        check_case(spec);
      }
    }
  }
};

TEST_P(CausalConvConformance, WidthsInEachDtype) {
  for (const int64_t width : {1, 2, 3, 4, 5, 9, 40}) {
    for (const dk_dtype dtype : {DK_BFLOAT16, DK_FLOAT16, DK_FLOAT32, DK_FLOAT64}) {
      for (const Layout layout : kBothLayouts) {
        check_case({dtype, 24, width, layout, layout, {.rows = 2, .tokens = 48}});
      }
      check_case({.dtype = dtype,
                  .width = width,
                  .batch = {.rows = 2, .tokens = 1, .states = States::kInPlace}});
    }
  }
}

TEST_P(CausalConvConformance, Lengths) {
  for (const int64_t tokens : {1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 256, 257}) {
    for (const Case& spec : typical_causal_convs({.tokens = tokens}, small())) check_case(spec);
  }
  for (const Layout layout : kBothLayouts) {
    for (const int64_t tokens : {2056, 4099}) {
      check_case(
          {DK_BFLOAT16, 8, 4, layout, layout, {.tokens = tokens, .states = States::kInPlace}});
    }
  }
}

TEST_P(CausalConvConformance, ChannelCounts) {
  for (const int64_t channels : {1, 3, 7, 8, 15, 17, 33, 128, 257, 520, small() ? 1032 : 8192}) {
    for (const dk_dtype dtype : {DK_BFLOAT16, DK_FLOAT32}) {
      for (const Layout layout : kBothLayouts) {
        check_case({dtype, channels, 4, layout, layout, {.tokens = 16}});
      }
      check_case({.dtype = dtype, .channels = channels, .batch = {.rows = 3, .tokens = 1}});
    }
  }
}

TEST_P(CausalConvConformance, ActivationsBiasAndResidual) {
  for (const dk_activation activation :
       {DK_ACTIVATION_IDENTITY, DK_ACTIVATION_SILU, DK_ACTIVATION_RELU}) {
    for (const bool residual : {false, true}) {
      check_feature([&](Case& spec) {
        spec.activation = activation;
        spec.has_residual = residual;
        spec.has_bias = residual;
      });
    }
  }
}

TEST_P(CausalConvConformance, SiluOfLargeValues) {
  for (const int64_t tokens : {72, 1}) {
    for (const Case& spec : typical_causal_convs({.tokens = tokens}, small())) {
      const auto call = make_call(spec);
      call->weight.scale(300);
      check(*call);
      // Far below zero, silu is small, and a formula that cancels there loses all its digits.
      call->weight.scale(1e-3);
      call->bias.fill(-8);
      call->description += "; bias -8";
      check(*call);
    }
  }
}

TEST_P(CausalConvConformance, WeightAndStateDtypes) {
  for (const dk_dtype dtype : {DK_FLOAT32, DK_BFLOAT16, DK_FLOAT16}) {
    check_feature([&](Case& spec) { spec.weight_dtype = dtype; });
    check_feature([&](Case& spec) { spec.state_dtype = dtype; });
  }
}

TEST_P(CausalConvConformance, MixedLayouts) {
  for (const Layout layout : kBothLayouts) {
    check_feature([&](Case& spec) { spec.output_layout = layout; });
  }
  check_feature([](Case& spec) { spec.pool_layout = Layout::kChannelFirst; });
  for (const Layout layout : {Layout::kOddStride, Layout::kOffByOne, Layout::kReversed}) {
    check_feature([&](Case& spec) { spec.weight_layout = layout; });
  }
}

TEST_P(CausalConvConformance, WiderStates) {
  for (const int64_t extra : {1, 6, 90}) {
    check_feature(
        [&](Case& spec) { spec.extra_initial_columns = spec.extra_final_columns = extra; });
  }
  check_feature([](Case& spec) { spec.extra_initial_columns = 3; });
  check_feature([](Case& spec) {
    spec.batch.states = States::kSeparate;
    spec.extra_final_columns = 3;
  });
}

TEST_P(CausalConvConformance, SequenceIds) {
  Random random(1);
  for (const int64_t longest : {2, 30}) {
    for (const States states : {States::kNone, States::kSeparate, States::kInPlace}) {
      check_feature([&](Case& spec) {
        spec.batch.states = states;
        spec.batch.index_dtype = longest == 2 ? DK_INT64 : DK_INT32;
        spec.has_residual = states == States::kSeparate;
        spec.seed = random.integer(1, 1 << 30);
        Random ids(spec.seed);
        spec.seq_idx = random_ids(ids, spec.batch, longest);
      });
    }
  }
}

TEST_P(CausalConvConformance, SequenceIdsThatDifferPast32Bits) {
  for (Case spec : typical_causal_convs({.tokens = 24, .index_dtype = DK_INT64}, /*few=*/true)) {
    for (const int64_t high : {0, 1, 2, -1}) {
      spec.seq_idx.insert(spec.seq_idx.end(), 6, high * (int64_t{1} << 32U) + 5);
    }
    check_case(spec);
  }
}

TEST_P(CausalConvConformance, FinalStateAlone) {
  for (const States states : {States::kFinal, States::kInPlace}) {
    check_feature([&](Case& spec) {
      spec.batch = Batch::packed({spec.batch.tokens, 0, 1, 3});
      spec.batch.states = states;
      spec.state_only = true;
      spec.extra_initial_columns = spec.extra_final_columns = 1;
    });
  }
}

TEST_P(CausalConvConformance, OptionalStates) { check_batches(batches_with_optional_states); }
TEST_P(CausalConvConformance, PackedSequences) { check_batches(packed_batches); }
TEST_P(CausalConvConformance, Slots) { check_batches(batches_with_slots); }

Case random_case(uint64_t seed, bool with_rings) {
  Random random(seed);
  const auto any_dtype = [&] {
    return random.pick<dk_dtype>({DK_FLOAT32, DK_BFLOAT16, DK_FLOAT16});
  };
  Case spec{.dtype = any_dtype(), .seed = seed};
  // Half of the cases keep to what tuned kernels take.
  if (random.chance(0.5)) {
    spec.channels = 8 * random.integer(1, 12);
    spec.width = random.integer(2, 4);
    spec.layout = random.pick({Layout::kDense, Layout::kProjection, Layout::kChannelFirst});
    spec.output_layout = spec.layout;
  } else {
    spec.channels = random.integer(5, 70);
    spec.width = random.integer(1, 7);
    spec.layout = static_cast<Layout>(random.integer(0, 7));
    spec.output_layout = random.pick({Layout::kDense, Layout::kOddStride, Layout::kChannelFirst});
    spec.pool_layout = random.pick({Layout::kDense, Layout::kOddStride, Layout::kChannelFirst});
    spec.weight_dtype = any_dtype();
    spec.state_dtype = any_dtype();
  }
  spec.batch = random_batch(random, random.pick({1, 5, 100}));
  spec.activation = static_cast<dk_activation>(random.integer(0, 2));
  spec.has_bias = random.chance(0.5);
  spec.has_residual = random.chance(0.3);
  spec.extra_initial_columns = random.pick({0, 0, 1, 5});
  spec.extra_final_columns = random.pick({0, 0, 1, 5});
  const bool has_both =
      spec.batch.states == States::kInPlace || spec.batch.states == States::kSeparate;
  if (with_rings && has_both && random.chance(0.25)) {
    spec.extra_initial_columns = spec.extra_final_columns = random.integer(1, 5);
    spec.ring_positions.resize(spec.batch.sequence_count());
    for (int64_t& position : spec.ring_positions) position = random.integer(-20, 200);
  } else if (random.chance(0.25)) {
    spec.seq_idx = random_ids(random, spec.batch, 8);
  }
  return spec;
}

TEST_P(CausalConvConformance, RandomMixesOfFeatures) {
  const bool with_rings = kernel().op == "causal_conv";
  // On a GPU, that row compiles a pipeline for nearly every mix, in up to a second.
  const uint64_t all = kernel().name == "webgpu_tiles" ? 60 : 600;
  for (uint64_t seed = 1; seed <= (small() ? 150 : all); ++seed) {
    check_case(random_case(seed, with_rings));
  }
}

DK_TEST_EACH_KERNEL(CausalConvConformance, "causal_conv");
INSTANTIATE_TEST_SUITE_P(Backward, CausalConvConformance,
                         testing::ValuesIn(kernel_rows("causal_conv_backward")), kernel_label);

// The backward pass refuses these.
using CausalConvRings = CausalConvConformance;

TEST_P(CausalConvRings, AtAnyPosition) {
  for (const int64_t extra : {0, 1, 7}) {
    for (const States states : {States::kInPlace, States::kSeparate}) {
      check_feature([&](Case& spec) {
        spec.batch.states = states;
        spec.extra_initial_columns = spec.extra_final_columns = extra;
        spec.ring_positions = {extra, 1000003};
      });
    }
  }
  check_feature([](Case& spec) {
    spec.batch = batches_with_slots(spec.batch.tokens).back();
    spec.batch.index_dtype = DK_INT64;
    spec.extra_initial_columns = 2;
    spec.ring_positions = {-3, (int64_t{1} << 40U) + 1, 0, 4};
  });
}

DK_TEST_EACH_KERNEL(CausalConvRings, "causal_conv");

using CausalConvLargeOutputs = CausalConvConformance;

// The CPU writes these past its caches, but only the rows that start a cache line: here every
// other.
TEST_P(CausalConvLargeOutputs, InBothLayouts) {
  if (on_gpu() || small()) GTEST_SKIP() << "Only the CPU has a path for it, at full size.";
  for (const Layout layout : kBothLayouts) {
    check_case({DK_FLOAT32, 2056, 2, layout, layout, {.tokens = 2056}});
  }
}

DK_TEST_EACH_KERNEL(CausalConvLargeOutputs, "causal_conv");

}  // namespace
}  // namespace dk::test
