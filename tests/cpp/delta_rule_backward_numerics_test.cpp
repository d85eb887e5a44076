// Values at which the delta rule's gradients can overflow, cancel or drift, and the reference
// against finite differences.
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "support/delta_rule_backward_case.h"
#include "support/fixture.h"

namespace dk::test {
namespace {

using Case = DeltaRuleCase;
using Backward = DeltaRuleBackwardCall;

constexpr double kFloatRounding = 0x1p-24;

// flash-linear-attention 0.6.2's errors in grad_g with one key repeated 2048 times, on an H100:
// relative to grad_v for beta <= 1, and to itself for beta = 1.9. They are the limits of kernels on
// tensor cores.
constexpr double kFlaDecayError = 9.2e-2;
constexpr double kFlaDecayErrorAtLargeBeta = 2.4e-1;
constexpr std::string_view kGeneralCuda = "cuda_recurrent";

class DeltaRuleBackwardNumerics : public KernelTest {
 protected:
  // Visits each typical case, with a log decay and activated gates.
  static void for_each_case(const std::function<void(Case)>& visit) {
    for (Case spec : typical_delta_rule_backwards({.tokens = small() ? 70 : 150}, small())) {
      spec.decay_form = DK_DECAY_LOG;
      spec.gate_form = DK_GATE_ACTIVATED;
      if (small()) spec.value_heads = 1;
      visit(spec);
    }
  }

  void check_unit_key(Case spec, int64_t tokens, double beta) {
    spec.batch = {.tokens = tokens, .states = States::kFinal};
    spec.value_heads = 1;
    spec.normalize_qk = false;
    spec.decay = kNoDecay;
    spec.gate_dtype = DK_FLOAT32;
    Backward call(spec);
    call.repeat_first_key(beta);
    call.make_keys_exact_units();
    call.grad_final_state = {};
    // Each token then erases most of what came before. The gradients of g and of the initial state
    // are small differences of terms of the size of grad_v, and at beta = 1 they vanish.
    const bool rounds = on_cuda() && spec.dtype == DK_BFLOAT16 && kernel().name != kGeneralCuda;
    if (beta == 1 || rounds) call.vanishing = 1;
    std::optional<Outcome> outcome = run(call);
    if (!outcome) return;
    const Outcome& expected = shared_reference(call);
    for (Gradient& each : outcome->gradients) {
      if (!rounds || std::string(each.name) != "grad_g") continue;
      const Tensor& right = expected.gradient(each.name);
      const double fla = beta > 1 ? kFlaDecayErrorAtLargeBeta : kFlaDecayError;
      expect_close(call, each.name, each.tensor, right, fla,
                   beta > 1 ? 0 : norm_of(expected.output));
      each.tensor.values = right.values;
    }
    const double limit = repeated_key_factor(spec.dtype, beta) * gradient_limit(spec.dtype);
    expect_matches(call, *outcome, expected, limit);
    if (beta != 1) return;
    Tensor scaled = call.grad_output.as(DK_FLOAT64);
    scaled.scale(1 / std::sqrt(spec.key_dim));
    expect_close(call, "grad_v against scale * grad_o", outcome->output, scaled, limit);
  }

  // For inputs at which some true gradients are 0, or far below the rounding of the others.
  void check_vanishing(Backward& call) {
    call.vanishing = kFloatRounding;
    check_shared(call);
  }

  // Entries that lie near or past the end of their dtype's range may be anything.
  void check_where_results_fit(const Backward& call) {
    std::optional<Outcome> outcome = run(call);
    if (!outcome) return;
    const Outcome& expected = shared_reference(call);
    const auto excuse = [](Tensor& actual, const Tensor& right) {
      for (int64_t i = 0; actual.dtype == DK_FLOAT16 && i < actual.size(); ++i) {
        if (std::abs(right.values[i]) > 5e4) actual.values[i] = right.values[i];
      }
    };
    excuse(outcome->output, expected.output);
    for (Gradient& each : outcome->gradients) excuse(each.tensor, expected.gradient(each.name));
    expect_matches(call, *outcome, expected);
  }
};

TEST_P(DeltaRuleBackwardNumerics, OneUnitKey) {
  for (const double beta : {1.0, 0.835, 1.9}) {
    for_each_case([&](const Case& spec) { check_unit_key(spec, 64, beta); });
  }
}

TEST_P(DeltaRuleBackwardNumerics, LargeRunOfOneUnitKey) {
  if (small()) GTEST_SKIP() << "16,384 tokens are too many for an emulator or a sanitizer";
  // Only GPU kernels depend on the head size, and the reference takes its square.
  const int64_t size = on_cuda() ? 128 : 16;
  for (const double beta : {1.0, 0.835, 1.9}) {
    check_unit_key({beta == 0.835 ? kKda : kGdn, DK_BFLOAT16, size, size}, 16384, beta);
    check_unit_key({kGdn, DK_FLOAT32, 16, 16}, 16384, beta);
  }
}

TEST_P(DeltaRuleBackwardNumerics, DecayHasNoLowerBound) {
  for_each_case([&](const Case& spec) {
    for (const double g : {-30.0, -1000.0}) {
      Backward call(spec);
      call.g.fill(g);
      call.description += concat("; g = ", g);
      check_vanishing(call);
    }
    Backward by_channel(spec);
    by_channel.g.generate([&](int64_t i) {
      return std::array{0.0, -30.0, -1000.0}[i % by_channel.g.shape.back() % 3];
    });
    by_channel.description += "; g = 0, -30, -1000 along its last axis";
    check_shared(by_channel);

    // The mild decays after a huge one are lost in a running sum of too few digits.
    Backward scattered(spec);
    Random random(2);
    scattered.g.generate(
        [&](int64_t i) { return random.chance(0.1) ? -1000 : scattered.g.values[i]; });
    scattered.description += "; a tenth of g at -1000";
    check_vanishing(scattered);
  });
}

TEST_P(DeltaRuleBackwardNumerics, InfiniteDecayStopsGradients) {
  for_each_case([&](const Case& spec) {
    for (const int64_t token : {0, 21, 63, 64}) {
      if (small() && token > 21) continue;
      Backward call(spec);
      call.g.fill(1, token, token + 1, -INFINITY);
      // Were the least part of this state left, it would drown the result.
      if (token == 0) call.initial_state.scale(1e4);
      call.description += concat("; g = -inf at token ", token);
      check_vanishing(call);
    }
  });
}

// These gradients are e^-10 of the terms that a chunked kernel would add up to get them.
TEST_P(DeltaRuleBackwardNumerics, DecayGradientsAreRightInRelativeTerms) {
  for_each_case([&](Case spec) {
    spec.batch.tokens = 128;
    spec.gate_dtype = DK_FLOAT32;  // The gradient of erase is below float16's range.
    Random random(6);
    const auto near = [&](double value) {
      return [&random, value](int64_t) { return value + 0.1 * random.normal(); };
    };
    Backward log_form(spec);
    log_form.g.generate(near(-10));
    log_form.description += "; g near -10";
    check_shared(log_form);

    spec.decay_form = DK_DECAY_SOFTPLUS;
    if (!small()) spec.value_heads = 16;
    Backward raw(spec);
    raw.a_log.fill(std::log(5));
    raw.dt_bias.generate(near(1));
    raw.g.generate(near(0.85));
    raw.description += "; activated g near -10";
    check_shared(raw);
  });
}

// Only each sequence's last token counts, so there are many sequences.
TEST_P(DeltaRuleBackwardNumerics, FinalStateAloneUnderStrongDecay) {
  for_each_case([&](Case spec) {
    spec.gate_dtype = DK_FLOAT32;
    spec.batch = Batch::packed({64, 70, 2, 3, 17, 2, 3, 4, 2, 5});
    Backward call(spec);
    call.g.fill(-10);
    call.grad_output.fill(0);
    call.final_state = {};  // Its gradient vanishes.
    call.description += "; g = -10 and grad_o = 0";
    check_shared(call);
  });
}

TEST_P(DeltaRuleBackwardNumerics, GatesOfExactlyZero) {
  for_each_case([&](const Case& spec) {
    for (const double share : {0.3, 1.0}) {
      Backward call(spec);
      Random random(7);
      for (Tensor* gate : {&call.beta, &call.erase, &call.write}) {
        gate->generate([&](int64_t i) { return random.chance(share) ? 0 : gate->values[i]; });
      }
      call.description += concat("; ", share, " of the gates at 0");
      check_shared(call);
    }
  });
}

TEST_P(DeltaRuleBackwardNumerics, ExtremeRawGatesStayFinite) {
  for (const dk_decay_form form : {DK_DECAY_SOFTPLUS, DK_DECAY_BOUNDED}) {
    for_each_case([&](Case spec) {
      spec.decay_form = form;
      spec.gate_form = DK_GATE_SIGMOID;
      Backward call(spec);
      call.saturate_raw_gates();
      check_vanishing(call);
    });
  }
}

TEST_P(DeltaRuleBackwardNumerics, StatesBeyondTheRangeOfFloat16) {
  for_each_case([&](Case spec) {
    spec.dtype = DK_FLOAT16;
    Random random(4);
    const auto huge = [&](int64_t) { return random.pick({-1, 1}) * random.uniform(9e4, 1.1e5); };
    Backward state(spec);
    state.initial_state.generate(huge);
    state.description += "; state entries near 1e5";
    check_where_results_fit(state);
    Backward gradient(spec);
    gradient.grad_final_state.generate(huge);
    gradient.description += "; grad_final_state near 1e5";
    check_where_results_fit(gradient);
  });
}

// The gradients of a mean loss are tiny, and bfloat16 and float32 have the range for them.
TEST_P(DeltaRuleBackwardNumerics, SmallGradientsKeepTheirPrecision) {
  for_each_case([&](Case spec) {
    if (spec.dtype == DK_FLOAT16) spec.dtype = DK_BFLOAT16;
    Backward call(spec);
    for (Tensor* given : {&call.grad_output, &call.grad_final_state}) given->scale(0x1p-40);
    call.description += "; gradients near 1e-12";
    check_shared(call);
  });
}

TEST_P(DeltaRuleBackwardNumerics, TinyAndZeroKeysAndQueries) {
  for_each_case([&](Case spec) {
    spec.normalize_qk = true;
    Backward call(spec);
    call.q.normalize_rows(1e-3);
    call.k.normalize_rows(1e-3);
    call.description += "; q and k of length 1e-3";
    check_shared(call);
    call.k.fill(0);
    call.q.fill(1, 1, 2, 0);
    call.description += "; then k = 0";
    check_shared(call);
  });
}

TEST_P(DeltaRuleBackwardNumerics, AbsentDecayIsZeroDecay) {
  for_each_case([&](Case spec) {
    spec.decay = kNoDecay;
    const Backward zero(spec);
    Backward absent = zero;
    absent.g = {};
    absent.leave_out("grad_g");
    absent.description += "; g absent";
    if (const auto outcome = run(absent)) expect_matches(absent, *outcome, shared_reference(zero));
  });
}

DK_TEST_EACH_KERNEL(DeltaRuleBackwardNumerics, "delta_rule_backward");

// Compares each element of each gradient with a central difference of the forward reference.
void check_against_differences(Case spec) {
  spec.dtype = spec.decay_dtype = spec.state_dtype = DK_FLOAT64;
  const Backward backward(spec);
  const Outcome computed = reference_of(backward, "delta_rule_backward");
  DeltaRuleCall forward(spec);
  const auto dot = [](const Tensor& a, const Tensor& b) {
    return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
  };
  const auto loss = [&] {
    const Outcome outcome = reference_of(forward, "delta_rule");
    return dot(outcome.output, backward.grad_output) +
           dot(outcome.final_state, backward.grad_final_state);
  };
  const auto check = [&](const std::string& name, Tensor& input, const Tensor& gradient) {
    constexpr double kStep = 1e-5;
    Tensor slopes = input;
    slopes.generate([&](int64_t i) {
      const double value = std::exchange(input.values[i], input.values[i] + kStep);
      const double above = loss();
      input.values[i] = value - kStep;
      const double below = loss();
      input.values[i] = value;
      return (above - below) / (2 * kStep);
    });
    EXPECT_LT(relative_error(gradient, slopes), 1e-7) << name << " in " << backward.description;
  };
  check("grad_v", forward.v, computed.output);
  check("grad_initial_state", forward.initial_state, computed.final_state);
  const std::pair<const char*, Tensor*> inputs[] = {{"grad_q", &forward.q},
                                                    {"grad_k", &forward.k},
                                                    {"grad_g", &forward.g},
                                                    {"grad_beta", &forward.beta},
                                                    {"grad_erase", &forward.erase},
                                                    {"grad_write", &forward.write},
                                                    {"grad_value_decay", &forward.value_decay},
                                                    {"grad_a_log", &forward.a_log},
                                                    {"grad_dt_bias", &forward.dt_bias}};
  for (const auto& [name, input] : inputs) {
    if (*input) check(name, *input, computed.gradient(name));
  }
}

TEST(DeltaRuleBackwardReference, AgreesWithFiniteDifferences) {
  constexpr Gate kHead = Gate::kPerHead;
  constexpr Gate kChannel = Gate::kPerChannel;
  const Rule rules[] = {kGdn,
                        kKda,
                        kGdn2,
                        {.g = kHead, .erase = kHead, .write = kHead},
                        {.g = kChannel, .beta = kChannel, .value_decay = true}};
  int variant = 0;
  for (const Rule& rule : rules) {
    for (const dk_decay_form form : {DK_DECAY_LOG, DK_DECAY_SOFTPLUS, DK_DECAY_BOUNDED}) {
      // Seven tokens are three segments. One token lies in no sequence.
      Case spec{rule, DK_FLOAT64, 3, 2, {.tokens = 10, .cu_seqlens = {1, 8, 8, 10}}, 2, 4};
      if (++variant % 2 == 0) {
        spec.batch = {.rows = 2, .tokens = 4};
        spec.head_order = DK_HEADS_TILED;
        spec.state_layout = DK_STATE_VK;
        spec.normalize_qk = true;
        spec.qk_eps = 0.5;
      }
      spec.decay = 0.5;
      spec.decay_form = form;
      spec.gate_form = (form + variant / 3) % 3;
      check_against_differences(spec);
    }
  }
}

}  // namespace
}  // namespace dk::test
