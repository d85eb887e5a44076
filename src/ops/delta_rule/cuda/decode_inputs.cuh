// The arguments of cuda_decode, and how one of its threads reads a token.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "ops/delta_rule/cuda/recurrent_step.cuh"
#include "platform/cuda/operand.cuh"

namespace dk::delta_rule {

struct DecodeArgs {
  DecodeArgs(const Problem& p, const Context& context, bool prefetch)
      : options(p),
        sequences(p.sequences),
        q(p.q, p.q.data),
        k(p.k, p.q.data),
        g(p.g, p.q.data),
        erase(p.erase, p.q.data),
        v(p.v, p.q.data),
        beta(p.beta, p.q.data),
        write(p.write, p.q.data),
        value_decay(p.value_decay, p.q.data),
        o(p.o, nullptr),
        initial_state(p.initial_state, nullptr),
        final_state(p.final_state, nullptr),
        a_log(p.a_log, p.q.data),
        dt_bias(p.dt_bias, p.q.data),
        head_divisor(p.tiled_heads ? p.key_heads : p.value_heads / p.key_heads),
        keys(static_cast<int>(p.key_dim)),
        values(static_cast<int>(p.value_dim)),
        tiled_heads(p.tiled_heads),
        prefetch(prefetch),
        error_flag(context.error_flag),
        o_view(p.o) {}

  static bool fit(const Problem& p) {
    for (const View<4>* view : {&p.q, &p.k, &p.v, &p.o, &p.g, &p.beta, &p.erase, &p.write,
                                &p.value_decay, &p.initial_state, &p.final_state}) {
      if (!cuda::Operand<4>::fits(*view)) return false;
    }
    return cuda::Operand<2>::fits(p.dt_bias) && p.sequences.tokens <= INT32_MAX;
  }

  StepOptions options;
  Sequences sequences;
  cuda::Operand<4> q, k, g, erase, v, beta, write, value_decay, o, initial_state, final_state;
  cuda::Operand<1> a_log;
  cuda::Operand<2> dt_bias;
  cuda::Divisor head_divisor;
  int keys, values;
  bool tiled_heads;
  bool prefetch;
  int32_t* error_flag;
  View<4> o_view;  // For zeroing rows
};

// Where a thread's key channel and value channel lie in token 0 of its row.
class DecodeInputs {
 public:
  __device__ __forceinline__ DecodeInputs(const DecodeArgs& a, uint32_t batch, int key, int value)
      : a_(a) {
    const uint32_t head = blockIdx.y;
    const uint32_t key_head =
        a.tiled_heads ? a.head_divisor.remainder(head) : a.head_divisor.quotient(head);
    q_ = a.q.at(batch, 0, key_head, key);
    k_ = a.k.at(batch, 0, key_head, key);
    g_ = a.g.at(batch, 0, head, key);
    erase_ = a.erase.at(batch, 0, head, key);
    v_ = a.v.at(batch, 0, head, value);
    beta_ = a.beta.at(batch, 0, head, value);
    write_ = a.write.at(batch, 0, head, value);
    value_decay_ = a.value_decay.at(batch, 0, head, value);
    a_log_ = a.a_log.at(head);
    dt_bias_ = a.dt_bias.at(head, key);
  }

  __device__ __forceinline__ void fetch(int token) {
    const auto from = [&](dk_dtype dtype, const cuda::Operand<4>& operand, const char* first) {
      return cuda::fetch(dtype, first + int64_t{token} * operand.stride[1]);
    };
    const StepOptions& types = a_.options;
    key = {from(types.qkv, a_.q, q_), from(types.qkv, a_.k, k_), from(types.g, a_.g, g_),
           cuda::fetch(types.dt_bias, dt_bias_), from(types.erase, a_.erase, erase_)};
    value = {from(types.qkv, a_.v, v_), from(types.beta, a_.beta, beta_),
             from(types.write, a_.write, write_),
             from(types.value_decay, a_.value_decay, value_decay_)};
    a_log = cuda::fetch(types.a_log, a_log_);
  }

  KeyBits key;
  ValueBits value;
  uint32_t a_log = 0;

 private:
  const DecodeArgs& a_;
  const char *q_, *k_, *g_, *erase_, *v_, *beta_, *write_, *value_decay_, *a_log_, *dt_bias_;
};

}  // namespace dk::delta_rule
