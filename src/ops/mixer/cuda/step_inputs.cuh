// What one thread of cuda_step reads of a tile of tokens. It fetches bits, and uses them later.
#pragma once

#include <cstdint>

#include "ops/mixer/cuda/step_args.cuh"
#include "platform/cuda/ptx_copy.cuh"

namespace dk::mixer::step {

// Up to kTile consecutive tokens of a sequence.
struct Tile {
  uint32_t batch;
  int first;  // In the row
  int count;
};

// One element of each token. `from` is that of the tile's first.
struct TokenBits {
  uint32_t bits[kTile];

  __device__ __forceinline__ void fetch(dk_dtype dtype, const char* from, int stride, int count) {
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      if (t >= count) break;
      bits[t] = cuda::fetch(dtype, from + int64_t{t} * stride);
    }
  }
};

// One channel of the convolution.
class Channel {
 public:
  __device__ __forceinline__ void fetch(const Args& a, int channel, const Tile& tile) {
    if (tile.count == 0) return;
    x_.fetch(a.options.qkv, a.qkv.at(tile.batch, tile.first, channel), a.qkv.stride[1], tile.count);
    const char* filter = a.conv_weight.at(channel);
#pragma unroll
    for (int d = 0; d < kTaps; ++d) {
      const int64_t tap = greater(a.width - 1 - d, 0);
      taps_[d] = cuda::fetch(a.weight_dtype, filter + tap * a.conv_weight.stride[1]);
    }
    bias_ = a.bias_dtype != 0 ? cuda::fetch(a.bias_dtype, a.conv_bias.at(channel)) : 0;
  }

  __device__ __forceinline__ void fetch_history(const Args& a, int channel, int64_t slot) {
    if (slot == kNoSlot || a.columns == 0) return;
    const char* row = a.conv_state.at(slot, channel);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const int column = greater(a.columns - kTaps + i, 0);
      window_[i] = cuda::fetch(a.history_dtype, row + int64_t{column} * a.conv_state.stride[2]);
    }
  }

  // Puts the inputs before the call in `inputs[0 ... kTaps)`, which lie kStride apart.
  template <int kStride>
  __device__ __forceinline__ void place_history(const Args& a, float* inputs) const {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) inputs[i * kStride] = cuda::widen(a.history_dtype, window_[i]);
  }

  // The same with `pending` journal entries, the first of which has the channel's input at
  // `logged`. Their part comes as copies in flight.
  template <int kStride>
  __device__ __forceinline__ void place_history(const Args& a, const float* logged, int pending,
                                                float* inputs) const {
    const int step = a.journal.stride[2] / static_cast<int>(sizeof(float));
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const int entry = pending - kTaps + i;
      if (i >= pending) inputs[(i - pending) * kStride] = cuda::widen(a.history_dtype, window_[i]);
      if (entry >= 0) cuda::copy_word_async(inputs + i * kStride, logged + int64_t{entry} * step);
    }
  }

  // Appends the tile's inputs to those, and calls `emit(t, output)` for each token.
  template <int kStride, class Emit>
  __device__ __forceinline__ void convolve(const Args& a, int count, float* inputs,
                                           const Emit& emit) const {
    float x[kTaps + kTile];
    float taps[kTaps];
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      x[i] = inputs[i * kStride];
      taps[i] = cuda::widen(a.weight_dtype, taps_[i]);
    }
    const float bias = cuda::widen(a.bias_dtype, bias_);
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      if (t >= count) break;
      inputs[(kTaps + t) * kStride] = x[kTaps + t] = cuda::widen(a.options.qkv, x_.bits[t]);
      float sum = bias;
#pragma unroll
      for (int d = kTaps - 1; d >= 0; --d) {
        if (d < a.width) sum = fmaf(taps[d], x[kTaps + t - d], sum);
      }
      emit(t, rounded(a.options.qkv, sum * cuda::fast_sigmoid(sum)));
    }
  }

 private:
  TokenBits x_ = {};
  uint32_t taps_[kTaps] = {};  // By distance
  uint32_t bias_ = 0;
  uint32_t window_[kTaps] = {};  // Newest last. Columns that the pool lacks are never used.
};

// The rest: a key channel's decay, or a value channel's factor in the norm.
class Gate {
 public:
  __device__ __forceinline__ void fetch_decay(const Args& a, int head, int key, const Tile& tile) {
    if (tile.count == 0) return;
    const delta_rule::StepOptions& types = a.options;
    raw_.fetch(types.g, a.g.at(tile.batch, tile.first, head, key), a.g.stride[1], tile.count);
    if (types.dt_bias != 0) weight_ = cuda::fetch(types.dt_bias, a.dt_bias.at(head, key));
    if (types.a_log != 0) other_ = cuda::fetch(types.a_log, a.a_log.at(head));
  }

  // Also fetches the beta of one token.
  __device__ __forceinline__ void fetch_gain(const Args& a, int head, int column, int token,
                                             const Tile& tile) {
    if (tile.count == 0) return;
    raw_.fetch(a.options.qkv, a.z.at(tile.batch, tile.first, head, column), a.z.stride[1],
               tile.count);
    weight_ = a.norm_dtype != 0 ? cuda::fetch(a.norm_dtype, a.norm_weight.at(column)) : 0;
    other_ = cuda::fetch(a.options.beta,
                         a.beta.at(tile.batch, tile.first + lesser(token, tile.count - 1), head));
  }

  [[nodiscard]] __device__ __forceinline__ float decay(const Args& a, int t) const {
    uint32_t g = raw_.bits[0];
#pragma unroll
    for (int i = 1; i < kTile; ++i) g = i == t ? raw_.bits[i] : g;
    return delta_rule::decay_factor(a.options, {.g = g, .dt_bias = weight_}, other_);
  }

  [[nodiscard]] __device__ __forceinline__ float gain(const Args& a, int t) const {
    return a.gain(weight_, cuda::widen(a.options.qkv, raw_.bits[t]));
  }

  [[nodiscard]] __device__ __forceinline__ float beta(const Args& a) const {
    return delta_rule::gate_factor(a.options.gate_form, a.options.beta, other_, true);
  }

 private:
  TokenBits raw_ = {};
  uint32_t weight_ = 0;
  uint32_t other_ = 0;
};

}  // namespace dk::mixer::step
