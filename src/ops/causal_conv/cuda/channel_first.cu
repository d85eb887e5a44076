// The forward convolution where tokens are adjacent in memory. A warp takes a stretch of one
// channel, and each lane a few vectors of it.
//
// Rows may start anywhere, as they do when T is odd. Vectors are placed so that the stores to y are
// aligned; the few tokens that are left at either end of a sequence are computed one to a lane.
#include <cstdint>

#include "ops/causal_conv/cuda/tiles.cuh"
#include "ops/causal_conv/kernels.h"

namespace dk::causal_conv {
namespace {

using cuda::kWarpSize;

// A lane loads kBatch vectors at a time, kPasses times: finding its place costs as much as a pass.
template <class T, bool kExtrasArg, int kBatchArg = 4, int kWarpsArg = 4, int kPasses = 1>
struct FirstShape {
  using Element = T;
  static constexpr bool kExtras = kExtrasArg;
  static constexpr int kBatch = kBatchArg;
  static constexpr int kWarps = kWarpsArg;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kSize = cuda::kVectorSize<T>;
  static constexpr int kPassTokens = kBatch * kWarpSize * kSize;
  static constexpr int kTileTokens = kPasses * kPassTokens;
  // A row's vectors may begin up to a vector before the tile.
  static constexpr int kMasks = kTileTokens + kSize;
};

// A vector of a row and the kLead elements before it, at any alignment.
template <class T, int kLead>
class Stretch {
 public:
  static constexpr int kSize = cuda::kVectorSize<T>;

  // With a lead of 4, only the last 3 of it may be used. One element past the end may be read.
  __device__ __forceinline__ void load(const T* from, int shift) {
    if (shift == 0) {
      if constexpr (kLead > 0) copy(cuda::Vector<T, kLead>::load(from - kLead), 0);
      copy(cuda::Vector<T>::load(from), kLeadWords);
      return;
    }
    const bool odd = is_odd(shift);
    const auto* words = reinterpret_cast<const uint32_t*>(from - kLead - (odd ? 1 : 0));
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (i > 0 || kLead == 0 || !odd) words_[i] = words[i];
    }
    if (odd) words_[kWords] = words[kWords];
  }

  __device__ __forceinline__ void unpack(int shift, float (&values)[kLead + kSize]) const {
    cuda::Vector<T, kLead + kSize> elements;
    const uint32_t bits = is_odd(shift) ? 16 : 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      elements.words[i] = __funnelshift_r(words_[i], words_[i + 1], bits);
    }
    elements.unpack(values);
  }

 private:
  static constexpr int kLeadWords = kLead * sizeof(T) / 4;
  static constexpr int kWords = kLeadWords + 4;

  static __device__ __forceinline__ bool is_odd(int shift) {
    return sizeof(T) == 2 && shift % 2 != 0;
  }

  template <class Vector>
  __device__ __forceinline__ void copy(const Vector& vector, int first) {
#pragma unroll
    for (int i = 0; i < Vector::kWords; ++i) words_[first + i] = vector.words[i];
  }

  uint32_t words_[kWords + 1] = {};
};

// A warp's part of a tile. Positions count from the tile's first token.
template <class Shape>
class RowWalk {
 public:
  using T = typename Shape::Element;

  __device__ __forceinline__ RowWalk(const Problem& p, const Tile& tile, int64_t channel)
      : p_(p),
        tile_(tile),
        channel_(channel),
        x_(row(p.x)),
        residual_(has_residual() ? row(p.residual) : x_),
        y_(row(p.y)),
        origin_(-misalignment(y_, 16)),
        x_shift_(shift_of(x_)),
        residual_shift_(shift_of(residual_)) {
    const int64_t left = tile.sequence.length - tile.begin;
    length_ = static_cast<int>(lesser<int64_t>(left, 2 * Shape::kTileTokens));
    // Vectors keep clear of the sequence's start by their lead, and of its end by what they
    // over-read.
    const int margin = (x_shift_ | residual_shift_) != 0 ? 1 : 0;
    vectors_begin_ = tile.begin == 0 ? origin_ + round_up(kLead - origin_, int{kSize}) : origin_;
    vectors_end_ = origin_ + (length_ - margin - origin_) / kSize * kSize;
    vectors_end_ = greater(vectors_end_, vectors_begin_);
  }

  __device__ __forceinline__ void write_zeros() const {
    const int end = lesser(length_, int{Shape::kTileTokens});
#pragma unroll 1
    for (int t = (tile_.begin == 0 ? kHalo : 0) + lane(); t < end; t += kWarpSize) y_[t] = T{};
  }

  // `masks[t]` is the mask of position t.
  __device__ __forceinline__ void run(const uint8_t* masks) const {
    FilterBits filter_bits;
    filter_bits.fetch(p_, channel_);
    Stretch<T, kLead> inputs[kBatch];
    Stretch<T, 0> addends[kBatch];
    const auto load_pass = [&](int pass) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int t = position(pass, i);
        if (!is_vector(t)) continue;
        inputs[i].load(x_ + t, x_shift_);
        if (has_residual()) addends[i].load(residual_ + t, residual_shift_);
      }
    };
    load_pass(0);
    const int single = single_position();
    T single_inputs[kMaxTaps] = {};
    if (single != kNoPosition) {
#pragma unroll
      for (int i = 0; i < kMaxTaps; ++i) single_inputs[i] = x_[single - kHalo + i];
    }

    const Filter filter = Filter::of(p_.weight.dtype, p_.bias.dtype, filter_bits);
    if (single != kNoPosition) write_single(filter, single_inputs, single);
    const int end = lesser(vectors_end_ - origin_, int{Shape::kTileTokens});
#pragma unroll 1
    for (int pass = 0;;) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int t = position(pass, i);
        if (is_vector(t)) write_vector(filter, inputs[i], addends[i], t, masks);
      }
      pass += Shape::kPassTokens;
      if (pass >= end) break;
      load_pass(pass);
    }
  }

 private:
  static constexpr int kBatch = Shape::kBatch;
  static constexpr int kSize = Shape::kSize;
  static constexpr int kLead = kHalo + 1;
  static constexpr int kNoPosition = -2 * kSize;

  static __device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

  [[nodiscard]] __device__ __forceinline__ bool has_residual() const {
    return Shape::kExtras && p_.residual;
  }
  [[nodiscard]] __device__ __forceinline__ T* row(const View<3>& view) const {
    const Sequence& sequence = tile_.sequence;
    return view.pointer<T>(sequence.batch, 0, channel_) + sequence.begin + tile_.begin;
  }
  [[nodiscard]] __device__ __forceinline__ int shift_of(const T* row) const {
    return (misalignment(row, 16) + origin_) & (kSize - 1);
  }
  [[nodiscard]] __device__ __forceinline__ int position(int pass, int i) const {
    return origin_ + pass + (i * kWarpSize + lane()) * kSize;
  }
  [[nodiscard]] __device__ __forceinline__ bool is_vector(int t) const {
    return t >= vectors_begin_ && t < vectors_end_;
  }

  // The first tile's lower lanes take the tokens before the vectors, and the last tile's upper
  // lanes those after them.
  [[nodiscard]] __device__ __forceinline__ int single_position() const {
    constexpr int kHalf = kWarpSize / 2;
    static_assert(kSize < kHalf);
    if (lane() < kHalf) {
      const int t = kHalo + lane();
      return tile_.begin == 0 && t < lesser(vectors_begin_, length_) ? t : kNoPosition;
    }
    const int t = vectors_end_ + lane() - kHalf;
    return length_ <= Shape::kTileTokens && t < length_ ? t : kNoPosition;
  }

  __device__ __forceinline__ void write_vector(const Filter& filter, const Stretch<T, kLead>& input,
                                               const Stretch<T, 0>& addend, int first,
                                               const uint8_t* masks) const {
    float x[kLead + kSize];
    input.unpack(x_shift_, x);
    TapMask mask[kSize];
    float y[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      mask[i] = Shape::kExtras && p_.seq_idx ? masks[first + i] : kAllTaps;
      y[i] = filter.apply(x + kLead + i, mask[i] & taps_of(p_.width));
    }
    activate(p_.activation, y);
    if (has_residual()) {
      float residual[kSize];
      addend.unpack(residual_shift_, residual);
#pragma unroll
      for (int i = 0; i < kSize; ++i) y[i] += residual[i];
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) y[i] = mask[i] == 0 ? 0 : y[i];
    cuda::Vector<T>::pack(y).store_global(y_ + first);
  }

  __device__ __forceinline__ void write_single(const Filter& filter, const T (&inputs)[kMaxTaps],
                                               int t) const {
    float x[kMaxTaps];
#pragma unroll
    for (int i = 0; i < kMaxTaps; ++i) x[i] = to_float(inputs[i]);
    const TapMask mask = Shape::kExtras ? tap_mask(p_, tile_.sequence, tile_.begin + t) : kAllTaps;
    float y[1] = {filter.apply(x + kHalo, mask & taps_of(p_.width))};
    activate(p_.activation, y);
    if (has_residual()) y[0] += to_float(residual_[t]);
    y_[t] = from_float<T>(mask == 0 ? 0 : y[0]);
  }

  const Problem& p_;
  const Tile& tile_;
  int64_t channel_;
  const T* x_;
  const T* residual_;
  T* y_;
  int origin_;  // The last position up to 0 where y is aligned.
  int x_shift_;
  int residual_shift_;
  int length_;  // To the end of the sequence, or far enough past the tile.
  int vectors_begin_;
  int vectors_end_;
};

template <class Shape>
__device__ __forceinline__ void convolve_rows(const Problem& p, const TileGrid& grid) {
  const Tile tile = grid.tile(p);
  if (tile.empty() || tile.sequence.length <= kHalo) return;
  uint8_t* masks = cuda::dynamic_shared<uint8_t>();
  if (Shape::kExtras && p.seq_idx) {
    masks += Shape::kSize;
    const auto end =
        static_cast<int>(lesser<int64_t>(Shape::kTileTokens, tile.sequence.length - tile.begin));
#pragma unroll 1
    for (int t = static_cast<int>(threadIdx.x) - Shape::kSize; t < end; t += Shape::kThreads) {
      masks[t] = static_cast<uint8_t>(tap_mask(p, tile.sequence, tile.begin + t));
    }
    __syncthreads();
  }
  const int64_t channel = int64_t{tile.group} * Shape::kWarps + threadIdx.x / kWarpSize;
  if (channel >= p.channels) return;
  const RowWalk<Shape> walk(p, tile, channel);
  if (tile.sequence.padding) {
    walk.write_zeros();
  } else {
    walk.run(masks);
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    channel_first_kernel(const __grid_constant__ Problem p, const __grid_constant__ TileGrid grid,
                         int32_t* error_flag) {
  if (!grid.run_start(p, error_flag)) convolve_rows<Shape>(p, grid);
  zero_gaps(p);
}

template <class Shape>
TileGrid row_grid(const Problem& p) {
  return {p, Shape::kThreads, Shape::kWarps, Shape::kTileTokens, Fastest::kTokens};
}

template <class Shape>
void launch_channel_first(const Problem& p, const Context& context) {
  const TileGrid grid = row_grid<Shape>(p);
  cuda::launch<channel_first_kernel<Shape>>(
      context, {grid.blocks, Shape::kThreads, p.seq_idx ? Shape::kMasks : 0}, p, grid,
      context.error_flag);
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  if (const Verdict verdict = supports_taps(p); verdict.kind != Verdict::kAccepts) return verdict;
  if (const Verdict verdict = supports_rows(p); verdict.kind != Verdict::kAccepts) return verdict;
  if (p.y.stride[1] != 1 || (p.residual && p.residual.stride[1] != 1)) {
    return bad_layout(p, "x is channel-first, but y or residual is not");
  }
  return supports_grid(row_grid<FirstShape<float, false>>(p));  // It has the most tiles.
}

void run(const Problem& p, const Context& context) {
  with_variant(p, [&]<class T, bool kExtras>(Variant<T, kExtras>) {
    launch_channel_first<FirstShape<T, kExtras>>(p, context);
  });
}

}  // namespace

constinit const Kernel<Problem> kCudaChannelFirst = {
    .name = "cuda_channel_first", .backend = Backend::kCuda, .supports = supports, .run = run};

}  // namespace dk::causal_conv
