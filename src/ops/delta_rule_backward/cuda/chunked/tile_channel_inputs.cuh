// A lane's q, k and gates for one block of 16 tokens, when gates may differ by channel.
#pragma once

#include "ops/delta_rule_backward/cuda/chunked/gate_slope.cuh"
#include "ops/delta_rule_backward/cuda/chunked/tile.cuh"

namespace dk::delta_rule::backward {

// Two channels of four tokens, in any dtype.
class GateBits {
 public:
  __device__ __forceinline__ void fetch(const StepContext& c, Tensor gate, dk_dtype dtype,
                                        const Place& place, int block) {
    const bool wide = dtype == DK_FLOAT32;
    c.fetch(gate, place, block, wide ? 4 : 2, [&](bool valid, int t, const char* from) {
      cuda::load_if(valid && wide, words_[t], from);
      cuda::load_if(valid && !wide, words_[t][0], from);
    });
  }

  [[nodiscard]] __device__ __forceinline__ Block widen(dk_dtype dtype) const {
    if (dtype == DK_BFLOAT16) return unpack<BFloat16>();
    if (dtype == DK_FLOAT16) return unpack<Float16>();
    return make_block([&](int h, int t) { return __uint_as_float(words_[t][h]); });
  }

 private:
  template <class T>
  [[nodiscard]] __device__ __forceinline__ Block unpack() const {
    return make_block([&](int h, int t) { return cuda::unpack_half<T>(words_[t][0], h); });
  }

  uint32_t words_[4][2] = {};
};

__device__ __forceinline__ void store_gate(const StepContext& c, Tensor tensor, const Place& place,
                                           int block, const Block& values) {
  const Rows gate = c.step.tensors[tensor];
  const int rows = c.rows_of(place, block);
  const auto store = [&]<class T>(T /*type*/) {
    char* first = c.address(gate, place, block, sizeof(T));
#pragma unroll
    for (int t = 0; t < 4; ++t, first = cuda::advance(first, 1, gate.token_bytes)) {
      const float pair[2] = {at(values, 0, t), at(values, 1, t)};
      if (t < rows) cuda::Vector<T, 2>::pack(pair).store_global(reinterpret_cast<T*>(first));
    }
  };
  if (gate) cuda::with_element_type(gate.dtype, store);
}

struct InputBits {
  uint32_t q[4] = {};
  uint32_t k[4] = {};
  GateBits g, erase;

  template <bool kErases>
  __device__ __forceinline__ void fetch(const StepContext& c, const Place& place, int block) {
    c.fetch(kQ, place, block, q);
    c.fetch(kK, place, block, k);
    if (c.p.g_per_channel) g.fetch(c, kChannelG, c.p.g.dtype, place, block);
    if constexpr (kErases) erase.fetch(c, kChannelErase, c.p.erase.dtype, place, block);
  }
};

// The decay of a lane's channels within 16 tokens. Only products are taken, so no bound is needed.
struct BlockDecays {
  Block each;
  Block from_start;  // From before the lane's first token to after this one.
  Block to_end;      // From after this token to after the lane's last.
  // Over the neighbouring 4 tokens, and over the other 8.
  float other[2][2];
  float whole[2];

  __device__ __forceinline__ explicit BlockDecays(const Block& log_decay) {
    for_block([&](int h, int t) {
      at(each, h, t) = cuda::fast_exp2(at(log_decay, h, t));
      at(from_start, h, t) = at(each, h, t) * (t == 0 ? 1.0F : at(from_start, h, t - 1));
    });
    for_block([&](int h, int back) {
      const int t = 3 - back;
      at(to_end, h, t) = t == 3 ? 1.0F : at(each, h, t + 1) * at(to_end, h, t + 1);
    });
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      whole[h] = at(from_start, h, 3);
#pragma unroll
      for (int level = 0; level < 2; ++level) {
        other[level][h] = __shfl_xor_sync(cuda::kAllLanes, whole[h], 1 << level);
        whole[h] *= other[level][h];
      }
    }
  }

  // Doubling a run of 4 << level tokens, what the later half reads passes through the earlier half,
  // and what the earlier half writes through the later.
  static __device__ __forceinline__ bool is_later(const Place& place, int level) {
    return (place.quad >> level & 1) != 0;
  }
  [[nodiscard]] __device__ __forceinline__ float for_reads(const Place& place, int level,
                                                           int h) const {
    return is_later(place, level) ? other[level][h] : 1.0F;
  }
  [[nodiscard]] __device__ __forceinline__ float for_writes(const Place& place, int level,
                                                            int h) const {
    return is_later(place, level) ? 1.0F : other[level][h];
  }
};

// The three roles of tile.cuh's formula, or their gradients.
template <class Values>
struct Roles {
  Values read, erase, write;
};

// Activates the gates of a step.
template <bool kErases>
class ChannelInputs {
 public:
  __device__ __forceinline__ ChannelInputs(const StepContext& c, const Place& place)
      : c_(c), p_(c.p), activate_(p_, c.step.head) {
    const int channel = c.channel(place);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool given = p_.dt_bias && c.has_channel(place);
      bias_[h] = given ? p_.dt_bias.load<float>(p_.dt_bias.offset(c.step.head, channel + h)) : 0.0F;
    }
  }

  struct Values {
    Roles<Block> roles;
    Block log_decay;
    // What is needed only at the end waits rounded, in fewer registers. Slopes are only for raw
    // gates, and those of g are 0 past the end.
    Operand k, erase_gate, erase_slope, g_slope, a_log_slope;
  };

  [[nodiscard]] __device__ __forceinline__ Values read(const InputBits& bits, const Place& place,
                                                       int block) const {
    const TokenTable& table = c_.table;
    Values v = {};
    const Block g = bits.g.widen(p_.g.dtype);
    const auto activate = [&](dk_decay_form form) {
      const int rows = c_.step.rows - place.token(block);
      Block slopes[2];
      for_block([&](int h, int t) {
        const float raw = form == DK_DECAY_LOG ? at(g, h, t) : at(g, h, t) + bias_[h];
        const float log_decay = activate_(form, raw);
        const float2 both = activate_.slopes(form, raw, t < rows ? log_decay : -INFINITY);
        at(v.log_decay, h, t) = t < rows ? log_decay : 0.0F;
        at(slopes[0], h, t) = both.x;
        at(slopes[1], h, t) = both.y;
      });
      if (form == DK_DECAY_LOG) return;
      v.g_slope = cuda::round_to<BFloat16>(slopes[0]);
      v.a_log_slope = cuda::round_to<BFloat16>(slopes[1]);
    };
    if (!p_.g_per_channel) {
      const Quad per_head = table.log_decay.of(place, block);
      v.log_decay = make_block([&](int /*h*/, int t) { return per_head[t]; });
    } else if (p_.decay_form == DK_DECAY_LOG) {
      activate(DK_DECAY_LOG);
    } else if (p_.decay_form == DK_DECAY_SOFTPLUS) {
      activate(DK_DECAY_SOFTPLUS);
    } else {
      activate(DK_DECAY_BOUNDED);
    }

    Block gate = bits.erase.widen(p_.erase.dtype);
    if (kErases && p_.gate_form != DK_GATE_ACTIVATED) {
      const auto erase = [&](int h, int t) {
        return SlopedGate::of(p_.gate_form, at(gate, h, t), true);
      };
      v.erase_slope =
          cuda::round_to<BFloat16>(make_block([&](int h, int t) { return erase(h, t).slope; }));
      gate = make_block([&](int h, int t) { return erase(h, t).value; });
    }
    v.erase_gate = cuda::round_to<BFloat16>(gate);
    v.k = to_operand(bits.k[0], bits.k[1], bits.k[2], bits.k[3]);
    const Quad read = table.read.of(place, block);
    const Quad erase = table.erase.of(place, block);
    const Quad write = table.write.of(place, block);
    for_block([&](int h, int t) {
      const float key = cuda::unpack_half<BFloat16>(bits.k[t], h);
      at(v.roles.read, h, t) = cuda::unpack_half<BFloat16>(bits.q[t], h) * read[t];
      at(v.roles.erase, h, t) = key * erase[t] * (kErases ? at(gate, h, t) : 1.0F);
      at(v.roles.write, h, t) = key * write[t];
    });
    return v;
  }

  // Turns the gradients of log decays into those of g, and adds to each channel's two shares.
  __device__ __forceinline__ void to_raw_decay(const Values& v, Block& gradients,
                                               float (&shares)[4]) const {
    if (p_.decay_form == DK_DECAY_LOG) return;
    for_block([&](int h, int t) {
      float& gradient = at(gradients, h, t);
      shares[2 * h + 1] += gradient * at(v.a_log_slope, h, t);
      gradient *= at(v.g_slope, h, t);
      shares[2 * h] += gradient;
    });
  }

  __device__ __forceinline__ void to_raw_erase(const Values& v, Block& gradients) const {
    if (p_.gate_form == DK_GATE_ACTIVATED) return;
    for_block([&](int h, int t) { at(gradients, h, t) *= at(v.erase_slope, h, t); });
  }

 private:
  const StepContext& c_;
  const delta_rule::Problem& p_;
  chunked::DecayActivation activate_;
  float bias_[2];
};

}  // namespace dk::delta_rule::backward
