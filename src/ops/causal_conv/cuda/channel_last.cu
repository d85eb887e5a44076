// The forward convolution where channels are adjacent in memory. A thread takes a vector of
// channels and walks down a tile's tokens, with the filters and the last inputs in registers.
#include <cstdint>

#include "ops/causal_conv/cuda/tiles.cuh"
#include "ops/causal_conv/kernels.h"
#include "platform/cuda/device.h"

namespace dk::causal_conv {
namespace {

// Each tile reads kHalo tokens and the filters again, but from L2. On an H100, tiles of 64 tokens
// were 8% slower than these.
constexpr int kMaxTileTokens = 16;
constexpr int kMinTileTokens = 8;
constexpr int64_t kMinBlocksPerMultiprocessor = 8;

// kBatch tokens are loaded at a time.
template <class T, bool kExtrasArg, int kChannelsArg = 4, int kBatchArg = sizeof(T) == 4 ? 4 : 8>
struct LastShape {
  using Element = T;
  static constexpr bool kExtras = kExtrasArg;
  static constexpr int kChannels = kChannelsArg;
  static constexpr int kBatch = kBatchArg;
  static constexpr int kThreads = 128;
};

template <class Shape>
class ChannelWalk {
 public:
  using T = typename Shape::Element;
  static constexpr int kChannels = Shape::kChannels;
  static constexpr int kBatch = Shape::kBatch;
  using Vector = cuda::Vector<T, kChannels>;

  // `token` has kHalo tokens of the same sequence before it.
  __device__ __forceinline__ ChannelWalk(const Problem& p, int64_t batch, int64_t token,
                                         int64_t channel)
      : p_(p),
        channel_(channel),
        x_(p.x.pointer<T>(batch, token) + channel),
        residual_(has_residual() ? p.residual.pointer<T>(batch, token) + channel : nullptr),
        y_(p.y.pointer<T>(batch, token) + channel) {}

  __device__ __forceinline__ void write_zeros(int tokens) const {
#pragma unroll 1
    for (int t = 0; t < tokens; ++t) Vector{}.store_global(y_ + t * p_.y.stride[1]);
  }

  __device__ __forceinline__ void run(int tokens, const TapMask* masks, bool dense_weights) {
    Vector halo[kHalo];
#pragma unroll
    for (int i = 0; i < kHalo; ++i) halo[i] = Vector::load(x_ + (i - kHalo) * p_.x.stride[1]);
    load_batch(0, tokens);
    load_filters(p_, channel_, dense_weights, filters_);
#pragma unroll
    for (int i = 0; i < kHalo; ++i) slide(halo[i]);
#pragma unroll 1
    for (int first = 0; first < tokens; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        slide(inputs_[i]);
        const bool present = first + i < tokens;
        const Vector y = output(Shape::kExtras && present ? masks[first + i] : kAllTaps, i);
        if (present) y.store_global(y_ + (first + i) * p_.y.stride[1]);
      }
      load_batch(first + kBatch, tokens);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool has_residual() const {
    return Shape::kExtras && p_.residual;
  }

  __device__ __forceinline__ void load_batch(int first, int tokens) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= tokens) continue;
      inputs_[i] = Vector::load(x_ + (first + i) * p_.x.stride[1]);
      if (has_residual())
        addends_[i] = Vector::load(residual_ + (first + i) * p_.residual.stride[1]);
    }
  }

  __device__ __forceinline__ void slide(const Vector& x) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) push(window_[c], x[c]);
  }

  [[nodiscard]] __device__ __forceinline__ Vector output(TapMask mask, int i) const {
    float y[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      y[c] = filters_[c].apply(window_[c] + kHalo, mask & taps_of(p_.width));
    }
    activate(p_.activation, y);
    if (has_residual()) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) y[c] += addends_[i][c];
    }
    return mask == 0 ? Vector{} : Vector::pack(y);
  }

  const Problem& p_;
  int64_t channel_;
  const T* x_;
  const T* residual_;
  T* y_;
  Filter filters_[kChannels];
  float window_[kChannels][kMaxTaps] = {};  // Newest last
  Vector inputs_[kBatch] = {};
  Vector addends_[kBatch] = {};
};

template <class Shape>
__device__ __forceinline__ void convolve_tile(const Problem& p, const TileGrid& grid,
                                              bool dense_weights) {
  const Tile tile = grid.tile(p);
  const Sequence& sequence = tile.sequence;
  const int64_t begin = greater<int64_t>(tile.begin, kHalo);
  const int64_t end = lesser(tile.begin + grid.tokens, sequence.length);
  if (tile.empty() || begin >= end) return;
  const int tokens = static_cast<int>(end - begin);

  auto* masks = cuda::dynamic_shared<TapMask>();
  if constexpr (Shape::kExtras) {
    static_assert(kMaxTileTokens <= Shape::kThreads);
    const int t = static_cast<int>(threadIdx.x);
    if (t < tokens) masks[t] = tap_mask(p, sequence, begin + t);
    __syncthreads();
  }
  const int64_t channel = (int64_t{tile.group} * Shape::kThreads + threadIdx.x) * Shape::kChannels;
  if (channel >= p.channels) return;
  ChannelWalk<Shape> walk(p, sequence.batch, sequence.begin + begin, channel);
  if (sequence.padding) {
    walk.write_zeros(tokens);
  } else {
    walk.run(tokens, masks, dense_weights);
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    channel_last_kernel(const __grid_constant__ Problem p, const __grid_constant__ TileGrid grid,
                        bool dense_weights, int32_t* error_flag) {
  if (!grid.run_start(p, error_flag)) convolve_tile<Shape>(p, grid, dense_weights);
  zero_gaps(p);
}

template <class Shape>
TileGrid choose_grid(const Problem& p, const Context& context) {
  constexpr int64_t kGroup = Shape::kThreads * Shape::kChannels;
  const int64_t wanted =
      kMinBlocksPerMultiprocessor * cuda::device_info(context.device.index).multiprocessors;
  const int64_t rows = p.sequences.batch * p.sequences.tokens * ceil_div(p.channels, kGroup);
  int tokens = kMaxTileTokens;
  while (tokens > kMinTileTokens && rows / tokens < wanted) tokens /= 2;
  return {p, Shape::kThreads, kGroup, tokens, Fastest::kChannels};
}

template <class Shape>
void launch_channel_last(const Problem& p, const Context& context, const TileGrid& grid) {
  const int64_t shared_bytes = Shape::kExtras ? kMaxTileTokens * sizeof(TapMask) : 0;
  cuda::launch<channel_last_kernel<Shape>>(context, {grid.blocks, Shape::kThreads, shared_bytes}, p,
                                           grid, has_dense_weights(p), context.error_flag);
}

Verdict supports(const Problem& p, const Context& context) {
  Verdict verdict = supports_taps(p);
  if (verdict.kind != Verdict::kAccepts) return verdict;
  if (p.x.stride[2] != 1) return declines("x is not channel-last");
  with_variant(p, [&]<class T, bool kExtras>(Variant<T, kExtras>) {
    using Shape = LastShape<T, kExtras>;
    const auto fits = [](const View<3>& view) {
      return !view || view.has_aligned_rows(2, Shape::kChannels * size_of(view.dtype));
    };
    verdict = p.channels % Shape::kChannels == 0 && fits(p.x) && fits(p.y) && fits(p.residual)
                  ? supports_grid(choose_grid<Shape>(p, context))
                  : bad_layout(p, "x, y or residual does not hold its channels in aligned vectors");
  });
  return verdict;
}

void run(const Problem& p, const Context& context) {
  with_variant(p, [&]<class T, bool kExtras>(Variant<T, kExtras>) {
    using Shape = LastShape<T, kExtras>;
    launch_channel_last<Shape>(p, context, choose_grid<Shape>(p, context));
  });
}

}  // namespace

constinit const Kernel<Problem> kCudaChannelLast = {
    .name = "cuda_channel_last", .backend = Backend::kCuda, .supports = supports, .run = run};

}  // namespace dk::causal_conv
