// The general CUDA kernel of the backward pass: the recurrence, token by token, in fp32.
//
//     prepare     normalised and activated inputs, as dense planes          by token
//     scan        S forwards and D backwards, leaving u, its gradient,      by head and columns
//                 and a checkpoint of each for every 64 tokens
//     values      the gradients of v, beta and write                        by token
//     segment     sums over S and D, recomputed from the checkpoints        by segment and rows
//     keys        the gradients of q, k, erase and the decays               by token
//     parameters  the gradients of a_log and dt_bias                        by head
//
// Every sum has a fixed order, and a sequence is cut up from its own start. So its bits depend
// neither on the run nor on the rest of the batch.
#include <cstddef>
#include <cstdint>

#include "ops/delta_rule_backward/cuda/recurrent/scan.cuh"
#include "ops/delta_rule_backward/cuda/recurrent/segment.cuh"
#include "ops/delta_rule_backward/cuda/recurrent/tokens.cuh"
#include "ops/delta_rule_backward/kernels.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::delta_rule::backward {
namespace recurrent {
namespace {

constexpr int kMaxKeyDim = ScanShape::kKeys * kWarpSize;

// Calls `work(item, head)` for each item and value head, on one warp each.
template <class Work>
__device__ __forceinline__ void share_among_warps(const Job& job, int64_t items, const Work& work) {
  const int64_t heads = job.p.forward.value_heads;
  const int64_t first = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  for (int64_t task = first; task < items * heads; task += int64_t{gridDim.x} * kWarps) {
    work(task / heads, task % heads);
  }
}

__global__ void __launch_bounds__(kThreads) prepare_kernel(const __grid_constant__ Job job) {
  const Problem& p = job.p;
  const delta_rule::Problem& f = p.forward;
  share_among_warps(job, f.sequences.batch * f.sequences.tokens,
                    [&](int64_t token, int64_t head) { prepare_token(job, token, head); });
  const auto zero_gaps = [&](const View<4>& view, int64_t heads, int64_t channels) {
    if (view) cuda::zero_gaps(f.sequences, view, heads, channels);
  };
  zero_gaps(p.grad_q, f.key_heads, f.key_dim);
  zero_gaps(p.grad_k, f.key_heads, f.key_dim);
  zero_gaps(p.grad_v, f.value_heads, f.value_dim);
  zero_gaps(p.grad_g, f.value_heads, job.decay_channels());
  zero_gaps(p.grad_beta, f.value_heads, f.beta_per_channel ? f.value_dim : 1);
  zero_gaps(p.grad_erase, f.value_heads, f.erase_per_channel ? f.key_dim : 1);
  zero_gaps(p.grad_write, f.value_heads, f.write_per_channel ? f.value_dim : 1);
  zero_gaps(p.grad_value_decay, f.value_heads, f.value_dim);
}

__global__ void __launch_bounds__(kThreads)
    scan_kernel(const __grid_constant__ Job job, ScanShape shape) {
  const int64_t slices = shape.slices(job.values.size);
  const int64_t heads = job.p.forward.value_heads;
  for (int64_t task = blockIdx.x; task < scan_tasks(job, shape); task += gridDim.x) {
    const int64_t sequence_head = task / slices / 2;
    Scan(job, shape, sequence_head / heads, sequence_head % heads, task % slices,
         task / slices % 2 != 0)
        .run();
  }
}

template <bool kKeys>
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ Job job) {
  share_among_warps(job, job.p.forward.sequences.tile_count(kFinishTokens),
                    [&](int64_t tile, int64_t head) {
                      const Finisher finisher(job, tile, head);
                      if constexpr (kKeys) {
                        finisher.finish_keys();
                      } else {
                        finisher.finish_values();
                      }
                    });
}

template <bool kColumnsDecay>
__global__ void __launch_bounds__(kThreads)
    segment_kernel(const __grid_constant__ Job job, bool transposed, int64_t slices,
                   int64_t tasks) {
  const delta_rule::Problem& f = job.p.forward;
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const Tile tile(f.sequences, task / slices / f.value_heads, kSegment);
    if (tile.tokens == 0 || tile.sequence.padding) continue;
    Segment<kColumnsDecay>(job, transposed, tile, task / slices % f.value_heads,
                           task % slices * kSegmentRows)
        .run();
  }
}

// A block for each head. Its warps take the channels of g in turn.
__global__ void __launch_bounds__(kThreads) parameters_kernel(const __grid_constant__ Job job) {
  const Problem& p = job.p;
  const int64_t head = blockIdx.x;
  const int64_t tiles = p.forward.sequences.tile_count(kFinishTokens);
  const int warp = static_cast<int>(threadIdx.x / kWarpSize);
  DecayGradient<float> total;
  for (int64_t c = warp; c < job.decay_channels(); c += kWarps) {
    const DecayGradient<float>* shares = job.shares + (head * job.decay_channels() + c) * tiles;
    const float raw = channel_sum(tiles, [&](int64_t i) { return shares[i].raw; });
    total.a_log += channel_sum(tiles, [&](int64_t i) { return shares[i].a_log; });
    total.raw += raw;
    if (p.grad_dt_bias && p.dt_bias_per_channel && lane() == 0)
      p.grad_dt_bias.store(p.grad_dt_bias.offset(head, c), raw);
  }
  auto* totals = cuda::dynamic_shared<DecayGradient<float>>();
  if (lane() == 0) totals[warp] = total;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int other = 1; other < kWarps; ++other) {
    total.raw += totals[other].raw;
    total.a_log += totals[other].a_log;
  }
  if (p.grad_dt_bias && !p.dt_bias_per_channel)
    p.grad_dt_bias.store(p.grad_dt_bias.offset(head), total.raw);
  if (p.grad_a_log) p.grad_a_log.store(p.grad_a_log.offset(head), total.a_log);
}

// Cuts a workspace into a job's arrays. Without memory, it only adds up their sizes.
class Planner {
 public:
  Planner(const Problem& p, void* memory)
      : p_(p), f_(p.forward), memory_(static_cast<char*>(memory)) {}

  Job plan() {
    const int64_t keys = f_.key_dim;
    const int64_t values = f_.value_dim;
    const bool sums_parameters = p_.grad_a_log || p_.grad_dt_bias;
    Job job = {.p = p_, .keys = {keys}, .values = {values}};
    job.keys.update = plane(keys, /*by_key_head=*/true);
    job.keys.query = plane(keys, /*by_key_head=*/true);
    job.keys.erase = f_.erase ? plane(keys) : job.keys.update;
    if (f_.g) job.keys.decay = gate(keys, f_.g_per_channel);
    for (Plane* each : {&job.values.update, &job.values.query, &job.values.erase})
      *each = plane(values);
    if (f_.value_decay) job.values.decay = plane(values);
    if (f_.beta) job.beta = gate(values, f_.beta_per_channel);

    job.key_gradients.update = plane(keys);
    job.key_gradients.query = plane(keys);
    if (f_.erase) job.key_gradients.erase = plane(keys);
    if (p_.grad_g || sums_parameters) job.key_gradients.decay = plane(keys);
    if (p_.grad_value_decay) job.value_gradients.decay = plane(values);
    job.states = checkpoints();
    job.grad_states = checkpoints();
    if (sums_parameters) {
      job.shares = take<DecayGradient<float>>(f_.value_heads * job.decay_channels() *
                                              f_.sequences.tile_count(kFinishTokens));
    }
    return job;
  }

  [[nodiscard]] size_t bytes() const { return used_; }

 private:
  [[nodiscard]] int64_t tokens() const { return f_.sequences.batch * f_.sequences.tokens; }

  template <class T>
  T* take(int64_t count) {
    T* array = memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + used_);
    used_ += round_up<size_t>(count * sizeof(T), DK_WORKSPACE_ALIGNMENT);
    return array;
  }

  Plane plane(int64_t channels, bool by_key_head = false) {
    const int64_t heads = by_key_head ? f_.key_heads : f_.value_heads;
    const int64_t width = round_up<int64_t>(channels, 4);
    return {take<float>(tokens() * heads * width), heads, width, by_key_head};
  }

  Plane gate(int64_t channels, bool per_channel) {
    Plane result = plane(per_channel ? channels : 1);
    result.uniform = !per_channel;
    return result;
  }

  // A checkpoint lies at least a segment after its sequence's start, so no two share an index.
  View<4> checkpoints() {
    const int64_t count =
        f_.sequences.tokens > kSegment ? ceil_div<int64_t>(tokens(), kSegment) : 0;
    const int64_t state = f_.key_dim * f_.value_dim;
    return {take<float>(count * f_.value_heads * state),
            DK_FLOAT32,
            {f_.value_heads * state, state, f_.value_dim, 1}};
  }

  const Problem& p_;
  const delta_rule::Problem& f_;
  char* memory_;
  size_t used_ = 0;
};

cuda::LaunchShape blocks(int64_t tasks, int64_t shared_bytes = 0) {
  return {lesser(tasks, cuda::kMaxGridX), kThreads, shared_bytes};
}

void launch_segments(const Job& job, bool transposed, const Context& context) {
  const delta_rule::Problem& f = job.p.forward;
  const int64_t slices = ceil_div<int64_t>(transposed ? f.value_dim : f.key_dim, kSegmentRows);
  const int64_t tasks = f.sequences.tile_count(kSegment) * f.value_heads * slices;
  if (f.value_decay) {
    cuda::launch<segment_kernel<true>>(context, blocks(tasks, Segment<true>::kSharedBytes), job,
                                       transposed, slices, tasks);
  } else {
    cuda::launch<segment_kernel<false>>(context, blocks(tasks, Segment<false>::kSharedBytes), job,
                                        transposed, slices, tasks);
  }
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  return p.forward.key_dim <= kMaxKeyDim ? accepts()
                                         : declines("K is above 512, the limit on CUDA");
}

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  Planner planner(p, nullptr);
  planner.plan();
  return planner.bytes();
}

void run(const Problem& p, const Context& context) {
  const delta_rule::Problem& f = p.forward;
  Job job = Planner(p, context.workspace).plan();
  job.error_flag = context.error_flag;
  const auto warps = [&](int64_t items) {
    return blocks(ceil_div<int64_t>(items * f.value_heads, kWarps));
  };
  const cuda::LaunchShape finishers = warps(f.sequences.tile_count(kFinishTokens));
  const ScanShape shape(f.key_dim);

  cuda::launch<prepare_kernel>(context, warps(f.sequences.batch * f.sequences.tokens), job);
  cuda::launch<scan_kernel>(
      context, blocks(scan_tasks(job, shape), int64_t{2} * shape.round_bytes()), job, shape);
  cuda::launch<finish_kernel<false>>(context, finishers, job);
  launch_segments(job, /*transposed=*/false, context);
  if (p.grad_value_decay) launch_segments(job, /*transposed=*/true, context);
  cuda::launch<finish_kernel<true>>(context, finishers, job);
  if (p.grad_a_log || p.grad_dt_bias) {
    cuda::launch<parameters_kernel>(
        context, {f.value_heads, kThreads, kWarps * sizeof(DecayGradient<float>)}, job);
  }
}

}  // namespace
}  // namespace recurrent

constinit const Kernel<Problem> kCudaRecurrent = {.name = "cuda_recurrent",
                                                  .backend = Backend::kCuda,
                                                  .general = true,
                                                  .supports = recurrent::supports,
                                                  .workspace_bytes = recurrent::workspace_bytes,
                                                  .run = recurrent::run};

}  // namespace dk::delta_rule::backward
