// The convolution ahead of a relay's scan, and the norm behind it.
//
// They have half of the card's SMs for both, so instructions bound them and not memory. Unlike
// their ops' own kernels they take one dtype and one width, and have no branch among a task's
// tokens. A warp takes one task at a time, earliest tokens first, and blockIdx.y is the sequence.
#pragma once

#include <cstdint>

#include "ops/causal_conv/cuda/filter.cuh"
#include "ops/gated_norm/cuda/pieces.cuh"
#include "platform/cuda/operand.cuh"
#include "platform/cuda/ptx_relay.cuh"
#include "platform/cuda/relay.h"

namespace dk::mixer::relay {

using cuda::Relay;

// For both kernels: blocks of two sizes may not fit on one SM, and the norm would start late.
inline constexpr int kSideThreads = 320;

// A warp keeps its group of channels if there are enough warps, and so its weights.
struct Share {
  __device__ __forceinline__ explicit Share(int groups) {
    if (count >= groups) count -= count % groups;
  }

  // Warps from `count` on have no task.
  int count = static_cast<int>(gridDim.x * kSideThreads / cuda::kWarpSize);
  int index = static_cast<int>((blockIdx.x * kSideThreads + threadIdx.x) / cuda::kWarpSize);
};

// A lane's part of a sequence's rows. Tokens are counted from the sequence's first.
struct Column {
  __device__ __forceinline__ Column(BFloat16* first, int64_t token_stride)
      : first(reinterpret_cast<char*>(first)),
        token_bytes(static_cast<int>(token_stride * sizeof(BFloat16))) {}

  [[nodiscard]] __device__ __forceinline__ BFloat16* at(int token) const {
    return reinterpret_cast<BFloat16*>(first + int64_t{token} * token_bytes);
  }

  char* first;
  int token_bytes;
};

class ConvolutionAhead {
 public:
  static constexpr int kChannels = 4;  // Of a lane

  // The counts of a tile: one for each task. The first tile also has the sequence's first tokens,
  // with a channel to each lane.
  static DK_INLINE int tasks_of_tile(const causal_conv::Problem& p, int64_t tile) {
    return Relay::kTokens / kTokens * groups(p) + (tile == 0 ? starts(p) : 0);
  }

  __device__ __forceinline__ ConvolutionAhead(const causal_conv::Problem& p, const Relay& relay)
      : p_(p), relay_(relay) {}

  __device__ __forceinline__ void run_starts(int32_t* error_flag) const {
    const Share share(1);
    // From the last warp down, as the first ones have the rest of that tile.
    for (int task = share.count - 1 - share.index; task < starts(p_); task += share.count) {
      const int channel = task * cuda::kWarpSize + lane_;
      if (channel < p_.channels) {
        causal_conv::convolve_start(p_, blockIdx.y, channel, kHalo, error_flag);
      }
      report(0);
    }
  }

  __device__ __forceinline__ void run_rest(bool dense_weights) {
    const Sequence sequence = cuda::fetch_sequence(p_.sequences, blockIdx.y);
    const auto length = static_cast<int>(sequence.length);
    const int stretches = round_up(length, Relay::kTokens) / kTokens;
    const Share share(groups(p_));
    if (share.index >= share.count) return;
    const int step = greater(share.count / groups(p_), 1);
    // With fewer warps than groups, the scan has to wait for the last of these rounds.
    for (int group = share.index % groups(p_); group < groups(p_); group += share.count) {
      const int channel = (group * cuda::kWarpSize + lane_) * kChannels;
      const bool works = channel < p_.channels && !sequence.padding;
      const int own = works ? channel : 0;
      const Column x(p_.x.pointer<BFloat16>(sequence.batch, sequence.begin) + own, p_.x.stride[1]);
      const Column y(p_.y.pointer<BFloat16>(sequence.batch, sequence.begin) + own, p_.y.stride[1]);
      causal_conv::load_filters(p_, own, dense_weights, filters_);
      for (int stretch = share.index / groups(p_); stretch < stretches; stretch += step) {
        const int token = stretch * kTokens;
        if (works && token < length) {
          // Lanes 0 and 16 begin the two lines of the warp's row.
          const int ahead = token + step * kTokens + lane_ % kTokens;
          if (ahead < length) cuda::prefetch_to_l2(x.at(ahead));
          convolve(x, y, token, length);
        }
        report(token);
      }
    }
  }

 private:
  using Vector = cuda::Vector<BFloat16, kChannels>;
  static constexpr int kTokens = 16;  // Of a task
  static constexpr int kHalo = causal_conv::kHalo;

  static DK_INLINE int starts(const causal_conv::Problem& p) {
    return ceil_div(static_cast<int>(p.channels), cuda::kWarpSize);
  }
  static DK_INLINE int groups(const causal_conv::Problem& p) {
    return ceil_div(static_cast<int>(p.channels), cuda::kWarpSize * kChannels);
  }

  __device__ __forceinline__ void convolve(Column x, Column y, int token, int length) const {
    Vector inputs[kHalo + kTokens];
#pragma unroll
    for (int i = 0; i < kHalo + kTokens; ++i) {
      const int t = token + i - kHalo;
      inputs[i] = Vector::load(x.at(i < kHalo ? greater(t, 0) : lesser(t, length - 1)));
    }
    float windows[kChannels][causal_conv::kMaxTaps] = {};
#pragma unroll
    for (int i = 0; i < kHalo + kTokens; ++i) {
      float outputs[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        causal_conv::push(windows[c], inputs[i][c]);
        outputs[c] = filters_[c].apply(windows[c] + kHalo, causal_conv::kAllTaps);
      }
      if (i < kHalo) continue;
      causal_conv::activate(DK_ACTIVATION_SILU, outputs);
      const int t = token + i - kHalo;
      cuda::store_if(t < length && (i >= 2 * kHalo || token > 0), y.at(t),
                     bit_cast<uint2>(Vector::pack(outputs)));
    }
  }

  __device__ __forceinline__ void report(int token) const {
    __syncwarp();
    if (lane_ == 0) cuda::count_down(relay_.at(blockIdx.y, token), 1);
  }

  const causal_conv::Problem& p_;
  const Relay& relay_;
  int lane_ = static_cast<int>(threadIdx.x) % cuda::kWarpSize;
  causal_conv::Filter filters_[kChannels];
};

// In place. A lane has a piece of one head, and a head has 2^lane_bits lanes.
class NormBehind {
 public:
  __device__ __forceinline__ NormBehind(const gated_norm::Problem& p, const Relay& relay,
                                        int lane_bits)
      : p_(p), relay_(relay), lane_bits_(lane_bits) {}

  __device__ __forceinline__ void run(const Sequence& sequence) const {
    const int length = sequence.padding ? 0 : static_cast<int>(sequence.length);
    const int lane = static_cast<int>(threadIdx.x) % cuda::kWarpSize;
    const int channel = lane % (1 << lane_bits_) * gated_norm::kPiece;
    const gated_norm::Affine affine(p_, channel);
    const int warp_heads = cuda::kWarpSize >> lane_bits_;
    const int groups = ceil_div(static_cast<int>(p_.heads), warp_heads);
    const Share share(groups);
    if (share.index >= share.count) return;
    const int step = greater(share.count / groups, 1) * kTokens;
    for (int group = share.index % groups; group < groups; group += share.count) {
      const int head = group * warp_heads + (lane >> lane_bits_);
      const bool works = head < p_.heads && channel < p_.channels;
      const auto column = [&](const View<4>& view) {
        return Column(view.pointer<BFloat16>(sequence.batch, sequence.begin, works ? head : 0) +
                          (works ? channel : 0),
                      view.stride[1]);
      };
      const Column y = column(p_.y);
      const Column z = column(p_.z);
      for (int token = share.index / groups * kTokens; token < length; token += step) {
        normalise(affine, y, z, token, works ? length - token : 0);
      }
    }
  }

 private:
  using Vector = cuda::Vector<BFloat16>;
  static constexpr int kTokens = 4;  // Of a task
  static constexpr int kPiece = gated_norm::kPiece;

  // The lane has the first `rows` tokens.
  __device__ __forceinline__ void normalise(const gated_norm::Affine& affine, Column y, Column z,
                                            int token, int rows) const {
    Vector gates[kTokens] = {};
    Vector inputs[kTokens] = {};
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (i < rows) gates[i] = Vector::load(z.at(token + i));
    }
    while (!cuda::is_zero(relay_.at(blockIdx.y, token))) cuda::pause_for_counter();
    float squares[kTokens] = {};
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (i < rows) inputs[i] = Vector::load(y.at(token + i));
    }
#pragma unroll
    for (int i = 0; i < kTokens * kPiece; ++i) {
      const float value = inputs[i / kPiece][i % kPiece];
      squares[i / kPiece] += value * value;
    }
#pragma unroll 1
    for (int bit = 0; bit < lane_bits_; ++bit) {
#pragma unroll
      for (float& sum : squares) sum += __shfl_xor_sync(cuda::kAllLanes, sum, 1 << bit);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      float x[kPiece];
      float values[kPiece];
      inputs[i].unpack(x);
      gates[i].unpack(values);
      affine.apply(p_.gate, x, rsqrtf(squares[i] * per_channel_ + eps_), values);
      cuda::store_if(i < rows, y.at(token + i), bit_cast<uint4>(Vector::pack(values)));
    }
  }

  const gated_norm::Problem& p_;
  const Relay& relay_;
  int lane_bits_;
  float per_channel_ = 1.0F / static_cast<float>(p_.channels);
  float eps_ = static_cast<float>(p_.eps);
};

}  // namespace dk::mixer::relay
