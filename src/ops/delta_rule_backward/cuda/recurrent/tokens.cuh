// The work between the caller's tensors and the planes. Each function is run by one whole warp.
#pragma once

#include "ops/delta_rule_backward/cuda/recurrent/job.cuh"

namespace dk::delta_rule::backward::recurrent {

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

// The sum of `term(channel)` over the channels, in every lane.
template <class Term>
__device__ __forceinline__ float channel_sum(int64_t channels, const Term& term) {
  float sum[1] = {};
#pragma unroll 4
  for (int64_t c = lane(); c < channels; c += kWarpSize) sum[0] += term(c);
  cuda::warp_sums<kWarpSize>(sum);
  return sum[0];
}

// One token and head of a caller's tensor.
struct TensorRow {
  const View<4>& view;
  int64_t start;

  __device__ __forceinline__ TensorRow(const View<4>& tensor, int64_t batch, int64_t token,
                                       int64_t head)
      : view(tensor), start(tensor.offset(batch, token, head)) {}
  __device__ __forceinline__ float operator()(int64_t channel) const {
    return view.load<float>(start + channel * view.stride[3]);
  }
  __device__ __forceinline__ void store(int64_t channel, float value) const {
    view.store(start + channel * view.stride[3], value);
  }
};

// What normalisation multiplies a row of q or k by.
__device__ __forceinline__ float inverse_norm(const delta_rule::Problem& f, const TensorRow& x) {
  if (!f.normalize_qk) return 1;
  const float squares = channel_sum(f.key_dim, [&](int64_t c) { return x(c) * x(c); });
  return 1 / std::sqrt(squares + static_cast<float>(f.qk_eps));
}

// Fills the planes of one token and value head, and those of the key head with the same number.
__device__ __forceinline__ void prepare_token(const Job& job, int64_t index, int64_t head) {
  const delta_rule::Problem& f = job.p.forward;
  const int64_t batch = index / f.sequences.tokens;
  const int64_t token = index % f.sequences.tokens;
  const auto fill = [&](const Plane& plane, int64_t channels, const auto& value) {
    if (plane.data == nullptr) return;
    float* row = plane.at(index, {head, head}, 0);
#pragma unroll 1
    for (int64_t c = lane(); c < plane.width; c += kWarpSize) {
      row[c] = plane.uniform || c < channels ? value(plane.uniform ? 0 : c) : 0;
    }
  };
  const TokenGates<float> gates = {f, batch, token, head};
  const TensorRow v(f.v, batch, token, head);
  fill(job.values.update, f.value_dim, [&](int64_t c) { return gates.write(c) * v(c); });
  fill(job.values.query, f.value_dim, TensorRow(job.p.grad_o, batch, token, head));
  fill(job.values.decay, f.value_dim,
       [&](int64_t c) { return std::exp(gates.log_value_decay(c)); });
  fill(job.beta, f.value_dim, [&](int64_t c) { return gates.beta(c); });
  fill(job.keys.decay, f.key_dim, [&](int64_t c) { return std::exp(gates.log_decay(c)); });
  if (f.erase) {
    const TensorRow k(f.k, batch, token, job.head(head).key);
    const float factor = inverse_norm(f, k);
    fill(job.keys.erase, f.key_dim, [&](int64_t c) { return gates.erase(c) * (factor * k(c)); });
  }
  if (head >= f.key_heads) return;
#pragma unroll 1
  for (int is_query = 0; is_query < 2; ++is_query) {
    const TensorRow x(is_query != 0 ? f.q : f.k, batch, token, head);
    const float factor = inverse_norm(f, x) * (is_query != 0 ? static_cast<float>(f.scale) : 1);
    fill(is_query != 0 ? job.keys.query : job.keys.update, f.key_dim,
         [&](int64_t c) { return factor * x(c); });
  }
}

// Stores the gradients of one tile of kFinishTokens and one value head. Those of a padding
// sequence are zeros.
class Finisher {
 public:
  __device__ __forceinline__ Finisher(const Job& job, int64_t number, int64_t head)
      : job_(job),
        p_(job.p),
        f_(job.p.forward),
        number_(number),
        tile_(f_.sequences, number, kFinishTokens),
        head_(job.head(head)) {}

  // After the scans. It also multiplies what they left by beta, as the segments need it.
  __device__ __forceinline__ void finish_values() const {
    const Axis& values = job_.values;
    const int64_t size = f_.value_dim;
#pragma unroll 1
    for (int t = 0; t < tile_.tokens; ++t) {
      float* error = values.update.at(tile_.first + t, head_, 0);
      float* grad_u = values.erase.at(tile_.first + t, head_, 0);
      const TensorRow v = row(f_.v, t);
      const TokenGates<float> gates = {f_, tile_.sequence.batch, position(t), head_.value};
      store(
          p_.grad_beta, t, size, f_.beta_per_channel,
          [&](int64_t c) { return grad_u[c] * error[c]; },
          [&](int64_t c, float x) { return raw(t).beta(c, x); });
      if (f_.beta && !tile_.sequence.padding) {
#pragma unroll 1
        for (int64_t c = lane(); c < size; c += kWarpSize) {
          const float beta = *job_.beta.at(tile_.first + t, head_, c);
          const float u = beta * error[c];
          grad_u[c] *= beta;
          error[c] = u;
        }
      }
      store(
          p_.grad_write, t, size, f_.write_per_channel, [&](int64_t c) { return grad_u[c] * v(c); },
          [&](int64_t c, float x) { return raw(t).write(c, x); });
      store(
          p_.grad_v, t, size, true, [&](int64_t c) { return grad_u[c]; },
          [&](int64_t c, float x) { return x * gates.write(c); });
    }
  }

  // After the segments. It takes q and k of the key head that has this value head's number.
  __device__ __forceinline__ void finish_keys() const {
    if (job_.key_gradients.decay.data != nullptr) finish_decay();
#pragma unroll 1
    for (int t = 0; t < tile_.tokens; ++t) {
      store(
          p_.grad_value_decay, t, f_.value_dim, true,
          [&](int64_t c) { return read(job_.value_gradients.decay, t, c); },
          [](int64_t, float x) { return x; });
      store(
          p_.grad_erase, t, f_.key_dim, f_.erase_per_channel,
          [&](int64_t c) {
            return read(job_.key_gradients.erase, t, c) * read(job_.keys.update, t, c);
          },
          [&](int64_t c, float x) { return raw(t).erase(c, x); });
#pragma unroll 1
      for (int is_query = 0; is_query < 2 && head_.value < f_.key_heads; ++is_query)
        finish_query_or_key(t, is_query != 0);
    }
  }

 private:
  __device__ __forceinline__ int64_t position(int t) const {
    return tile_.sequence.begin + tile_.offset + t;
  }
  __device__ __forceinline__ TensorRow row(const View<4>& view, int t) const {
    return {view, tile_.sequence.batch, position(t), head_.value};
  }
  __device__ __forceinline__ float read(const Plane& plane, int t, int64_t channel) const {
    return *plane.at(tile_.first + t, head_, channel);
  }
  __device__ __forceinline__ TokenGateGradients<float> raw(int t) const {
    return {f_, tile_.sequence.batch, position(t), head_.value};
  }

  // Stores convert(channel, gradient(channel)), or that of the sum if the tensor has no channels.
  template <class Gradient, class Convert>
  __device__ __forceinline__ void store(const View<4>& view, int t, int64_t channels,
                                        bool per_channel, const Gradient& gradient,
                                        const Convert& convert) const {
    if (!view) return;
    const bool used = !tile_.sequence.padding;
    const float sum = used && !per_channel ? channel_sum(channels, gradient) : 0;
    const TensorRow out = row(view, t);
#pragma unroll 1
    for (int64_t c = lane(); c < (per_channel ? channels : 1); c += kWarpSize) {
      out.store(c, used ? convert(c, per_channel ? gradient(c) : sum) : 0);
    }
  }

  __device__ __forceinline__ void finish_decay() const {
    const Plane& gradients = job_.key_gradients.decay;
    const bool used = !tile_.sequence.padding;
    const int64_t channels = job_.decay_channels();
    // Every lane enters, as a g per head takes a sum over the warp.
#pragma unroll 1
    for (int64_t c = lane(); c < round_up<int64_t>(channels, kWarpSize); c += kWarpSize) {
      DecayGradient<float> share;
#pragma unroll 1
      for (int t = 0; t < tile_.tokens; ++t) {
        const auto gradient = [&](int64_t i) { return read(gradients, t, i); };
        const float sum = used && !f_.g_per_channel ? channel_sum(f_.key_dim, gradient) : 0;
        if (c >= channels) continue;
        const DecayGradient<float> own =
            used ? raw(t).decay(c, f_.g_per_channel ? gradient(c) : sum) : DecayGradient<float>{};
        if (p_.grad_g) row(p_.grad_g, t).store(c, own.raw);
        share.raw += own.raw;
        share.a_log += own.a_log;
      }
      if (job_.shares == nullptr || c >= channels) continue;
      job_.shares[(head_.value * channels + c) * f_.sequences.tile_count(kFinishTokens) + number_] =
          share;
    }
  }

  __device__ __forceinline__ void finish_query_or_key(int t, bool is_query) const {
    const int64_t group = f_.value_heads / f_.key_heads;
    const int64_t first_head = f_.tiled_heads ? head_.value : head_.value * group;
    const int64_t head_step = f_.tiled_heads ? f_.key_heads : 1;
    const AxisGradients& planes = job_.key_gradients;
    const Plane& plane = is_query ? planes.query : planes.update;
    // The group's sums replace the gradients of its first head, which no other warp reads.
    float* sums = plane.at(tile_.first + t, {first_head, 0}, 0);
    const TensorRow x = row(is_query ? f_.q : f_.k, t);
    float factor = 1;
    float along = 0;
    if (!tile_.sequence.padding) {
      factor = inverse_norm(f_, x);
#pragma unroll 1
      for (int64_t c = lane(); c < f_.key_dim; c += kWarpSize) {
        float sum = 0;
#pragma unroll 1
        for (int64_t i = 0, head = first_head; i < group; ++i, head += head_step) {
          sum += *plane.at(tile_.first + t, {head, 0}, c);
          if (is_query || !f_.erase) continue;
          const TokenGates<float> gates = {f_, tile_.sequence.batch, position(t), head};
          sum += gates.erase(c) * *planes.erase.at(tile_.first + t, {head, 0}, c);
        }
        sums[c] = is_query ? sum * static_cast<float>(f_.scale) : sum;
      }
      if (f_.normalize_qk)
        along = channel_sum(f_.key_dim, [&](int64_t c) { return factor * x(c) * sums[c]; });
    }
    store(
        is_query ? p_.grad_q : p_.grad_k, t, f_.key_dim, true, [&](int64_t c) { return sums[c]; },
        [&](int64_t c, float sum) {
          return f_.normalize_qk ? unnormalized_gradient(factor * x(c), sum, along, factor) : sum;
        });
  }

  const Job& job_;
  const Problem& p_;
  const delta_rule::Problem& f_;
  int64_t number_;
  Tile tile_;
  Head head_;
};

}  // namespace dk::delta_rule::backward::recurrent
