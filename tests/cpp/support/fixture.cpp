#include "support/fixture.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>

#include "support/causal_conv_case.h"
#include "support/delta_rule_backward_case.h"
#include "support/delta_rule_case.h"
#include "support/linear_attention_case.h"
#include "support/summary_case.h"
#include "support/webgpu.h"

namespace dk::test {
namespace {

// Which parts of its results a call computes. Worked out here, not by the code under test.
struct Footprint {
  Integers written_slots;
  Integers kept_slots;
  std::vector<bool> computed_tokens;  // [batch * token]
};

Footprint footprint_of(const Call& call, const Outcome& outcome) {
  const int64_t rows = call.output ? call.output.shape[0] : 0;
  const int64_t tokens = call.output ? call.output.shape[1] : 0;
  const int64_t slots = outcome.final_state ? outcome.final_state.shape[0] : 0;
  const Tensor& reads = call.read_slots ? call.read_slots : call.write_slots;
  const Tensor& writes = call.write_slots ? call.write_slots : call.read_slots;
  int64_t count = call.output ? rows : slots;
  if (reads) count = reads.size();
  if (call.cu_seqlens) count = call.cu_seqlens.size() - 1;
  const auto at = [](const Tensor& indices, int64_t n, int64_t otherwise) {
    return indices ? static_cast<int64_t>(indices.values[n]) : otherwise;
  };

  Footprint footprint{.computed_tokens = std::vector<bool>(rows * tokens)};
  std::vector<bool> written(slots);
  for (int64_t n = 0; n < count; ++n) {
    if (at(reads, n, n) < call.first_valid_slot) continue;
    const int64_t slot = call.backward ? n : at(writes, n, n);
    if ((call.backward || slot >= call.first_valid_slot) && slot < slots) written[slot] = true;
    if (!call.output) continue;
    const int64_t end = at(call.cu_seqlens, n + 1, (n + 1) * tokens);
    for (int64_t t = at(call.cu_seqlens, n, n * tokens); t < end; ++t) {
      footprint.computed_tokens[t] = true;
    }
  }
  for (int64_t slot = 0; slot < slots; ++slot) {
    (written[slot] ? footprint.written_slots : footprint.kept_slots).push_back(slot);
  }
  return footprint;
}

// Each token of these kernels costs every emulated thread several switches of stack.
bool is_too_slow_to_emulate([[maybe_unused]] const KernelRow& kernel,
                            [[maybe_unused]] const Call& call) {
#ifdef DK_CUDA_EMULATED
  return (kernel.name == "cuda_recurrent" || kernel.name == "cuda_decode") &&
         call.output.size() > 8192;
#else
  return false;
#endif
}

void report(const Call& call, const std::string& problem) {
  ADD_FAILURE() << problem << "\n  in " << call.description;
}

void expect_unused_tokens_zero(const Call& call, const std::string& what, const Tensor& actual,
                               const Footprint& footprint) {
  const auto tokens = static_cast<int64_t>(footprint.computed_tokens.size());
  for (int64_t t = 0; t < tokens; ++t) {
    const int64_t width = actual.size() / tokens;
    const auto row = actual.values.begin() + t * width;
    if (!footprint.computed_tokens[t] && std::count(row, row + width, 0.0) != width) {
      return report(call, what + " of unused token " + std::to_string(t) + " is not zero");
    }
  }
}

// A summary's transition may underflow once it has decayed below the rounding of the identity. That
// rounding is float32's, or float16's for such inputs: tensor cores then read the state in float16,
// which has little range.
double least_transition_norm(const Call& call) {
  const double rounding = call.dtype == DK_FLOAT16 ? 0x1p-11 : 0x1p-24;
  return rounding * std::sqrt(call.output.shape[1] * call.output.shape[2]);
}

// A gradient's elements are sums with random signs. The norm of only a few is small by chance now
// and then, while their rounding errors are not.
bool has_few_elements(const Tensor& gradient) {
  return gradient.size() - std::count(gradient.values.begin(), gradient.values.end(), 0.0) < 16;
}

// The root mean square of a gradient's norm, over random signs of the gradients that come in.
double typical_norm(const Call& call, const std::string& op, const char* name) {
  constexpr int kDraws = 8;
  Random random(1);
  const std::unique_ptr<Call> other = call.clone();
  double squares = 0;
  for (int draw = 0; draw < kDraws; ++draw) {
    for (Tensor* given : {&other->grad_output, &other->grad_final_state}) {
      for (double& value : given->values) value *= random.pick({-1, 1});
    }
    squares += std::pow(norm_of(reference_of(*other, op).gradient(name)), 2);
  }
  return std::sqrt(squares / kDraws);
}

}  // namespace

double gradient_limit(dk_dtype dtype) {
  if (dtype == DK_BFLOAT16) return 1e-2;
  if (dtype == DK_FLOAT16) return 4e-3;
  return dtype == DK_FLOAT32 ? 1e-4 : 1e-11;
}

double error_limit(dk_dtype dtype) {
  if (dtype == DK_BFLOAT16) return 5e-3;
  if (dtype == DK_FLOAT16) return 1e-3;
  return dtype == DK_FLOAT32 ? 1e-5 : 1e-12;
}

std::string kernel_label(const testing::TestParamInfo<KernelRow>& info) {
  return info.param.label();
}

void KernelTest::SetUp() {
  if (!kernel().unavailable.empty()) GTEST_SKIP() << kernel().unavailable;
}

void KernelTest::TearDown() {
  if (accepted_ == 0 && !IsSkipped() && !HasFailure()) {
    // The mixer's calls do not pass through accepts(), and the library keeps their last refusal.
    const char* otherwise =
        kernel().op.starts_with("mixer") ? dk_last_error() : "its op has no slots";
    GTEST_SKIP() << "the kernel takes none of these cases: "
                 << (refusal_.empty() ? otherwise : refusal_);
  }
}

bool KernelTest::small() {
#ifdef DK_CUDA_EMULATED
  if (on_cuda()) return true;
#endif
  if (kernel().device.type == DK_DEVICE_WEBGPU && webgpu_info().kind == DK_WEBGPU_SOFTWARE) {
    return true;
  }
  const char* value = std::getenv("DELTAKERN_TEST_SMALL");
  return value != nullptr && std::string(value) == "1";
}

bool KernelTest::accepts(const Launch& launch, const Call& call) {
  if (launch.status() != DK_ERROR_UNSUPPORTED) {
    if (is_too_slow_to_emulate(kernel(), call)) {
      refusal_ = "they are too large to emulate token by token";
      return false;
    }
    ++accepted_;
    return true;
  }
  refusal_ = launch.message();
  const std::string refusal = launch.backend_refusal();
  if (!refusal.empty()) report(call, "no kernel of the back end takes the call: " + refusal);
  return false;
}

std::optional<Outcome> KernelTest::run(const Call& call) {
  if (on_gpu() && call.dtype == DK_FLOAT64) {
    refusal_ = "only the host has float64";
    return std::nullopt;
  }
  try {
    Launch launch(call, kernel());
    if (!accepts(launch, call)) return std::nullopt;
    Outcome outcome = launch.run();
    expect_clean(call, outcome);
    if (outcome.status != DK_OK) return std::nullopt;
    return outcome;
  } catch (const std::runtime_error& error) {
    // A fault on a GPU ends the test, as every later call would fail too.
    throw std::runtime_error(error.what() + ("\n  in " + call.description));
  }
}

std::optional<Outcome> KernelTest::check(const Call& call) {
  std::optional<Outcome> outcome = run(call);
  if (outcome) expect_matches(call, *outcome, reference(call));
  return outcome;
}

void KernelTest::check_shared(const Call& call) {
  if (const auto outcome = run(call)) expect_matches(call, *outcome, shared_reference(call));
}

const Outcome& KernelTest::shared_reference(const Call& call) {
  // A test runs on all its kernels before the next one starts, so one test's results are kept.
  static std::string cached_test;
  static std::map<std::string, Outcome> cache;
  const testing::TestInfo& info = *testing::UnitTest::GetInstance()->current_test_info();
  const std::string name = info.name();
  const std::string test = info.test_suite_name() + name.substr(0, name.find('/')) + kernel().op;
  if (test != cached_test) cache.clear();
  cached_test = test;
  if (!cache.contains(call.description)) cache.emplace(call.description, reference(call));
  return cache.at(call.description);
}

KernelTest::Calls KernelTest::calls(const Batch& batch, bool few) {
  Calls all;
  if (kernel().op == "delta_rule") {
    for (const DeltaRuleCase& spec : typical_delta_rules(batch, few)) {
      all.push_back(std::make_unique<DeltaRuleCall>(spec));
    }
  } else if (kernel().op == kSummaryOp) {
    for (const DeltaRuleCase& spec : typical_delta_rules(batch, /*few=*/true)) {
      all.push_back(std::make_unique<SummaryCall>(spec));
    }
  } else if (kernel().op == "delta_rule_backward") {
    for (const DeltaRuleCase& spec : typical_delta_rule_backwards(batch, few)) {
      all.push_back(std::make_unique<DeltaRuleBackwardCall>(spec));
    }
  } else if (kernel().op.starts_with("causal_conv")) {
    for (const CausalConvCase& spec : typical_causal_convs(batch, few)) {
      all.push_back(make_causal_conv(kernel().op, spec));
    }
  } else if (kernel().op.starts_with("linear_attention")) {
    for (const auto& spec : typical_linear_attentions(batch, kernel().device, few)) {
      all.push_back(std::make_unique<LinearAttentionCall>(spec, kernel().op.ends_with("backward")));
    }
  } else {
    ADD_FAILURE() << "no typical cases for " << kernel().op;
  }
  return all;
}

void KernelTest::expect_clean(const Call& call, const Outcome& actual) {
  if (actual.status != DK_OK) report(call, "the call failed: " + actual.message);
  if (actual.error_flag != 0) report(call, "error flag " + std::to_string(actual.error_flag));
  if (!actual.stray_writes.empty()) report(call, "stray writes to:" + actual.stray_writes);
}

void KernelTest::expect_matches(const Call& call, const Outcome& actual, const Outcome& expected,
                                std::optional<double> other_limit) {
  if (call.backward) {
    return expect_gradients_match(call, actual, expected,
                                  other_limit.value_or(gradient_limit(call.dtype)));
  }
  const double limit = other_limit.value_or(error_limit(call.dtype));
  if (kernel().op == kSummaryOp) {
    // Each sequence on its own, as a short one's large transition would hide a long one's error.
    for (int64_t n = 0; n < call.output.shape[0]; ++n) {
      SCOPED_TRACE("sequence " + std::to_string(n));
      expect_close(call, "transition", actual.output.slice(0, n, n + 1),
                   expected.output.slice(0, n, n + 1), limit, least_transition_norm(call));
      expect_close(call, "offset", actual.final_state.slice(0, n, n + 1),
                   expected.final_state.slice(0, n, n + 1), limit);
    }
    return;
  }
  const Footprint footprint = footprint_of(call, actual);
  expect_close(call, "output", actual.output, expected.output, limit);
  expect_unused_tokens_zero(call, "the output", actual.output, footprint);
  if (!actual.final_state) return;
  expect_close(call, "written slots", actual.final_state.take(0, footprint.written_slots),
               expected.final_state.take(0, footprint.written_slots),
               std::max(limit, error_limit(actual.final_state.dtype)));
  const Tensor& before = call.in_place ? call.initial_state : call.final_state;
  expect_same_bits(call, "unwritten slots", actual.final_state.take(0, footprint.kept_slots),
                   before.take(0, footprint.kept_slots));
}

void KernelTest::expect_gradients_match(const Call& call, const Outcome& actual,
                                        const Outcome& expected, double limit) {
  const Footprint footprint = footprint_of(call, actual);
  const auto least_norm = [&](const Tensor& tensor) {
    // Below its smallest normal number, float16 cannot hold even the reference's result.
    const double underflow = tensor.dtype == DK_FLOAT16 ? 0x1p-14 * std::sqrt(tensor.size()) : 0;
    return std::max(underflow, call.vanishing * norm_of(expected.output));
  };
  expect_close(call, "the gradient of v or x", actual.output, expected.output, limit);
  expect_unused_tokens_zero(call, "the gradient of v or x", actual.output, footprint);
  for (const auto& [name, tensor, per_token] : actual.gradients) {
    const Tensor& right = expected.gradient(name);
    const double least = least_norm(tensor);
    const double own_limit = std::max(limit, gradient_limit(tensor.dtype));
    // One token's gradient of q is one such sum times its key.
    const bool one_token = per_token && tensor.shape[0] * tensor.shape[1] == 1;
    const bool by_chance =
        relative_error(tensor, right, least) > own_limit && (one_token || has_few_elements(right));
    expect_close(call, name, tensor, right, own_limit,
                 by_chance ? std::max(least, typical_norm(call, kernel().op, name)) : least);
    if (per_token) expect_unused_tokens_zero(call, name, tensor, footprint);
  }
  if (!actual.final_state) return;
  expect_close(call, "grad_initial_state", actual.final_state, expected.final_state,
               std::max(limit, gradient_limit(actual.final_state.dtype)),
               least_norm(actual.final_state));
  expect_zero(call, "grad_initial_state of padding",
              actual.final_state.take(0, footprint.kept_slots));
}

void KernelTest::expect_close(const Call& call, const char* what, const Tensor& actual,
                              const Tensor& expected, double limit, double least_norm) {
  const double error = relative_error(actual, expected, least_norm);
  if (error <= limit) return;
  char figures[64];
  snprintf(figures, sizeof(figures), ": error %.2e, limit %.1e; ", error, limit);
  report(call, what + (figures + worst_difference(actual, expected)));
}

void KernelTest::expect_same_bits(const Call& call, const char* what, const Tensor& actual,
                                  const Tensor& expected) {
  const std::string difference = bit_difference(actual, expected);
  if (!difference.empty()) report(call, what + (": other bits: " + difference));
}

void KernelTest::expect_same_bits(const Call& call, const std::string& what, const Outcome& actual,
                                  const Outcome& expected) {
  expect_same_bits(call, (what + ", output").c_str(), actual.output, expected.output);
  expect_same_bits(call, (what + ", state").c_str(), actual.final_state, expected.final_state);
  for (const Gradient& each : actual.gradients) {
    expect_same_bits(call, (what + ", " + each.name).c_str(), each.tensor,
                     expected.gradient(each.name));
  }
}

void KernelTest::expect_zero(const Call& call, const char* what, const Tensor& actual) {
  expect_close(call, what, actual, Tensor(actual.dtype, actual.shape), 0);
}

}  // namespace dk::test
