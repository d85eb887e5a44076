// The general CUDA backward pass: any width, strides and dtypes, a thread to a channel. It also
// does the two ends of each sequence for the tuned kernels, where states take part.
#include <cstdint>

#include "ops/causal_conv_backward/cuda/parts.cuh"
#include "ops/causal_conv_backward/kernels.h"

namespace dk::causal_conv::backward {
namespace {

constexpr int kThreads = 128;
constexpr int kTileTokens = 16;
constexpr int64_t kBlocksPerMultiprocessor = 32;

// One channel of one sequence. Times before 0 are the initial state's.
class ChannelGradients {
 public:
  __device__ __forceinline__ ChannelGradients(const Problem& p, int64_t n, int64_t index)
      : p_(p), channel_(p.forward, n, index), n_(n), index_(index) {}

  [[nodiscard]] __device__ __forceinline__ int64_t length() const {
    return channel_.sequence().length;
  }

  // Writes the gradients of up to kTileTokens times. Adds their outputs' terms to `sums`, if given,
  // whose entries lie D apart.
  __device__ __forceinline__ void run(int64_t begin, int64_t end, float* sums) const {
    const int64_t width = p_.forward.width;
    const int64_t first_output = greater<int64_t>(begin, 0);
    float grad_inputs[kTileTokens] = {};
    float grad_sums[kTileTokens];
#pragma unroll 1
    for (int64_t output = lesser(end + width - 1, length()) - 1; output >= first_output; --output) {
      const int64_t id = id_of(output);
      float grad[1] = {0};
      if (has_output(id)) grad[0] = p_.grad_y.load<float>(channel_.offset(p_.grad_y, output));
      if (output < end) store_token(p_.grad_residual, output, grad[0]);
      if (!has_output(id)) continue;
      differentiate(p_.forward.activation, {channel_.sum(output, id)}, grad);
      if (output < end) grad_sums[output - begin] = grad[0];
#pragma unroll 1
      for (int64_t t = greater(begin, output - width + 1); t < lesser(output + 1, end); ++t) {
        if (id_of(t) != id) continue;
        grad_inputs[t - begin] = fmaf(tap(output - t), grad[0], grad_inputs[t - begin]);
      }
    }
#pragma unroll 1
    for (int64_t t = begin; t < end; ++t) store_input(t, grad_inputs[t - begin]);
    if (sums != nullptr && end > 0) add_terms(begin, end, grad_sums, sums);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int64_t id_of(int64_t t) const {
    return length() == 0 ? 0 : id_at(p_.forward, channel_.sequence(), t);
  }
  [[nodiscard]] __device__ __forceinline__ bool has_output(int64_t id) const {
    return p_.grad_y && !channel_.sequence().padding && id >= 0;
  }
  [[nodiscard]] __device__ __forceinline__ float tap(int64_t distance) const {
    const View<2>& weight = p_.forward.weight;
    return weight.load<float>(weight.offset(index_, p_.forward.width - 1 - distance));
  }

  __device__ __forceinline__ void store_token(const View<3>& view, int64_t t, float value) const {
    if (view) view.store(channel_.offset(view, t), value);
  }

  __device__ __forceinline__ void store_input(int64_t t, float grad) const {
    const int64_t column = t - length() + p_.final_columns;
    if (column >= 0 && !channel_.sequence().padding && id_of(t) == id_of(length() - 1)) {
      grad += p_.grad_final_state.load<float>(p_.grad_final_state.offset(n_, index_, column));
    }
    if (t >= 0) return store_token(p_.grad_x, t, grad);
    const View<3>& state = p_.grad_initial_state;
    state.store(state.offset(n_, index_, p_.initial_columns + t), grad);
  }

  __device__ __forceinline__ void add_terms(int64_t begin, int64_t end, const float* grad_sums,
                                            float* sums) const {
#pragma unroll 1
    for (int64_t sum = 0; sum <= p_.forward.width; ++sum) {
      float total = 0;
#pragma unroll 1
      for (int64_t output = greater<int64_t>(begin, 0); output < end; ++output) {
        const int64_t id = id_of(output);
        const int64_t source = output - greater<int64_t>(sum - 1, 0);
        if (!has_output(id) || id_of(source) != id) continue;
        total = fmaf(grad_sums[output - begin], sum == 0 ? 1.0F : channel_.input(source), total);
      }
      sums[sum * p_.forward.channels] += total;
    }
  }

  const Problem& p_;
  Channel channel_;
  int64_t n_;
  int64_t index_;
};

// The tasks of a launch: each sequence's start, then its tiles or, after a tuned kernel, its end.
struct Tasks {
  Tasks(const Problem& p, const Context& context, bool ends_only)
      : ends_only(ends_only),
        start_tokens(ends_only ? first_tuned_token(p) : 0),
        starts(start_tokens + p.initial_columns > 0 ? p.forward.sequences.count : 0),
        count(starts + (!ends_only            ? p.forward.sequences.tile_count(kTileTokens)
                        : p.final_columns > 0 ? p.forward.sequences.count
                                              : 0)),
        parts(lesser(count, parts_to_fill(context, ceil_div<int64_t>(p.forward.channels, kThreads),
                                          kBlocksPerMultiprocessor))) {}

  bool ends_only;
  int64_t start_tokens;
  int64_t starts;
  int64_t count;
  int64_t parts;
};

__device__ __forceinline__ void run_task(const Problem& p, const Tasks& tasks, int64_t task,
                                         int64_t channel, float* sums) {
  const Sequences& sequences = p.forward.sequences;
  const bool is_start = task < tasks.starts;
  const int64_t number = is_start ? task : task - tasks.starts;
  const bool is_tile = !is_start && !tasks.ends_only;
  const int64_t n = is_tile ? sequences.sequence_of_tile(number, kTileTokens) : number;
  const ChannelGradients gradients(p, n, channel);
  int64_t begin = -p.initial_columns;
  int64_t end = tasks.start_tokens;
  if (is_tile) {
    begin = (number - sequences.first_tile(n, kTileTokens)) * kTileTokens;
    end = begin < 0 ? begin : begin + kTileTokens;
  } else if (!is_start) {  // Replaces what the tuned kernel wrote, which has added these terms.
    end = gradients.length();
    begin = greater(end - p.final_columns, tasks.start_tokens);
    sums = nullptr;
  }
  end = lesser(end, gradients.length());
#pragma unroll 1
  for (; begin < end; begin += kTileTokens) {
    gradients.run(begin, lesser(begin + kTileTokens, end), sums);
  }
}

__global__ void __launch_bounds__(kThreads)
    general_kernel(const __grid_constant__ Problem p, const __grid_constant__ Tasks tasks,
                   float* workspace, int64_t first_part) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const int64_t channels = p.forward.channels;
  if (!tasks.ends_only) {
    const Sequences& sequences = p.forward.sequences;
    if (p.grad_x) cuda::zero_gaps(sequences, rows_of(p.grad_x), 1, channels);
    if (p.grad_residual) cuda::zero_gaps(sequences, rows_of(p.grad_residual), 1, channels);
  }
  const int64_t thread = cuda::share_of_grid().index;
  const int64_t part = thread / channels;
  const int64_t channel = thread % channels;
  if (part >= tasks.parts) return;
  float* sums = nullptr;
  if (p.sums_over_tokens()) {
    sums = &partial_sum(p, workspace, first_part + part, 0, channel);
    for (int64_t sum = 0; sum <= p.forward.width; ++sum) sums[sum * channels] = 0;
  }
#pragma unroll 1
  for (int64_t task = part; task < tasks.count; task += tasks.parts) {
    run_task(p, tasks, task, channel, sums);
  }
}

constexpr int kMostTotalWarps = 32;
constexpr int kPartsInFlight = 8;

DK_INLINE int64_t total_blocks(const Problem& p) {
  return ceil_div<int64_t>((1 + p.forward.width) * p.forward.channels, kWarpSize);
}

// A block adds up one sum in each lane, and its warps share the parts.
__device__ __forceinline__ void write_totals(const Problem& p, float* workspace, int64_t parts) {
  const int64_t channels = p.forward.channels;
  const int warp = static_cast<int>(threadIdx.x / kWarpSize);
  const int warps = static_cast<int>(blockDim.x / kWarpSize);
  const int64_t index = int64_t{blockIdx.x} * kWarpSize + lane();
  const int64_t sum = index / channels;
  const int64_t channel = index % channels;
  const bool exists = sum <= p.forward.width;
  float total = 0;
#pragma unroll 1
  for (int64_t first = warp; first < (exists ? parts : 0);
       first += int64_t{kPartsInFlight} * warps) {
    float terms[kPartsInFlight];
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      const int64_t part = first + int64_t{i} * warps;
      terms[i] = part < parts ? partial_sum(p, workspace, part, sum, channel) : 0;
    }
#pragma unroll
    for (const float term : terms) total += term;
  }
  float* totals = cuda::dynamic_shared<float>();
  totals[threadIdx.x] = total;
  __syncthreads();
  if (warp != 0 || !exists) return;
  for (int other = 1; other < warps; ++other) {
    total += totals[other * kWarpSize + threadIdx.x];
  }
  if (sum == 0 && p.grad_bias) p.grad_bias.store(p.grad_bias.offset(channel), total);
  if (sum > 0 && p.grad_weight) {
    p.grad_weight.store(p.grad_weight.offset(channel, p.forward.width - sum), total);
  }
}

__global__ void __launch_bounds__(kMostTotalWarps* kWarpSize)
    finish_kernel(const __grid_constant__ Problem p, float* workspace, int64_t parts,
                  int32_t* error_flag) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  if (p.sums_over_tokens()) write_totals(p, workspace, parts);
  const Sequences& sequences = p.forward.sequences;
  if (!cuda::has_indices(sequences)) return;
  const cuda::Share share = cuda::share_of_grid();
  for (int64_t n = share.index; n < sequences.count; n += share.count) {
    cuda::report_faults(cuda::fetch_sequence(sequences, n), error_flag);
  }
}

size_t bytes_of_parts(const Problem& p, int64_t parts) {
  if (!p.sums_over_tokens()) return 0;
  return parts * (1 + p.forward.width) * p.forward.channels * sizeof(float);
}

void launch(const Problem& p, const Context& context, const Tasks& tasks, int64_t first_part) {
  auto* workspace = static_cast<float*>(context.workspace);
  // Without tasks, there may still be tokens of no sequence.
  const int64_t rows = greater<int64_t>(tasks.parts, tasks.ends_only ? 0 : 1);
  const int64_t blocks = ceil_div<int64_t>(rows * p.forward.channels, kThreads);
  cuda::launch<general_kernel>(context, {.grid = blocks, .block = kThreads, .overlap = true}, p,
                               tasks, workspace, first_part);
  if (!p.sums_over_tokens() && !cuda::has_indices(p.forward.sequences)) return;
  const int64_t parts = first_part + tasks.parts;
  const int64_t threads = lesser<int64_t>(1 + parts / kPartsInFlight, kMostTotalWarps) * kWarpSize;
  const int64_t shared_bytes = threads * int64_t{sizeof(float)};
  cuda::launch<finish_kernel>(context, {total_blocks(p), threads, shared_bytes, /*overlap=*/true},
                              p, workspace, parts, context.error_flag);
}

size_t workspace_bytes(const Problem& p, const Context& context) {
  return bytes_of_parts(p, Tasks(p, context, /*ends_only=*/false).parts);
}

void run(const Problem& p, const Context& context) {
  launch(p, context, Tasks(p, context, /*ends_only=*/false), 0);
}

}  // namespace

size_t tuned_sum_bytes(const Problem& p, const Context& context, int64_t parts) {
  return bytes_of_parts(p, parts + Tasks(p, context, /*ends_only=*/true).parts);
}

void finish_tuned(const Problem& p, const Context& context, int64_t parts) {
  launch(p, context, Tasks(p, context, /*ends_only=*/true), parts);
}

constinit const Kernel<Problem> kCudaGeneral = {.name = "cuda_general",
                                                .backend = Backend::kCuda,
                                                .general = true,
                                                .workspace_bytes = workspace_bytes,
                                                .run = run};

}  // namespace dk::causal_conv::backward
