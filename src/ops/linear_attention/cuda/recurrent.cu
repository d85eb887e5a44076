// The general CUDA kernel: the recurrence, token by token, in fp32.
//
// A block keeps a tile of one head's state in registers. In each round, every warp stages one
// token, all step through those tokens, and every warp sums one token's outputs. An output is a sum
// of terms, one for each tile along the depth. A block takes several in turn; where that would
// leave SMs idle they are dealt out to parts, which a second launch adds in order.
#include <cstdint>

#include "ops/linear_attention/cuda/common.h"
#include "ops/linear_attention/cuda/recurrent_tile.cuh"
#include "ops/linear_attention/kernels.h"
#include "platform/cuda/device.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::linear_attention {
namespace recurrent {
namespace {

// The build for decoding has no history and does not fetch ahead, which makes room for more blocks.
constexpr int blocks_per_multiprocessor(bool decodes) { return decodes ? 3 : 2; }

struct Plan {
  Plan(const Problem& p, const Context& context, const Job& job)
      : width_tiles(ceil_div<int64_t>(job.width, kWidth)),
        depth_tiles(ceil_div<int64_t>(job.depth, kDepth)),
        summed_heads(p.heads / job.out_heads),
        terms(job.scan_count * summed_heads * depth_tiles),
        outputs(p.sequences.batch * p.sequences.tokens * job.out_heads * job.width) {
    decodes = !job.scans[job.scan_count - 1].history && !context.invariant &&
              p.sequences.batch * p.sequences.tokens <= kWarps * p.sequences.count;
    const int64_t columns = p.sequences.count * job.out_heads * width_tiles;
    const int64_t room = int64_t{blocks_per_multiprocessor(decodes)} *
                         cuda::device_info(context.device.index).multiprocessors;
    if (!context.invariant && columns > 0 && columns < room) parts = lesser(terms, room / columns);
    tasks = columns * parts;
    const int64_t token = parts * job.out_heads * job.width;
    if (terms == 1) return;
    sums = {context.workspace, DK_FLOAT32, {p.sequences.tokens * token, token, job.width, 1}};
  }

  int64_t width_tiles, depth_tiles, summed_heads, terms;
  int64_t outputs;
  View<4> sums;  // [batch, token, part and head, channel], if there are several terms
  bool decodes;
  int64_t parts = 1;
  int64_t tasks = 0;
};

struct Shared {
  Token round[kWarps];
  Term term;  // In registers it would crowd out the state.
};

__device__ __forceinline__ Term find_term(const Problem& p, const Job& job, const Plan& plan,
                                          int64_t task, int64_t turn, int32_t* error_flag) {
  const int64_t row = task / plan.width_tiles;
  const int64_t part = row % plan.parts;
  const int64_t index = part + turn * plan.parts;
  const int64_t tile = index / plan.depth_tiles;
  Term term;
  term.n = row / plan.parts / job.out_heads;
  term.sequence = p.sequences[term.n];
  cuda::report_faults(term.sequence, error_flag);
  term.scan = tile < plan.summed_heads ? 0 : 1;
  const Scan& scan = job.scans[term.scan];
  term.reverse = scan.reverse;
  term.write_scale = scan.write_scale;
  term.read_scale = scan.read_scale;
  const int64_t out_head = row / plan.parts % job.out_heads;
  term.head = out_head + tile - term.scan * plan.summed_heads;
  term.first_row = index % plan.depth_tiles * kDepth;
  term.first_column = task % plan.width_tiles * kWidth;
  term.rows = static_cast<int>(lesser<int64_t>(kDepth, job.depth - term.first_row));
  term.columns = static_cast<int>(lesser<int64_t>(kWidth, job.width - term.first_column));
  const auto track = [&](const View<4>& view, int64_t head, int64_t channel) -> Track {
    const int64_t size = view.dtype == DK_FLOAT32 ? 4 : 2;
    const int64_t first = view.offset(term.sequence.batch, term.token(0), head, channel);
    return {view.data == nullptr ? nullptr : static_cast<char*>(view.data) + first * size,
            view.stride[1] * (term.reverse ? -size : size), view.stride[3] * size};
  };
  const View<3> g = gates_of(p);
  term.gate = track({g.data, g.dtype, {g.stride[0], g.stride[1], g.stride[2]}}, term.head, 0);
  term.reader = track(scan.reader, term.head, term.first_row);
  term.writer = track(scan.writer, term.head, term.first_row);
  term.value = track(scan.value, term.head, term.first_column);
  term.out = track(job.out, out_head, term.first_column);
  term.sums = track(plan.sums, part * job.out_heads + out_head, term.first_column);
  term.continues = turn > 0;
  term.is_last = index + plan.parts >= plan.terms;
  term.completes = term.is_last && plan.parts == 1;
  return term;
}

// By one warp.
__device__ __forceinline__ void emit(const Job& job, const Term& term, const Token& token,
                                     int64_t step) {
  const int warps = ceil_div(term.rows, 2 * kRows);
#pragma unroll
  for (int first = 0; first < kWidth; first += kWarpSize) {
    const int j = first + cuda::fresh_lane();
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += warp < warps ? token.reads[warp][j] : 0;
    if (j >= term.columns) continue;
    sum *= term.read_scale;
    if (term.continues) sum += *reinterpret_cast<float*>(term.sums.at(step, j));
    cuda::store_as(term.completes ? job.out.dtype : dk_dtype{DK_FLOAT32},
                   (term.completes ? term.out : term.sums).at(step, j), sum);
  }
}

template <bool kDecodes>
__device__ __forceinline__ void add_term(const Problem& p, const Job& job, const Term& term) {
  const Scan& scan = job.scans[term.scan];
  const int64_t batch = term.sequence.batch;
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize);
  const bool decays_last = p.decay_last != scan.reverse;
  Token* round = cuda::dynamic_shared<Shared>()->round;
  TokenBits ahead;
  StateShare state(term);
  if (scan.from) state.load<false>(scan.from, term.n, term.head);
  if (!kDecodes) ahead.fetch(p, term, warp);
  const bool has_rows = warp * 2 * kRows < term.rows;

  for (int64_t first = 0; first < term.sequence.length; first += kWarps) {
    const auto steps = static_cast<int>(lesser<int64_t>(kWarps, term.sequence.length - first));
    TokenBits bits = ahead;
    if (kDecodes) bits.fetch(p, term, first + warp);
    if (warp < steps) bits.stage(p, term, round[warp]);
    if (!kDecodes) ahead.fetch(p, term, first + kWarps + warp);
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < steps && has_rows; ++i) {
      Token& token = round[i];
      const bool has_history = !kDecodes && scan.history;
      if (has_history && !scan.reverse) {
        state.store(scan.history, batch, term.token(first + i), term.head);
      }
      if (!decays_last) state.decay(token.gamma);
      if (!p.strict) state.write(token);
      state.read(token);
      if (p.strict) state.write(token);
      if (decays_last) state.decay(token.gamma);
      if (has_history && scan.reverse) {
        state.load<true>(scan.history, batch, term.token(first + i), term.head);
      }
    }
    __syncthreads();
    if (warp < steps) emit(job, term, round[warp], first + warp);
  }
  if (scan.to) state.store(scan.to, term.n, term.head);
}

__device__ __forceinline__ void zero_history_gaps(const Problem& p) {
  const View<5>& all = p.history;
#pragma unroll 1
  for (int64_t head = 0; head < p.heads; ++head) {
    const View<4> one = {static_cast<char*>(all.data) + all.offset(0, 0, head) * size_of(all.dtype),
                         all.dtype,
                         {0, all.stride[1], all.stride[3], all.stride[4]}};
    cuda::zero_gaps(p.sequences, one, p.key_dim, p.value_dim);
  }
}

template <bool kDecodes>
__global__ void __launch_bounds__(kThreads, blocks_per_multiprocessor(kDecodes))
    recurrent_kernel(const __grid_constant__ Problem p, const __grid_constant__ Job job,
                     const __grid_constant__ Plan plan, int32_t* error_flag) {
  cuda::wait_for_previous_grid();
  Term& term = cuda::dynamic_shared<Shared>()->term;
  for (int64_t task = blockIdx.x; task < plan.tasks; task += gridDim.x) {
    for (int64_t turn = 0, more = 1; more != 0; ++turn) {
      if (threadIdx.x == 0) term = find_term(p, job, plan, task, turn, error_flag);
      __syncthreads();
      if (!term.sequence.padding) add_term<kDecodes>(p, job, term);
      more = term.is_last ? 0 : 1;
      __syncthreads();
    }
  }
  cuda::zero_gaps(p.sequences, job.out, job.out_heads, job.width);
  if (!kDecodes && p.history && p.sequences.cu_seqlens) zero_history_gaps(p);
}

// A block takes 32 outputs, and each of its warps some of the parts.
__global__ void __launch_bounds__(kThreads)
    add_parts_kernel(const __grid_constant__ Sequences sequences, const __grid_constant__ Job job,
                     const __grid_constant__ Plan plan) {
  cuda::wait_for_previous_grid();
  float* shares = cuda::dynamic_shared<float>();
  for (int64_t first = int64_t{blockIdx.x} * kWarpSize; first < plan.outputs;
       first += int64_t{gridDim.x} * kWarpSize) {
    const int64_t output = first + threadIdx.x % kWarpSize;
    const int64_t row = output / job.width;
    const int64_t position = row / job.out_heads;
    const bool exists = output < plan.outputs && is_in_sequence(sequences, position);
    const int64_t each = job.out_heads * job.width;
    const int64_t at = position * plan.sums.stride[1] + output % each;
    float sum = 0;
#pragma unroll 8
    for (int64_t part = threadIdx.x / kWarpSize; part < (exists ? plan.parts : 0); part += kWarps) {
      sum += plan.sums.pointer<float>()[at + part * each];
    }
    shares[threadIdx.x] = sum;
    __syncthreads();
    if (exists && threadIdx.x < kWarpSize) {
      for (int warp = 1; warp < kWarps; ++warp) sum += shares[warp * kWarpSize + threadIdx.x];
      job.out.store(job.out.offset(position / sequences.tokens, position % sequences.tokens,
                                   row % job.out_heads, output % job.width),
                    sum);
    }
    __syncthreads();
  }
}

}  // namespace

size_t workspace_bytes(const Problem& p, const Context& context, const Job& job) {
  const Plan plan(p, context, job);
  return plan.terms == 1 ? 0 : plan.parts * plan.outputs * sizeof(float);
}

void run(const Problem& p, const Context& context, const Job& job) {
  const Plan plan(p, context, job);
  const cuda::LaunchShape shape = {lesser(greater<int64_t>(plan.tasks, 1), cuda::kMaxGridX),
                                   kThreads, sizeof(Shared), /*overlap=*/true};
  if (plan.decodes) {
    cuda::launch<recurrent_kernel<true>>(context, shape, p, job, plan, context.error_flag);
  } else {
    cuda::launch<recurrent_kernel<false>>(context, shape, p, job, plan, context.error_flag);
  }
  if (plan.parts == 1) return;
  const int64_t blocks = lesser(ceil_div<int64_t>(plan.outputs, kWarpSize), cuda::kMaxGridX);
  without_fallback([&] {
    cuda::launch<add_parts_kernel>(context,
                                   {blocks, kThreads, kThreads * sizeof(float), /*overlap=*/true},
                                   p.sequences, job, plan);
  });
}

}  // namespace recurrent

constinit const Kernel<Problem> kCudaRecurrent = {
    .name = "cuda_recurrent",
    .backend = Backend::kCuda,
    .general = true,
    .workspace_bytes =
        [](const Problem& p, const Context& context) {
          return recurrent::workspace_bytes(p, context, recurrent::forward_job(p));
        },
    .run = [](const Problem& p,
              const Context& context) { recurrent::run(p, context, recurrent::forward_job(p)); }};

}  // namespace dk::linear_attention
