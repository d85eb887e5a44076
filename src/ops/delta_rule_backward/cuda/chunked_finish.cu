// The last launches of the backward pass on tensor cores.
#include "ops/delta_rule_backward/cuda/chunked/builds.h"
#include "ops/delta_rule_backward/cuda/chunked/gate_slope.cuh"
#include "platform/cuda/launch.cuh"

namespace dk::delta_rule::backward {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / cuda::kWarpSize;

// Takes the gradient of write * v, which waits in grad_v, to its factors. A block has one token, a
// warp one head at a time, and a lane four channels. Where that gradient is 0, as for tokens of no
// sequence, the factors may hold anything.
__global__ void __launch_bounds__(kThreads) write_kernel(const __grid_constant__ Problem p) {
  using Four = cuda::Vector<BFloat16, 4>;
  const delta_rule::Problem& f = p.forward;
  const unsigned batch = blockIdx.x / static_cast<unsigned>(f.sequences.tokens);
  const unsigned token = blockIdx.x % static_cast<unsigned>(f.sequences.tokens);
  const auto lane = static_cast<int>(threadIdx.x % cuda::kWarpSize);
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  for (int64_t head = threadIdx.x / cuda::kWarpSize; head < f.value_heads; head += kWarps) {
    float sum = 0.0F;
    for (int channel = 4 * lane; channel < f.value_dim; channel += 4 * cuda::kWarpSize) {
      auto* grad_v = p.grad_v.pointer<BFloat16>(batch, token, head) + channel;
      const Four gradient = Four::load(grad_v);
      const Four v = Four::load(f.v.pointer<BFloat16>(batch, token, head) + channel);
      const int64_t at = f.write.offset(batch, token, head, channel);
      float raw[4];
      if (f.write_per_channel) {
        cuda::with_element_type(f.write.dtype, [&]<class T>(T /*type*/) {
          cuda::Vector<T, 4>::load(static_cast<const T*>(f.write.data) + at).unpack(raw);
        });
      } else {
        raw[0] = raw[1] = raw[2] = raw[3] = f.write.load<float>(at);
      }
      float by_v[4];
      float by_write[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto [gate, slope] = SlopedGate::of(f.gate_form, raw[i], false);
        by_v[i] = gradient[i] == 0 ? 0.0F : gradient[i] * gate;
        by_write[i] = gradient[i] == 0 ? 0.0F : gradient[i] * v[i] * slope;
        sum += by_write[i];
      }
      Four::pack(by_v).store_global(grad_v);
      if (!p.grad_write || !f.write_per_channel) continue;
      cuda::with_element_type(p.grad_write.dtype, [&]<class T>(T /*type*/) {
        T* to = p.grad_write.pointer<T>(batch, token, head) + channel;
        cuda::Vector<T, 4>::pack(by_write).store_global(to);
      });
    }
    if (!p.grad_write || f.write_per_channel) continue;
    sum = cuda::warp_sum(sum);
    if (lane == 0) p.grad_write.store(p.grad_write.offset(batch, token, head), sum);
  }
}

// Adds up one head's shares of the gradients of dt_bias and a_log, in a fixed order. Each of a
// channel's `threads / channels` threads takes some of the tiles.
constexpr int kSumThreads = 1024;

__global__ void __launch_bounds__(kSumThreads)
    decay_parameters_kernel(const __grid_constant__ Problem p,
                            const __grid_constant__ TileWork work) {
  auto* parts = cuda::dynamic_shared<float2>();
  const auto head = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  const auto channels = static_cast<int>(TileWork::share_channels(p.forward));
  const int used = kSumThreads / channels * channels;
  const auto* shares = reinterpret_cast<const float2*>(work.shares_of(p.forward, head, 0));
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  float2 sum = {};
#pragma unroll 8
  for (int64_t i = thread; thread < used && i < work.trail.tiles * channels; i += used) {
    sum = {sum.x + shares[i].x, sum.y + shares[i].y};
  }
  parts[thread] = sum;
  __syncthreads();
  if (p.grad_dt_bias && p.dt_bias_per_channel && thread < channels) {
    float total = 0.0F;
    for (int i = thread; i < used; i += channels) total += parts[i].x;
    p.grad_dt_bias.store(p.grad_dt_bias.offset(head, thread), total);
  }
  if (thread >= cuda::kWarpSize) return;
  float totals[2] = {};
  for (int i = thread; i < used; i += cuda::kWarpSize) {
    totals[0] += parts[i].x;
    totals[1] += parts[i].y;
  }
  cuda::warp_sums<cuda::kWarpSize>(totals);
  if (thread > 0) return;
  if (p.grad_dt_bias && !p.dt_bias_per_channel) {
    p.grad_dt_bias.store(p.grad_dt_bias.offset(head), totals[0]);
  }
  if (p.grad_a_log) p.grad_a_log.store(p.grad_a_log.offset(head), totals[1]);
}

}  // namespace

void finish_write(const Problem& p, const Context& context) {
  const Sequences& sequences = p.forward.sequences;
  cuda::launch<write_kernel>(
      context, {sequences.batch * sequences.tokens, kThreads, 0, /*overlap=*/true}, p);
}

void finish_decay_parameters(const Problem& p, const Context& context, const TileWork& work) {
  cuda::launch<decay_parameters_kernel>(
      context, {p.forward.value_heads, kSumThreads, kSumThreads * sizeof(float2), /*overlap=*/true},
      p, work);
}

}  // namespace dk::delta_rule::backward
