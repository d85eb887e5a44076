// What the warps of cuda_hopper_step read of a tile of tokens. Each reader finds its addresses when
// it is made, which may be before the data is there. It fetches bits, and uses them later.
#pragma once

#include <cstdint>

#include "ops/mixer/cuda/step_args.cuh"
#include "platform/cuda/ptx_global.cuh"

namespace dk::mixer::step {

using Halves = cuda::Vector<BFloat16, 4>;

// Up to kTile consecutive tokens of one member of the block's group.
struct Stint {
  const Args& a;
  const Course& turn;
  int member;
  int time;  // Of the first, in the sequence
  int count;

  // The tensor's element for token t.
  template <int kRank, class... Index>
  [[nodiscard]] __device__ __forceinline__ char* at(const cuda::Operand<kRank>& tensor, int t,
                                                    Index... index) const {
    return tensor.at(turn.batch, turn.begin + time + t, index...);
  }
  [[nodiscard]] __device__ __forceinline__ float* entry(int t, int element) const {
    return a.logged(turn.write_slot, turn.first_entry() + time + t, element);
  }
};

// Four adjacent channels of the convolution.
class Channels {
 public:
  Channels() = default;
  // They start at `channel` in qkv, and at `element` in a journal entry.
  __device__ __forceinline__ Channels(const Stint& s, int channel, int element)
      : channel_(channel),
        element_(element),
        x_(s.a.qkv.at(s.turn.batch, s.turn.begin + s.time) + channel * sizeof(BFloat16)),
        filters_(s.a.conv_weight.data + channel * sizeof(Halves)) {
    const Args& a = s.a;
    const int slot = s.turn.read_slot;
    const char* history = a.conv_state.at(slot, channel);
    // An entry holds its inputs as floats, whose upper halves are the inputs.
    const char* logged = reinterpret_cast<const char*>(a.logged(slot, 0, element)) + 2;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const int entry = s.turn.pending + s.time + i - kTaps;
      const bool in_call = s.time + i >= kTaps;
      const bool in_journal = entry >= 0;
      const int column = greater(a.columns + entry, 0);
      past_[i] = in_call      ? cuda::advance(x_, i - kTaps, a.qkv.stride[1])
                 : in_journal ? cuda::advance(logged, entry, a.journal.stride[2])
                              : cuda::advance(history, column, a.conv_state.stride[2]);
      strides_[i] = in_call ? 2 : (in_journal ? 4 : a.conv_state.stride[1]);
      exists_[i] = in_call || slot != kNoSlot;
    }
  }

  __device__ __forceinline__ void prefetch(const Stint& s) const {
    cuda::prefetch_to_l2(filters_);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (exists_[i]) cuda::prefetch_to_l2(past_[i]);
      if (i < s.count) cuda::prefetch_to_l2(cuda::advance(x_, i, s.a.qkv.stride[1]));
    }
  }

  __device__ __forceinline__ void fetch(const Stint& s) {
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      inputs_[kTaps + t] = {};
      if (t >= s.count) continue;
      inputs_[kTaps + t] = load<Halves>(cuda::advance(x_, t, s.a.qkv.stride[1]));
    }
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        fetched_[i][c] = exists_[i] ? load<uint16_t>(cuda::advance(past_[i], c, strides_[i])) : 0;
      }
    }
    taps_[0] = load<Taps>(filters_);
    taps_[1] = load<Taps>(filters_ + sizeof(Taps));
  }

  // Calls `emit(t, outputs)` for each token.
  template <class Emit>
  __device__ __forceinline__ void convolve(const Stint& s, const Emit& emit) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      inputs_[i] = {
          {fetched_[i][0] | fetched_[i][1] << 16U, fetched_[i][2] | fetched_[i][3] << 16U}};
    }
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      if (t >= s.count) break;
      float outputs[4];
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          sum = fmaf(taps_[c / 2][c % 2 * kTaps + tap], inputs_[t + 1 + tap][c], sum);
        }
        outputs[c] = sum * cuda::fast_sigmoid(sum);
      }
      Halves::pack(outputs).unpack(outputs);  // See rounded().
      emit(t, Floats::pack(outputs));
    }
  }

  // Writes the histories that `targets` ask for, and the inputs that the journal takes.
  __device__ __forceinline__ void store(const Stint& s, const int* targets) {
    const Args& a = s.a;
#pragma unroll 1
    for (int taken = 0;; ++taken) {
      if (const int slot = targets[taken]; slot != kNoSlot) store_history(a, slot);
      if (taken == s.count) break;
      if (s.turn.logs) {
        float inputs[4];
        inputs_[kTaps].unpack(inputs);
        Floats::pack(inputs).store_global(s.entry(taken, element_));
      }
#pragma unroll
      for (int i = 1; i < kTaps + kTile; ++i) inputs_[i - 1] = inputs_[i];
    }
  }

 private:
  using Taps = cuda::Vector<BFloat16, 2 * kTaps>;

  template <class T>
  static __device__ __forceinline__ T load(const char* from) {
    return *reinterpret_cast<const T*>(from);
  }

  // A pool has its channels dense, or each slot as a whole.
  __device__ __forceinline__ void store_history(const Args& a, int slot) const {
    auto* first = reinterpret_cast<BFloat16*>(a.conv_state.at(slot, channel_));
    if (a.conv_state.stride[1] != sizeof(BFloat16)) {
      return a.columns == kTaps ? store_rows<kTaps>(first) : store_rows<kTaps - 1>(first);
    }
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const int column = a.columns - kTaps + i;
      if (column >= 0)
        inputs_[i].store_global(cuda::advance(first, column, a.conv_state.stride[2]));
    }
  }

  template <int kColumns>
  __device__ __forceinline__ void store_rows(BFloat16* to) const {
    const auto bits = [&](int element) {
      const int c = element / kColumns;
      return inputs_[kTaps - kColumns + element % kColumns].words[c / 2] >> (c % 2 * 16) & 0xffffU;
    };
#pragma unroll
    for (int e = 0; e < 4 * kColumns; e += 4) {
      Halves{{bits(e) | bits(e + 1) << 16U, bits(e + 2) | bits(e + 3) << 16U}}.store_global(to + e);
    }
  }

  int channel_, element_;
  const char* x_;
  const char* filters_;
  // The inputs before the tile, newest last. Those that the pool lacks are never used.
  const char* past_[kTaps];
  int strides_[kTaps];
  bool exists_[kTaps];

  uint32_t fetched_[kTaps][4];
  Taps taps_[2];
  Halves inputs_[kTaps + kTile];
};

// The decays of one key for `count` tokens from `first` on.
class Decays {
 public:
  __device__ __forceinline__ Decays(const Stint& s, int key, int first, int count)
      : count_(count),
        g_(s.at(s.a.g, first, s.a.head(s.member), key)),
        bias_(s.a.dt_bias.at(s.a.head(s.member), key)),
        a_log_(s.a.a_log.at(s.a.head(s.member))) {}

  __device__ __forceinline__ void prefetch(const Args& a) const {
    if (a.options.dt_bias != 0) cuda::prefetch_to_l2(bias_);
    if (a.options.a_log != 0) cuda::prefetch_to_l2(a_log_);
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      if (t < count_) cuda::prefetch_to_l2(cuda::advance(g_, t, a.g.stride[1]));
    }
  }

  __device__ __forceinline__ void fetch(const Args& a) {
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      raw_[t] = t < count_ ? cuda::fetch(a.options.g, cuda::advance(g_, t, a.g.stride[1])) : 0;
    }
    bias_bits_ = a.options.dt_bias != 0 ? cuda::fetch(a.options.dt_bias, bias_) : 0;
    a_log_bits_ = a.options.a_log != 0 ? cuda::fetch(a.options.a_log, a_log_) : 0;
  }

  // Calls `emit(i, factor)` for each.
  template <class Emit>
  __device__ __forceinline__ void activate(const Args& a, const Emit& emit) {
#pragma unroll 1
    for (int t = 0; t < count_; ++t) {
      emit(t,
           delta_rule::decay_factor(a.options, {.g = raw_[0], .dt_bias = bias_bits_}, a_log_bits_));
#pragma unroll
      for (int i = 1; i < kTile; ++i) raw_[i - 1] = raw_[i];
    }
  }

 private:
  int count_;
  const char *g_, *bias_, *a_log_;
  uint32_t raw_[kTile], bias_bits_, a_log_bits_;
};

// A lane's four columns of token t in z or y.
__device__ __forceinline__ BFloat16* own_columns(const Stint& s, const cuda::Operand<4>& tensor,
                                                 int t) {
  return reinterpret_cast<BFloat16*>(s.at(tensor, t, s.a.head(s.member))) + 4 * cuda::lane_index();
}

// The factors of the gated norm that do not depend on o, for a warp's token if it is `wanted`.
class Gains {
 public:
  __device__ __forceinline__ Gains(const Stint& s, int t, bool wanted)
      : wanted_(wanted),
        z_(own_columns(s, s.a.z, t)),
        weights_(s.a.norm_weight.at(4 * cuda::lane_index())) {}

  __device__ __forceinline__ void prefetch(const Args& a) const {
    if (wanted_) cuda::prefetch_to_l2(z_);
    if (wanted_ && a.norm_dtype != 0) cuda::prefetch_to_l2(weights_);
  }

  __device__ __forceinline__ void fetch(const Args& a) {
    if (!wanted_) return;
    z_bits_ = Halves::load(z_);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (a.norm_dtype != 0)
        weight_bits_[c] = cuda::fetch(a.norm_dtype, weights_ + c * a.norm_weight.outer);
    }
  }

  __device__ __forceinline__ void store(const Args& a, float* row) const {
    if (!wanted_) return;
    float gains[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) gains[c] = a.gain(weight_bits_[c], z_bits_[c]);
    Floats::pack(gains).store(row + 4 * cuda::lane_index());
  }

 private:
  bool wanted_;
  const BFloat16* z_;
  const char* weights_;
  Halves z_bits_ = {};
  uint32_t weight_bits_[4] = {};
};

}  // namespace dk::mixer::step
