// The references of linear attention's and the block index's gradients, against finite differences.
#include <string>

#include "support/block_index_case.h"
#include "support/fixture.h"
#include "support/linear_attention_case.h"

namespace dk::test {
namespace {

double inner_product(const Tensor& a, const Tensor& b) {
  double sum = 0;
  for (int64_t i = 0; i < a.size(); ++i) sum += a.values[i] * b.values[i];
  return sum;
}

// Compares the slope of the loss along a random direction of each input with its gradient.
void check_by_finite_differences(const LinearAttentionCase& spec, double gamma) {
  constexpr double kStep = 1e-6;
  LinearAttentionCall forward(spec, false);
  LinearAttentionCall backward(spec, true);
  for (Tensor* decay : {&forward.decay, &backward.decay}) decay->fill(gamma);
  const Outcome gradients = reference_of(backward, "linear_attention_backward");
  Random random(2);
  const auto check = [&](const char* name, Tensor& input, const Tensor& gradient) {
    const Tensor given = input;
    Tensor direction = input;
    direction.generate([&](int64_t) { return random.normal(); });
    const auto loss = [&](double step) {
      input.generate([&](int64_t i) { return given.values[i] + step * direction.values[i]; });
      const Outcome results = reference_of(forward, "linear_attention");
      return inner_product(results.output, backward.grad_output) +
             inner_product(results.final_state, backward.grad_final_state) +
             inner_product(results.gradient("history"), backward.grad_history);
    };
    EXPECT_NEAR((loss(kStep) - loss(-kStep)) / (2 * kStep), inner_product(gradient, direction),
                1e-7 * norm_of(gradient))
        << name << " in " << forward.description;
    input = given;
  };
  check("q", forward.q, gradients.gradient("grad_q"));
  check("v", forward.v, gradients.output);
  check("initial_state", forward.initial_state, gradients.final_state);
  if (forward.k) check("k", forward.k, gradients.gradient("grad_k"));
  if (forward.g) check("g", forward.g, gradients.gradient("grad_g"));
  if (forward.decay) check("decay", forward.decay, gradients.gradient("grad_decay"));
}

TEST(LinearAttentionReference, GradientsAreFiniteDifferences) {
  for (int options = 0; options < 16; ++options) {
    LinearAttentionCase spec = {.dtype = DK_FLOAT64,
                                .key_dim = 3,
                                .value_dim = 4,
                                .batch = {.tokens = 9, .cu_seqlens = {1, 5, 5, 8}},
                                .strict = (options & 1) != 0,
                                .decay_last = (options & 2) != 0,
                                .key_is_query = (options & 4) != 0,
                                .shared_value = (options & 8) != 0,
                                .history = true};
    for (const LinearDecay decay : {LinearDecay::kLogPerToken, LinearDecay::kLogPerHead}) {
      spec.decay = decay;
      check_by_finite_differences(spec, 0);
    }
    spec.decay = LinearDecay::kMultiplier;
    for (const double gamma : {0.0, -0.7}) check_by_finite_differences(spec, gamma);
  }
}

// The slope of sum(result * its gradient) in each element of an input.
void expect_finite_differences(const std::string& op, BlockIndexCase spec, const char* input,
                               const char* gradient) {
  spec.dtype = DK_FLOAT64;
  const BlockIndexCall reverse(op + "_backward", spec);
  const Tensor slopes = reference_of(reverse, op + "_backward").gradient(gradient);
  BlockIndexCall call(op, spec);
  call.in = reverse.in;
  const std::string result = call.gradients[0].name;
  const auto loss_at = [&](int64_t i, double step) {
    call.in[input].values[i] = reverse.in.at(input).values[i] + step;
    const Tensor values = reference_of(call, op).gradient(result);
    call.in[input].values[i] = reverse.in.at(input).values[i];
    return inner_product(values, reverse.in.at("grad_" + result));
  };
  for (int64_t i = 0; i < slopes.size(); ++i) {
    EXPECT_NEAR(slopes.values[i], (loss_at(i, 1e-6) - loss_at(i, -1e-6)) / 2e-6, 1e-7)
        << gradient << "[" << i << "] in " << call.description;
  }
}

TEST(BlockIndexReference, GradientsMatchFiniteDifferences) {
  for (const bool pads : {false, true}) {
    expect_finite_differences("block_centroids", {.tokens = 5, .channels = 3, .pad_zeros = pads},
                              "keys", "grad_keys");
  }
  for (const Gates gates :
       {Gates::kSharedLogits, Gates::kLogits, Gates::kSharedWeights, Gates::kWeights}) {
    const BlockIndexCase spec = {
        .batch = 1, .heads = 2, .tokens = 2, .channels = 2, .gates = gates};
    expect_finite_differences("superposition", spec, gates <= Gates::kLogits ? "logits" : "weights",
                              gradient_name(gates));
    expect_finite_differences("superposition", spec, "local", "grad_local");
    expect_finite_differences("superposition", spec, "sparse", "grad_sparse");
    expect_finite_differences("superposition", spec, "compressed", "grad_compressed");
  }
}

}  // namespace
}  // namespace dk::test
