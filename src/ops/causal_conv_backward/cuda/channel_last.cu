// The backward pass where channels are adjacent in memory. A thread takes a vector of channels and
// walks up a tile's tokens, last first, with the filters, their gradients and the open gradients of
// x in registers. It starts kHalo outputs past the tile, as those reach back into it.
//
// That leaves no registers for loads in flight, so x and grad_y pass through a ring in shared
// memory. A thread reads only what it copied there itself.
#include <cstdint>

#include "ops/causal_conv_backward/cuda/tuned.cuh"
#include "ops/causal_conv_backward/kernels.h"
#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/ptx_global.cuh"

namespace dk::causal_conv::backward {
namespace {

constexpr int kMostThreads = 128;
constexpr int kResidentThreads = 512;  // Of a multiprocessor
constexpr int kChannels = 4;           // Of a thread
constexpr int kBatch = 4;              // The tokens of a stage
constexpr int kStages = 2;             // Three or four were no faster on an H200.

// A warp's inputs for one batch.
template <class T>
struct Stage {
  cuda::Vector<T, kChannels> x[kBatch][kWarpSize];
  cuda::Vector<T, kChannels> grad_y[kBatch][kWarpSize];
};

// The walk of a tile. Step s takes the output `last - s`.
struct Steps {
  __device__ __forceinline__ Steps(const Problem& p, const RowTile& tile, MaskTable table)
      : batch(tile.batch),
        last(tile.end + kHalo - 1),
        table(table.data != nullptr ? table.row(p, tile.batch) : nullptr),
        count(static_cast<int>(tile.end - tile.begin) + kHalo),
        first(static_cast<int>(greater<int64_t>(last + 1 - p.forward.sequences.tokens, 0))),
        inputs(static_cast<int>(lesser<int64_t>(tile.end, count))) {}

  // Lane s gets the masks of the batch that starts at step `from + s`, side by side.
  [[nodiscard]] __device__ __forceinline__ uint32_t masks(int64_t width, int from) const {
    const int step = from + lane();
    uint32_t masks = 0;
    if (step >= first && step < count) {
      const int64_t output = last - step;
      masks = table != nullptr ? table[output] : taps_of(lesser(width, output + 1));
    }
#pragma unroll
    for (int span = 1; span < kBatch; span *= 2) {
      masks |= __shfl_down_sync(cuda::kAllLanes, masks, span) << span * kMaxTaps;
    }
    return masks;
  }

  int64_t batch;
  int64_t last;
  const uint8_t* table;
  int count;
  int first;   // The first whose output lies in the row.
  int inputs;  // The number of those whose oldest input does.
};

template <class T>
class ChannelWalk {
 public:
  // Lanes past the last channel repeat it and store nothing, as the whole warp finds the masks.
  __device__ __forceinline__ ChannelWalk(const Problem& p, int64_t channel, bool dense_weights,
                                         Stage<T>* ring)
      : p_(p),
        ring_(ring),
        channel_(lesser(channel, p.forward.channels - kChannels)),
        stores_(channel == channel_) {
    load_filters(p.forward, channel_, dense_weights, filters_);
  }

  __device__ __forceinline__ void run(const Steps& steps) {
    const Column x = column(p_.forward.x, steps, -kHalo);
    const Column grad_y = column(p_.grad_y, steps);
    const Column grad_x = column(p_.grad_x, steps);
    const auto copy_batch = [&](int from) {
      Stage<T>& stage = stage_of(from);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int step = from + i;
        const bool has_output = step < steps.count && (i >= kHalo || step >= steps.first);
        cuda::start_copy<sizeof(Vector)>(&stage.x[i][lane()], x[step], step < steps.inputs);
        cuda::start_copy<sizeof(Vector)>(&stage.grad_y[i][lane()], grad_y[step], has_output);
      }
      cuda::close_copy_group();
    };
    constexpr int kAhead = (kStages - 1) * kBatch;
#pragma unroll
    for (int from = 0; from < kAhead; from += kBatch) copy_batch(from);
    Vector halo[kHalo] = {};
#pragma unroll
    for (int i = 0; i < kHalo; ++i) {
      if (i >= steps.first) halo[i] = Vector::load(x[i - kHalo]);
    }
#pragma unroll
    for (const Vector& input : halo) slide(input);

    uint32_t all_masks = 0;
#pragma unroll 1
    for (int from = 0; from < steps.count; from += kBatch) {
      copy_batch(from + kAhead);
      if (from % kWarpSize == 0) all_masks = steps.masks(p_.forward.width, from);
      const uint32_t masks = __shfl_sync(cuda::kAllLanes, all_masks, from);
      cuda::wait_for_copy_groups<kStages - 1>();
      if (p_.grad_residual && stores_) write_residual(steps, from, masks);
      // The usual case is compiled without masks or branches, so that its tokens overlap.
      const dk_activation activation = p_.forward.activation;
      if (masks == kAllMasks && from > 0 && activation == DK_ACTIVATION_SILU) {
        take_batch(grad_x, from, DK_ACTIVATION_SILU, kAllMasks, 0, kBatch);
      } else {
        take_batch(grad_x, from, activation, masks, from > 0 ? 0 : kHalo, steps.count - from);
      }
    }
  }

  __device__ __forceinline__ void write_sums(float* workspace, int64_t part) const {
#pragma unroll
    for (int sum = 0; sum < kMaxSums; ++sum) {
      if (!stores_ || sum > p_.forward.width) break;
      float values[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) values[c] = sums_[c][sum];
      cuda::Vector<float>::pack(values).store_global(
          &partial_sum(p_, workspace, part, sum, channel_));
    }
  }

 private:
  using Vector = cuda::Vector<T, kChannels>;
  static constexpr uint32_t kAllMasks = (1U << kBatch * kMaxTaps) - 1;
  static_assert(kBatch >= kHalo);

  // The thread's channels of a tensor, by step.
  struct Column {
    T* first;
    int32_t stride;

    __device__ __forceinline__ T* operator[](int step) const {
      return cuda::advance(first, step, stride);
    }
  };

  [[nodiscard]] __device__ __forceinline__ Column column(const View<3>& view, const Steps& steps,
                                                         int shift = 0) const {
    return {view.pointer<T>(steps.batch, steps.last + shift, channel_),
            static_cast<int32_t>(view.stride[1]) * -int32_t{sizeof(T)}};
  }

  [[nodiscard]] __device__ __forceinline__ Stage<T>& stage_of(uint32_t step) const {
    return ring_[step / kBatch % kStages];
  }

  __device__ __forceinline__ void write_residual(const Steps& steps, int from,
                                                 uint32_t masks) const {
    const Column grad_residual = column(p_.grad_residual, steps);
#pragma unroll 1
    for (int i = from == 0 ? kHalo : 0; i < kBatch && from + i < steps.count; ++i) {
      const bool used = (masks >> i * kMaxTaps & 1U) != 0;
      (used ? stage_of(from).grad_y[i][lane()] : Vector{}).store_global(grad_residual[from + i]);
    }
  }

  // The batch's steps [begin, end) belong to the tile.
  __device__ __forceinline__ void take_batch(const Column& grad_x, int from,
                                             dk_activation activation, uint32_t masks, int begin,
                                             int end) {
    const Stage<T>& stage = stage_of(from);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      slide(Vector(stage.x[i][lane()]));
      const Vector result =
          take(stage.grad_y[i][lane()], activation, masks >> i * kMaxTaps, i >= begin);
      if (p_.grad_x && stores_ && i >= begin && i < end) result.store_global(grad_x[from + i]);
    }
  }

  // Moves both windows one token back.
  __device__ __forceinline__ void slide(const Vector& oldest) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int i = kHalo; i > 0; --i) {
        inputs_[c][i] = inputs_[c][i - 1];
        grad_inputs_[c][i] = grad_inputs_[c][i - 1];
      }
      inputs_[c][0] = oldest[c];
      grad_inputs_[c][0] = 0;
    }
  }

  // Takes the output at the windows' newest token, which completes that token's gradient.
  __device__ __forceinline__ Vector take(const Vector grad_y, dk_activation activation,
                                         TapMask mask, bool is_own) {
    float sums[kChannels];
    float grads[kChannels];
    grad_y.unpack(grads);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c] = filters_[c].apply(inputs_[c] + kHalo, mask);
    differentiate(activation, sums, grads);
    float result[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      accumulate(grads[c], inputs_[c] + kHalo, is_own ? mask : 0, sums_[c]);
      spread(filters_[c], grads[c], mask, grad_inputs_[c] + kHalo);
      result[c] = grad_inputs_[c][kHalo];
    }
    return Vector::pack(result);
  }

  const Problem& p_;
  Stage<T>* ring_;
  int64_t channel_;
  bool stores_;
  Filter filters_[kChannels];
  float sums_[kChannels][kMaxSums] = {};
  float inputs_[kChannels][kMaxTaps] = {};  // Newest last
  float grad_inputs_[kChannels][kMaxTaps] = {};
};

template <class T>
__global__ void __launch_bounds__(kMostThreads, kResidentThreads / kMostThreads)
    channel_last_kernel(const __grid_constant__ Problem p, const __grid_constant__ RowTiles tiles,
                        MaskTable table, bool dense_weights, float* workspace) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const int64_t channel = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kChannels;
  if (channel - int64_t{lane()} * kChannels >= p.forward.channels) return;
  ChannelWalk<T> walk(p, channel, dense_weights,
                      cuda::dynamic_shared<Stage<T>>() + threadIdx.x / kWarpSize * kStages);
#pragma unroll 1
  for (int64_t number = blockIdx.y; number < tiles.count; number += tiles.parts) {
    RowTile tile = tiles.at(p, number);
    if (table.data == nullptr) tile.begin = greater<int64_t>(tile.begin, first_tuned_token(p));
    if (tile.begin < tile.end) walk.run(Steps(p, tile, table));
  }
  if (p.sums_over_tokens()) walk.write_sums(workspace, blockIdx.y);
}

int64_t block_threads(const Problem& p) {
  return lesser<int64_t>(round_up<int64_t>(p.forward.channels / kChannels, kWarpSize),
                         kMostThreads);
}

int64_t channel_groups(const Problem& p) {
  return ceil_div(p.forward.channels / kChannels, block_threads(p));
}

// All blocks are resident at once: a lone warp is too slow to end a call with.
RowTiles channel_tiles(const Problem& p, const Context& context) {
  return {p,
          {.step = kBatch, .halo = kHalo, .overhead = 24},
          parts_to_fill(context, channel_groups(p), kResidentThreads / block_threads(p))};
}

template <class T>
void launch_channel_last(const Problem& p, const Context& context, const RowTiles& tiles) {
  const MaskTable table = start_tuned(p, context, tiles);
  const int64_t threads = block_threads(p);
  const int64_t shared_bytes = threads / kWarpSize * kStages * int64_t{sizeof(Stage<T>)};
  cuda::launch<channel_last_kernel<T>>(
      context, {{channel_groups(p), tiles.parts}, threads, shared_bytes, /*overlap=*/true}, p,
      tiles, table, has_dense_weights(p.forward), static_cast<float*>(context.workspace));
  finish_tuned(p, context, tiles.parts);
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  const causal_conv::Problem& f = p.forward;
  if (const Verdict verdict = supports_taps(f); verdict.kind != Verdict::kAccepts) return verdict;
  if (f.x.stride[2] != 1) return declines("x is not channel-last");
  for (const View<3>* view : {&f.x, &p.grad_y, &p.grad_x, &p.grad_residual}) {
    if (!*view) continue;
    if (f.channels % kChannels != 0 || !view->has_aligned_rows(2, kChannels * size_of(f.x.dtype))) {
      return bad_layout(f, "x or a gradient does not hold its channels in aligned vectors");
    }
    if (!cuda::Operand<3>::fits(*view)) return bad_layout(f, "tokens lie 2 GiB apart");
  }
  return accepts();
}

size_t workspace_bytes(const Problem& p, const Context& context) {
  return tuned_workspace_bytes(p, context, channel_tiles(p, context));
}

void run(const Problem& p, const Context& context) {
  cuda::with_element_type(p.forward.x.dtype, [&]<class T>(T) {
    launch_channel_last<T>(p, context, channel_tiles(p, context));
  });
}

}  // namespace

constinit const Kernel<Problem> kCudaChannelLast = {.name = "cuda_channel_last",
                                                    .backend = Backend::kCuda,
                                                    .supports = supports,
                                                    .workspace_bytes = workspace_bytes,
                                                    .run = run};

}  // namespace dk::causal_conv::backward
