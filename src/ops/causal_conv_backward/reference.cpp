// The convolution's gradients in float64, one token at a time. Every other kernel is tested against
// them. With s[t] the sum under the activation, and over the taps that count:
//
//     ds[t] = grad_y[t] * activation'(s[t])
//     grad_x[t] = sum_j weight[j] * ds[t + W - 1 - j]
//     grad_weight[j] = sum_t ds[t] * x[t - W + 1 + j]
//     grad_bias = sum_t ds[t]
//
// Times before 0 are the initial state's. An input that the final state holds adds its gradient.
#include "ops/causal_conv/reference.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "ops/causal_conv_backward/kernels.h"
#include "platform/cpu/sequences.h"
#include "platform/cpu/threads.h"

namespace dk::causal_conv::backward {
namespace {

double through_activation(dk_activation activation, double sum, double grad) {
  if (activation == DK_ACTIVATION_SILU) {
    const double sigmoid = 1 / (1 + std::exp(-sum));
    return grad * sigmoid * (1 + sum * (1 - sigmoid));
  }
  return activation == DK_ACTIVATION_RELU && sum <= 0 ? 0 : grad;
}

// Takes one channel at a time, through all sequences.
class ChannelGradients {
 public:
  explicit ChannelGradients(const Problem& p)
      : p_(p), width_(p.forward.width), grad_sums_(width_), grad_weight_(width_) {}

  void run(int64_t d) {
    std::ranges::fill(grad_weight_, 0);
    grad_bias_ = 0;
    const Sequences& sequences = p_.forward.sequences;
    for (int64_t n = 0; n < sequences.count; ++n) run_sequence(n, d);
    for (int64_t j = 0; p_.grad_weight && j < width_; ++j) {
      p_.grad_weight.store(p_.grad_weight.offset(d, j), grad_weight_[j]);
    }
    if (p_.grad_bias) p_.grad_bias.store(p_.grad_bias.offset(d), grad_bias_);
  }

 private:
  // Last token first, so that the outputs which an input reaches are done before it.
  void run_sequence(int64_t n, int64_t d) {
    const ExactChannel channel(p_.forward, n, d);
    const int64_t columns = p_.initial_columns;
    const int64_t oldest = -std::max(columns, width_ - 1);
    for (int64_t t = channel.sequence().length - 1; t >= oldest; --t) {
      if (t >= 0 && p_.grad_y) take_output(channel, t);
      const double grad = from_outputs(channel, t) + from_final_state(channel, n, d, t);
      if (t >= 0 && p_.grad_x) p_.grad_x.store(channel.offset(p_.grad_x, t), grad);
      if (t < 0 && t >= -columns) {
        p_.grad_initial_state.store(p_.grad_initial_state.offset(n, d, columns + t), grad);
      }
    }
  }

  void take_output(const ExactChannel& channel, int64_t t) {
    double grad = 0;
    if (channel.has_output(t)) {
      grad = p_.grad_y.load<double>(channel.offset(p_.grad_y, t));
      grad_sums_[t % width_] = through_activation(p_.forward.activation, channel.sum(t), grad);
      grad_bias_ += grad_sums_[t % width_];
    }
    if (p_.grad_residual) p_.grad_residual.store(channel.offset(p_.grad_residual, t), grad);
  }

  // The gradient of input t. Also adds that input's terms to the weight's.
  double from_outputs(const ExactChannel& channel, int64_t t) {
    double grad = 0;
    for (int64_t j = 0; p_.grad_y && j < width_; ++j) {
      const int64_t output = t + width_ - 1 - j;
      if (output < 0 || output >= channel.sequence().length) continue;
      if (!channel.has_output(output) || channel.id(output) != channel.id(t)) continue;
      grad += channel.weight(j) * grad_sums_[output % width_];
      grad_weight_[j] += grad_sums_[output % width_] * channel.input(t);
    }
    return grad;
  }

  [[nodiscard]] double from_final_state(const ExactChannel& channel, int64_t n, int64_t d,
                                        int64_t t) const {
    const int64_t length = channel.sequence().length;
    const int64_t column = t - length + p_.final_columns;
    if (channel.sequence().padding || column < 0) return 0;
    if (channel.id(t) != channel.id(length - 1)) return 0;
    return p_.grad_final_state.load<double>(p_.grad_final_state.offset(n, d, column));
  }

  const Problem& p_;
  int64_t width_;
  std::vector<double> grad_sums_;  // ds[t] is at t mod W.
  std::vector<double> grad_weight_;
  double grad_bias_ = 0;
};

void zero_gaps(const Problem& p) {
  cpu::zero_gaps(p.forward.sequences, p.grad_x, p.forward.channels);
  cpu::zero_gaps(p.forward.sequences, p.grad_residual, p.forward.channels);
}

void run_reference(const Problem& p, const Context& /*context*/) {
  ChannelGradients gradients(p);
  zero_gaps(p);
  for (int64_t d = 0; d < p.forward.channels; ++d) gradients.run(d);
}

void run_threaded(const Problem& p, const Context& context) {
  const int64_t channels = p.forward.channels;
  const int64_t workers = std::min(channels, cpu::thread_count(context));
  const int64_t share = ceil_div(channels, workers);
  // Allocated first, so that running out of memory leaves the outputs untouched.
  std::vector<ChannelGradients> gradients(workers, ChannelGradients(p));
  zero_gaps(p);
  cpu::parallel_for(context, workers, [&](int64_t worker) {
    const int64_t end = std::min(channels, (worker + 1) * share);
    for (int64_t d = worker * share; d < end; ++d) gradients[worker].run(d);
  });
}

}  // namespace

constinit const Kernel<Problem> kCpuGeneral = {
    .name = "cpu_general", .backend = Backend::kCpu, .general = true, .run = run_threaded};

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run_reference};

}  // namespace dk::causal_conv::backward
