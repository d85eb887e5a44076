// The convolution of one token or a few, a thread to a channel. Latency is the whole cost.
#include <cstdint>

#include "ops/causal_conv/cuda/tiles.cuh"
#include "ops/causal_conv/kernels.h"

namespace dk::causal_conv {
namespace {

constexpr int kUpdateThreads = 128;
constexpr int64_t kMaxTokens = 8;
constexpr int64_t kMaxMeanPackedTokens = 2;

// The usual update: states that fit the window of kMaxTaps inputs, and no ring or seq_idx.
struct ShiftArgs {
  ShiftArgs(const Problem& p, const Context& context, bool prefetch)
      : sequences(p.sequences),
        x(p.x, nullptr),
        residual(p.residual, p.x.data),
        y(p.y, nullptr),
        initial_state(p.initial_state, nullptr),
        final_state(p.final_state, nullptr),
        weight(p.weight, nullptr),
        bias(p.bias, p.weight.data),
        x_dtype(p.x.dtype),
        weight_dtype(p.weight.dtype),
        bias_dtype(p.bias.dtype),
        initial_dtype(p.initial_state.dtype),
        final_dtype(p.final_state.dtype),
        activation(p.activation),
        channels(static_cast<int>(p.channels)),
        width(static_cast<int>(p.width)),
        initial_columns(static_cast<int>(p.initial_columns)),
        final_columns(static_cast<int>(p.final_columns)),
        has_residual(p.residual),
        prefetch(prefetch),
        error_flag(context.error_flag),
        y_rows(rows_of(p.y)) {}

  static bool fit(const Problem& p) {
    for (const View<3>* view : {&p.x, &p.residual, &p.y, &p.initial_state, &p.final_state}) {
      if (!cuda::Operand<3>::fits(*view)) return false;
    }
    return cuda::Operand<2>::fits(p.weight) && !p.ring_positions && !p.seq_idx &&
           greater(p.initial_columns, p.final_columns) <= kMaxTaps &&
           greater(p.channels, p.sequences.tokens) <= INT32_MAX / 2;
  }

  Sequences sequences;
  cuda::Operand<3> x, residual, y, initial_state, final_state;
  cuda::Operand<2> weight;
  cuda::Operand<1> bias;
  dk_dtype x_dtype, weight_dtype, bias_dtype, initial_dtype, final_dtype;
  dk_activation activation;
  int channels, width, initial_columns, final_columns;
  bool has_residual;
  bool prefetch;
  int32_t* error_flag;
  View<4> y_rows;
};

// The previous kernel may still be writing the index tensors, so this guesses without them.
__device__ __forceinline__ void prefetch_channel(const ShiftArgs& a, int channel) {
  const Sequences& sequences = a.sequences;
  cuda::prefetch_to_l2(a.weight.at(channel));
  cuda::prefetch_to_l2(a.bias.at(channel));
  if (!sequences.read_slots && a.initial_columns > 0) {
    cuda::prefetch_to_l2(a.initial_state.at(blockIdx.y, channel));
  }
  const uint32_t token = sequences.cu_seqlens ? blockIdx.y : 0;
  if (token < sequences.tokens) cuda::prefetch_to_l2(a.x.at(blockIdx.y - token, token, channel));
}

// Taps and columns that do not exist are read as the first one, and then ignored.
__device__ __forceinline__ void shift_channel(const ShiftArgs& a, int channel) {
  FilterBits filter_bits;
#pragma unroll
  for (int d = 0; d < kMaxTaps; ++d) {
    filter_bits.taps[d] =
        cuda::fetch(a.weight_dtype, a.weight.at(channel, greater(a.width - 1 - d, 0)));
  }
  filter_bits.bias = cuda::fetch(a.bias_dtype, a.bias.at(channel));
  const Sequence sequence = cuda::fetch_sequence(a.sequences, blockIdx.y);
  const auto batch = static_cast<uint32_t>(sequence.batch);
  const auto begin = static_cast<int>(sequence.begin);
  const auto end = static_cast<int>(sequence.begin + sequence.length);
  uint32_t x = 0;
  uint32_t residual = 0;
  const auto fetch_token = [&](int token) {
    if (token >= end) return;
    x = cuda::fetch(a.x_dtype, a.x.at(batch, token, channel));
    residual = cuda::fetch(a.x_dtype, a.residual.at(batch, token, channel));
  };
  fetch_token(begin);
  float window[kMaxTaps] = {};  // The last inputs, newest last
  if (sequence.read_slot != kNoSlot && a.initial_columns > 0) {
    uint32_t history[kMaxTaps];
    const int first = a.initial_columns - kMaxTaps;
#pragma unroll
    for (int i = 0; i < kMaxTaps; ++i) {
      history[i] = cuda::fetch(
          a.initial_dtype, a.initial_state.at(sequence.read_slot, channel, greater(first + i, 0)));
    }
#pragma unroll
    for (int i = 0; i < kMaxTaps; ++i) {
      window[i] = cuda::widen(a.initial_dtype, first + i < 0 ? 0 : history[i]);
    }
  }

  if (a.bias_dtype == 0) filter_bits.bias = 0;
  const Filter filter = Filter::of(a.weight_dtype, a.bias_dtype, filter_bits);
#pragma unroll 1
  for (int token = begin; token < end; ++token) {
    push(window, cuda::widen(a.x_dtype, x));
    const float addend = cuda::widen(a.x_dtype, residual);
    fetch_token(token + 1);
    float y[1] = {filter.apply(window + kHalo, taps_of(a.width))};
    activate(a.activation, y);
    if (a.has_residual) y[0] += addend;
    cuda::store_as(a.x_dtype, a.y.at(batch, token, channel), sequence.padding ? 0 : y[0]);
  }

  if (sequence.write_slot != kNoSlot) {
#pragma unroll
    for (int i = 0; i < kMaxTaps; ++i) {
      const int column = a.final_columns - kMaxTaps + i;
      char* to = a.final_state.at(sequence.write_slot, channel, column);
      if (column >= 0) cuda::store_as(a.final_dtype, to, window[i]);
    }
  }
  if (channel == 0) cuda::report_faults(sequence, a.error_flag);
}

__global__ void __launch_bounds__(256) shift_kernel(const __grid_constant__ ShiftArgs a) {
  const auto channel = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (a.prefetch && channel < a.channels) prefetch_channel(a, channel);
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  if (channel < a.channels) shift_channel(a, channel);
  cuda::zero_gaps(a.sequences, a.y_rows, 1, a.channels);
}

__global__ void __launch_bounds__(kUpdateThreads)
    update_kernel(const __grid_constant__ Problem p, int32_t* error_flag) {
  const int64_t channel = int64_t{blockIdx.x} * kUpdateThreads + threadIdx.x;
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  if (channel < p.channels) convolve_start(p, blockIdx.y, channel, p.sequences.tokens, error_flag);
  zero_gaps(p);
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  const Sequences& sequences = p.sequences;
  if (const Verdict verdict = supports_taps(p); verdict.kind != Verdict::kAccepts) return verdict;
  if (sequences.count > cuda::kMaxGridYZ) return declines("N is above 65535");
  const int64_t packed_limit = sequences.cu_seqlens ? kMaxMeanPackedTokens * sequences.count : 0;
  if (sequences.tokens > greater(kMaxTokens, packed_limit)) return defers("the sequences are long");
  return accepts();
}

void run(const Problem& p, const Context& context) {
  const cuda::Extent grid(ceil_div<int64_t>(p.channels, kUpdateThreads), p.sequences.count);
  const cuda::LaunchShape shape = {grid, kUpdateThreads, 0, /*overlap=*/true};
  if (ShiftArgs::fit(p)) {
    cuda::launch<shift_kernel>(context, shape,
                               ShiftArgs(p, context, cuda::starts_early(context, grid)));
  } else {
    cuda::launch<update_kernel>(context, shape, p, context.error_flag);
  }
}

}  // namespace

constinit const Kernel<Problem> kCudaUpdate = {
    .name = "cuda_update", .backend = Backend::kCuda, .supports = supports, .run = run};

}  // namespace dk::causal_conv
