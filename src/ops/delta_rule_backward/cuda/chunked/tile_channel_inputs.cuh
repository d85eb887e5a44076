// A lane's q, k and gates for one block of 16 tokens, when gates may differ by channel.
#pragma once

#include "ops/delta_rule_backward/cuda/chunked/tile.cuh"

namespace dk::delta_rule::backward {

// Two channels of four tokens, in any dtype.
class GateBits {
 public:
  __device__ __forceinline__ void fetch(const StepContext& c, Tensor gate, dk_dtype dtype,
                                        const Place& place, int block) {
    if (dtype == DK_FLOAT32) {
      c.fetch(gate, place, block, words_);
      return;
    }
    uint32_t narrow[4];
    c.fetch(gate, place, block, narrow);
#pragma unroll
    for (int t = 0; t < 4; ++t) words_[t].x = narrow[t];
  }

  [[nodiscard]] __device__ __forceinline__ Block widen(dk_dtype dtype) const {
    if (dtype == DK_BFLOAT16) return unpack<BFloat16>();
    if (dtype == DK_FLOAT16) return unpack<Float16>();
    return make_block(
        [&](int h, int t) { return __uint_as_float(h == 0 ? words_[t].x : words_[t].y); });
  }

 private:
  template <class T>
  [[nodiscard]] __device__ __forceinline__ Block unpack() const {
    return make_block([&](int h, int t) { return cuda::unpack_half<T>(words_[t].x, h); });
  }

  uint2 words_[4] = {};
};

__device__ __forceinline__ void store_gate(const StepContext& c, Tensor tensor, const Place& place,
                                           int block, const Block& values) {
  const Rows gate = c.step.tensors[tensor];
  const int rows = c.has_channel(place) ? c.step.rows - place.token(block) : 0;
  const auto store = [&]<class T>(T /*type*/) {
    char* first = cuda::advance(row_of(gate, place.token(block)), c.channel(place), sizeof(T));
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const float pair[2] = {at(values, 0, t), at(values, 1, t)};
      auto* to = reinterpret_cast<T*>(cuda::advance(first, t, gate.token_bytes));
      if (t < rows) cuda::Vector<T, 2>::pack(pair).store_global(to);
    }
  };
  if (gate) cuda::with_element_type(gate.dtype, store);
}

struct InputBits {
  uint32_t q[4], k[4];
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
    Block k;
    Block raw_g;  // With dt_bias.
    Block log_decay;
    Block raw_erase, erase_gate;
    Roles<Block> roles;
  };

  [[nodiscard]] __device__ __forceinline__ Values read(const InputBits& bits, const Place& place,
                                                       int block) const {
    const TokenTable& table = c_.shared.table;
    Values v;
    v.raw_g = bits.g.widen(p_.g.dtype);
    const auto activate = [&](bool has_bias, auto function) {
      const int rows = c_.step.rows - place.token(block);
      for_block([&](int h, int t) {
        if (has_bias) at(v.raw_g, h, t) += bias_[h];
        const float log_decay = function(at(v.raw_g, h, t));
        at(v.log_decay, h, t) = t < rows ? log_decay : 0.0F;
      });
    };
    if (!p_.g_per_channel) {
      const Quad per_head = table.log_decay.of(place, block);
      v.log_decay = make_block([&](int /*h*/, int t) { return per_head[t]; });
    } else if (p_.decay_form == DK_DECAY_LOG) {
      activate(false, [&](float raw) { return raw * cuda::kLog2E; });
    } else if (p_.decay_form == DK_DECAY_SOFTPLUS) {
      activate(true, [&](float raw) { return activate_.softplus(raw); });
    } else {
      activate(true, [&](float raw) { return activate_.bounded(raw); });
    }

    if constexpr (kErases) {
      v.erase_gate = v.raw_erase = bits.erase.widen(p_.erase.dtype);
      if (p_.gate_form != DK_GATE_ACTIVATED) {
        const float ceiling = gate_ceiling(p_.gate_form);
        v.erase_gate = make_block(
            [&](int h, int t) { return ceiling * cuda::fast_sigmoid(at(v.raw_erase, h, t)); });
      }
    }
    const Quad read = table.read.of(place, block);
    const Quad erase = table.erase.of(place, block);
    const Quad write = table.write.of(place, block);
    for_block([&](int h, int t) {
      const float key = at(v.k, h, t) = cuda::unpack_half<BFloat16>(bits.k[t], h);
      at(v.roles.read, h, t) = cuda::unpack_half<BFloat16>(bits.q[t], h) * read[t];
      at(v.roles.erase, h, t) = key * erase[t] * (kErases ? at(v.erase_gate, h, t) : 1.0F);
      at(v.roles.write, h, t) = key * write[t];
    });
    return v;
  }

  // Turns the gradients of log decays into those of g, and adds those of the lane's first
  // `rows` tokens to each channel's two shares.
  __device__ __forceinline__ void to_raw_decay(const Values& v, int rows, Block& gradients,
                                               float (&shares)[4]) const {
    const auto apply = [&](dk_decay_form form) {
      for_block([&](int h, int t) {
        const float2 slopes = activate_.slopes(form, at(v.raw_g, h, t), at(v.log_decay, h, t));
        float& gradient = at(gradients, h, t);
        if (t < rows) shares[2 * h + 1] += gradient * slopes.y;
        if (t < rows) shares[2 * h] += gradient * slopes.x;
        gradient *= slopes.x;
      });
    };
    if (p_.decay_form == DK_DECAY_SOFTPLUS) apply(DK_DECAY_SOFTPLUS);
    if (p_.decay_form == DK_DECAY_BOUNDED) apply(DK_DECAY_BOUNDED);
  }

  __device__ __forceinline__ void to_raw_erase(const Values& v, Block& gradients) const {
    if (p_.gate_form == DK_GATE_ACTIVATED) return;
    const float ceiling = gate_ceiling(p_.gate_form);
    for_block([&](int h, int t) {
      at(gradients, h, t) *= ceiling * cuda::fast_sigmoid_slope(at(v.raw_erase, h, t));
    });
  }

 private:
  const StepContext& c_;
  const delta_rule::Problem& p_;
  chunked::DecayActivation activate_;
  float bias_[2];
};

}  // namespace dk::delta_rule::backward
