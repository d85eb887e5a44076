// The backward pass's arithmetic, on one token's channels as a dense row of floats.
#pragma once

#include "deltakern/causal_conv.h"
#include "platform/cpu/simd_math.h"

namespace dk::causal_conv::backward::DK_ISA {

using namespace cpu::DK_ISA;  // NOLINT(google-build-using-namespace)

// A token among staged rows. Its neighbours lie `stride` floats, and one id, to either side.
struct Token {
  int64_t size;
  int64_t width;
  int64_t stride;
  const float* weights;  // The bias. Tap j lies (j + 1) * weight_stride further on.
  int64_t weight_stride;
  const int64_t* id;  // Optional.
  const float* input;
  float* grad;

  [[nodiscard]] DK_INLINE bool shares_id(int64_t distance) const {
    return id == nullptr || id[distance] == *id;
  }
  [[nodiscard]] DK_INLINE int64_t tap(int64_t distance) const {
    return (width - distance) * weight_stride;
  }
};

// Turns the token's grad_y into the gradient of the sum under the activation.
struct ThroughActivation {
  dk_activation activation;

  template <int kVectors>
  DK_INLINE void apply(const Token& token, int64_t first) const {
    Floats sums[kVectors];
    DK_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = load(token.weights + first + v * kLanes);
    for (int64_t distance = token.width - 1; distance >= 0; --distance) {
      if (!token.shares_id(-distance)) continue;
      const float* weights = token.weights + token.tap(distance) + first;
      const float* inputs = token.input - distance * token.stride + first;
      DK_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[v] = multiply_add(load(weights + v * kLanes), load(inputs + v * kLanes), sums[v]);
      }
    }
    float* grads = token.grad + first;
    if (activation == DK_ACTIVATION_RELU) {
      DK_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(grads + v * kLanes, sums[v] <= 0 ? Floats{} : load(grads + v * kLanes));
      }
      return;
    }
    Floats powers[kVectors];
    DK_UNROLL for (int v = 0; v < kVectors; ++v) powers[v] = -sums[v];
    exp_each(powers);
    DK_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats sigmoid = 1.0F / (1.0F + powers[v]);
      const Floats scaled = load(grads + v * kLanes) * sigmoid;
      store(grads + v * kLanes,
            multiply_add(scaled, multiply_add(-sums[v], sigmoid, sums[v]), scaled));
    }
  }
};

// Replaces the gradient of the token's sum by that of its input, from the outputs that lie
// [nearest, farthest] tokens later. Adds the input's terms to `sums`, if given, which is laid out
// like the weights.
struct ThroughFilter {
  int64_t nearest;
  int64_t farthest;
  float* sums;

  template <int kVectors>
  DK_INLINE void apply(const Token& token, int64_t first) const {
    Floats result[kVectors] = {};
    for (int64_t distance = farthest; distance >= nearest; --distance) {
      if (!token.shares_id(distance)) continue;
      const int64_t tap = token.tap(distance) + first;
      const float* grads = token.grad + distance * token.stride + first;
      DK_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t i = v * kLanes;
        const Floats grad = load(grads + i);
        result[v] = multiply_add(load(token.weights + tap + i), grad, result[v]);
        if (sums == nullptr) continue;
        store(sums + tap + i,
              multiply_add(load(token.input + first + i), grad, load(sums + tap + i)));
      }
    }
    DK_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t i = first + v * kLanes;
      if (sums != nullptr && nearest == 0) store(sums + i, load(sums + i) + load(token.grad + i));
      store(token.grad + i, result[v]);
    }
  }
};

// Memory that is prefetched in step with a row, an element for each channel.
struct Upcoming {
  const void* first;
  const void* second;
  int64_t element_bytes;
};

// Several vectors share each turn of the loop over taps, so no width needs code of its own. The
// arguments are copies, so that stores cannot alias them.
template <class Step>
DK_INLINE void apply_to_row(const Step step, const Token token, const Upcoming upcoming) {
  constexpr int kVectors = 8;
  int64_t i = 0;
  for (; i + kVectors * kLanes <= token.size; i += kVectors * kLanes) {
    DK_UNROLL for (int64_t j = 0; j < kVectors * kLanes; j += kCacheLine / 4) {
      prefetch(upcoming.first, (i + j) * upcoming.element_bytes);
      prefetch(upcoming.second, (i + j) * upcoming.element_bytes);
    }
    step.template apply<kVectors>(token, i);
  }
  for (; i < token.size; i += kLanes) step.template apply<1>(token, i);
}

DK_INLINE void add_row(float* to, const float* from, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) store(to + i, load(to + i) + load(from + i));
}

}  // namespace dk::causal_conv::backward::DK_ISA
