// The general CUDA kernel of the backward pass, in fp32.
//
// The gradients of q, k and v are the forward's scan with the tensors in other roles. That of a
// token's multiplier is the inner product of the state that it decays and that state's gradient,
// which run in opposite directions. The kernel here recomputes the states of a round of tokens from
// two levels of checkpoints, so a block keeps about 2 sqrt(rounds) tiles, and nothing cancels.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "ops/linear_attention/cuda/gate.cuh"
#include "ops/linear_attention/cuda/recurrent.h"
#include "ops/linear_attention_backward/cuda/decay_sums.h"
#include "ops/linear_attention_backward/kernels.h"
#include "ops/linear_attention_backward/scans.h"
#include "platform/cuda/device.h"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/math.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::linear_attention::backward {
namespace {

using cuda::kWarpSize;

constexpr int kRound = 8;  // Tokens, and warps
constexpr int kThreads = kRound * kWarpSize;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kRows = 2;  // Of a thread
constexpr int kColumns = 4;
constexpr int kKeys = 2 * kRound * kRows;  // Of a block
constexpr int kValues = kWarpSize / 2 * kColumns;

struct alignas(16) Share {
  float x[kRows * kColumns];
};

struct DecayPlan {
  DecayPlan(const Problem& p, const Context& context) : sums(p, 1, context.workspace) {
    const linear_attention::Problem& f = p.forward;
    const int64_t states = f.sequences.count * f.heads;
    if (sums.parts == 0 || states == 0) return;
    const int64_t room =
        int64_t{kBlocksPerMultiprocessor} * cuda::device_info(context.device.index).multiprocessors;
    value_tiles = ceil_div<int64_t>(f.value_dim, kValues);
    tiles = ceil_div<int64_t>(f.key_dim, kKeys) * value_tiles;
    if (!context.invariant) sums.parts = std::clamp<int64_t>(room / states, 1, tiles);
    tasks = states * sums.parts;
    blocks = lesser(tasks, room);
    const auto rounds = ceil_div<int64_t>(f.sequences.tokens, kRound);
    span = static_cast<int64_t>(std::ceil(std::sqrt(static_cast<double>(rounds))));
  }

  [[nodiscard]] size_t bytes() const {
    return sums.bytes() + blocks * 2 * span * kThreads * sizeof(Share);
  }

  DecaySums sums;
  int64_t value_tiles = 0;
  int64_t tiles = 0;
  int64_t tasks = 0;
  int64_t blocks = 0;
  int64_t span = 0;  // Rounds between the outer checkpoints, of which there are no more than that.
};

struct alignas(16) Token {
  float k[kKeys], q[kKeys];
  float v[kValues], grad_o[kValues];
  float products[kRound];  // By warp
  Multiplier gamma;
};

// One tile of one head's state, through one sequence.
class TileSweep {
 public:
  __device__ __forceinline__ TileSweep(const Problem& p, const Sequence& sequence, int64_t head,
                                       int64_t first_key, int64_t first_value)
      : p_(p),
        f_(p.forward),
        sequence_(sequence),
        head_(head),
        first_key_(first_key),
        first_value_(first_value) {}

  // `checkpoints` is this thread's first; the next lies a block further.
  __device__ __forceinline__ void run(int64_t n, int64_t span, Share* checkpoints, float* sums,
                                      bool continues) {
    const auto rounds = ceil_div<int64_t>(sequence_.length, kRound);
    if (rounds == 0) return;
    Share* inner = checkpoints + span * kThreads;
    Share state = {};
    Share gradient = {};
    if (f_.initial_state) add_from(state, f_.initial_state, n, head_);
    if (p_.grad_final_state) add_from(gradient, p_.grad_final_state, n, head_);
    const int64_t spans = ceil_div(rounds, span);
    keep(state, checkpoints, spans, 0, span);
    for (int64_t outer = spans - 1; outer >= 0; --outer) {
      const int64_t count = lesser(span, rounds - outer * span);
      keep(checkpoints[outer * kThreads], inner, count, outer * span, 1);
      for (int64_t i = count - 1; i >= 0; --i) {
        reverse(inner[i * kThreads], gradient, (outer * span + i) * kRound, sums, continues);
      }
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
  static __device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
  static __device__ __forceinline__ int row() { return (2 * warp() + lane() / 16) * kRows; }
  static __device__ __forceinline__ int column() { return lane() % 16 * kColumns; }
  static __device__ __forceinline__ Token* round() { return cuda::dynamic_shared<Token>(); }

  template <int kRank, class... Index>
  __device__ __forceinline__ void add_from(Share& to, const View<kRank>& view,
                                           Index... index) const {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int64_t key = first_key_ + row() + i / kColumns;
      const int64_t value = first_value_ + column() + i % kColumns;
      if (key >= f_.key_dim || value >= f_.value_dim) continue;
      to.x[i] += cuda::widen(view.dtype, cuda::fetch(view, view.offset(index..., key, value)));
    }
  }

  // Each warp brings one token. Those past the end change nothing.
  template <bool kWithGradients>
  __device__ __forceinline__ void stage(int64_t first) const {
    const int64_t token = sequence_.begin + first + warp();
    const bool exists = first + warp() < sequence_.length;
    const auto fetch = [&](const View<4>& view, int64_t channel, int64_t channels) -> uint32_t {
      if (!exists || channel >= channels) return 0;
      return cuda::fetch(view, view.offset(sequence_.batch, token, head_, channel));
    };
    const int64_t key = first_key_ + lane();
    const int64_t value = first_value_ + lane();
    const int64_t keys = kWithGradients ? f_.key_dim : 0;
    const int64_t values = kWithGradients ? f_.value_dim : 0;
    const uint32_t bits[] = {fetch(f_.k, key, f_.key_dim),
                             fetch(f_.v, value, f_.value_dim),
                             fetch(f_.v, value + kWarpSize, f_.value_dim),
                             fetch(f_.q, key, keys),
                             fetch(p_.grad_o, value, values),
                             fetch(p_.grad_o, value + kWarpSize, values)};
    const View<3> gates = gates_of(f_);
    const uint32_t gate =
        exists ? cuda::fetch(gates, gates.offset(sequence_.batch, token, head_)) : 0;
    __syncthreads();
    Token& to = round()[warp()];
    to.k[lane()] = cuda::widen(f_.q.dtype, bits[0]);
    to.v[lane()] = cuda::widen(f_.q.dtype, bits[1]);
    to.v[lane() + kWarpSize] = cuda::widen(f_.q.dtype, bits[2]);
    if constexpr (kWithGradients) {
      to.q[lane()] = static_cast<float>(f_.scale) * cuda::widen(f_.q.dtype, bits[3]);
      to.grad_o[lane()] = cuda::widen(f_.q.dtype, bits[4]);
      to.grad_o[lane() + kWarpSize] = cuda::widen(f_.q.dtype, bits[5]);
    }
    to.gamma = exists ? Multiplier::of(f_, gate) : Multiplier{1, false};
    __syncthreads();
  }

  // Adds keys values^T, before the decay or after it. Returns what was decayed.
  static __device__ __forceinline__ Share step(Share& state, const float* keys, const float* values,
                                               Multiplier gamma, bool adds_first) {
    const auto left = cuda::Vector<float, kRows>::load(keys + row());
    const auto right = cuda::Vector<float, kColumns>::load(values + column());
    Share decayed;
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      const float a = left[i / kColumns];
      const float b = right[i % kColumns];
      decayed.x[i] = adds_first ? state.x[i] + a * b : state.x[i];
      state.x[i] = gamma.times(decayed.x[i]);
      if (!adds_first) state.x[i] += a * b;
    }
    return decayed;
  }

  // Stores `count` states that lie `apart` rounds from each other.
  __device__ __forceinline__ void keep(Share state, Share* to, int64_t count, int64_t first_round,
                                       int64_t apart) const {
    to[0] = state;
    for (int64_t i = 1; i < count; ++i) {
      for (int64_t r = 0; r < apart; ++r, ++first_round) {
        stage<false>(first_round * kRound);
#pragma unroll 2
        for (int t = 0; t < kRound; ++t) {
          step(state, round()[t].k, round()[t].v, round()[t].gamma, f_.decay_last);
        }
      }
      to[i * kThreads] = state;
    }
  }

  __device__ __forceinline__ void reverse(Share state, Share& gradient, int64_t first, float* sums,
                                          bool continues) const {
    stage<true>(first);
    Share states[kRound];
#pragma unroll
    for (int t = 0; t < kRound; ++t) {
      states[t] = step(state, round()[t].k, round()[t].v, round()[t].gamma, f_.decay_last);
    }
    float products[kRound] = {};
#pragma unroll
    for (int t = kRound - 1; t >= 0; --t) {
      const Token& token = round()[t];
      const Share decayed = step(gradient, token.q, token.grad_o, token.gamma, !f_.decay_last);
#pragma unroll
      for (int i = 0; i < kRows * kColumns; ++i) products[t] += states[t].x[i] * decayed.x[i];
      if (p_.grad_history && first + t < sequence_.length) {
        add_from(gradient, p_.grad_history, sequence_.batch, sequence_.begin + first + t, head_);
      }
    }
    round()[lane() % kRound].products[warp()] =
        cuda::warp_sum<kWarpSize / kRound, kRound>(cuda::scattered_sum(products));
    __syncthreads();
    const int64_t t = first + threadIdx.x;
    if (threadIdx.x >= kRound || t >= sequence_.length) return;
    const Token& token = round()[threadIdx.x];
    float sum = 0;
    for (const float product : token.products) sum += product;
    if (f_.g) sum = token.gamma.times(sum);
    sums[t] = continues ? sums[t] + sum : sum;
  }

  const Problem& p_;
  const linear_attention::Problem& f_;
  Sequence sequence_;
  int64_t head_, first_key_, first_value_;
};

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    decay_kernel(const __grid_constant__ Problem p, const __grid_constant__ DecayPlan plan,
                 Share* checkpoints) {
  const linear_attention::Problem& f = p.forward;
  checkpoints += blockIdx.x * 2 * plan.span * kThreads + threadIdx.x;
  for (int64_t task = blockIdx.x; task < plan.tasks; task += gridDim.x) {
    const int64_t part = task % plan.sums.parts;
    const int64_t head = task / plan.sums.parts % f.heads;
    const int64_t n = task / plan.sums.parts / f.heads;
    const Sequence sequence = cuda::fetch_sequence(f.sequences, n);
    float* sums = plan.sums.at(part, head, sequence.batch * f.sequences.tokens + sequence.begin);
    for (int64_t tile = part; tile < plan.tiles; tile += plan.sums.parts) {
      TileSweep(p, sequence, head, tile / plan.value_tiles * kKeys,
                tile % plan.value_tiles * kValues)
          .run(n, plan.span, checkpoints, sums, tile != part);
    }
  }
}

// The launches use the workspace one after another.
size_t workspace_bytes(const Problem& p, const Context& context) {
  size_t bytes = DecayPlan(p, context).bytes();
  for (const recurrent::Job& job : jobs(p)) {
    if (job.out) bytes = greater(bytes, recurrent::workspace_bytes(p.forward, context, job));
  }
  return bytes;
}

void run(const Problem& p, const Context& context) {
  for (const recurrent::Job& job : jobs(p)) {
    if (job.out) recurrent::run(p.forward, context, job);
  }
  const DecayPlan plan(p, context);
  if (plan.span > 0) {
    auto* checkpoints = static_cast<char*>(context.workspace) + plan.sums.bytes();
    cuda::launch<decay_kernel>(context, {plan.blocks, kThreads, kRound * sizeof(Token)}, p, plan,
                               reinterpret_cast<Share*>(checkpoints));
  }
  add_decay_sums(p, context, plan.sums);
}

}  // namespace

constinit const Kernel<Problem> kCudaRecurrent = {.name = "cuda_recurrent",
                                                  .backend = Backend::kCuda,
                                                  .general = true,
                                                  .workspace_bytes = workspace_bytes,
                                                  .run = run};

}  // namespace dk::linear_attention::backward
