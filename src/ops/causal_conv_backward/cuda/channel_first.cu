// The backward pass where tokens are adjacent in memory. A warp takes a stretch of one channel and
// walks it from the end, a vector to a lane. What a vector's outputs add to the gradients of the
// kHalo tokens before it passes to the lane below. x and grad_y are copied ahead into a ring in
// shared memory.
//
// Vectors are placed so that the stores to grad_x are aligned. Those that are not aligned in
// another tensor, or cross an end of the row, move element by element, with zeros outside.
#include <cstdint>

#include "ops/causal_conv_backward/cuda/tuned.cuh"
#include "ops/causal_conv_backward/kernels.h"
#include "platform/cuda/ptx_copy.cuh"

namespace dk::causal_conv::backward {
namespace {

constexpr int kWarps = 4;                    // Of a block, each with its own channel
constexpr int kResidentBlocks = 6;           // Of a multiprocessor
constexpr int kStages = 2;                   // Four or eight were no faster on an H200.
constexpr int kMargin = MaskTable::kMargin;  // At least two vectors

// One channel of a tensor. Positions count from a tile's first token, and [begin, end) may be used.
template <class T>
class ClippedRow {
 public:
  using Vector = cuda::Vector<T>;

  ClippedRow() = default;
  // Vectors start at `origin`, and whole vectors from there.
  __device__ __forceinline__ ClippedRow(T* data, int origin, int begin, int end)
      : data_(data),
        begin_(begin),
        end_(end),
        last_whole_(misalignment(data, 16) == -origin ? end - kSize : begin - 1) {}

  __device__ __forceinline__ void copy(int first, Vector& to) const {
    if (is_whole(first)) return cuda::start_copy<sizeof(Vector)>(&to, data_ + first);
    struct {
      T at[kSize];
    } elements = {};
    if (first < end_ && first + kSize > begin_) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (has(first + i)) elements.at[i] = data_[first + i];
      }
    }
    to = bit_cast<Vector>(elements);
  }

  __device__ __forceinline__ void store(int first, const float* values) const {
    if (is_whole(first)) return Vector::pack(values).store_global(data_ + first);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (has(first + i)) data_[first + i] = from_float<T>(values[i]);
    }
  }

 private:
  static constexpr int kSize = cuda::kVectorSize<T>;

  [[nodiscard]] __device__ __forceinline__ bool has(int t) const { return t >= begin_ && t < end_; }
  [[nodiscard]] __device__ __forceinline__ bool is_whole(int first) const {
    return first >= begin_ && first <= last_whole_;
  }

  T* data_;
  int begin_;
  int end_;
  int last_whole_;
};

// A warp's inputs for one step. x has the vector before them too.
template <class T>
struct RowStage {
  cuda::Vector<T> x[1 + kWarpSize];
  cuda::Vector<T> grad_y[kWarpSize];
};

// A warp's part of a tile. With kExtras, each position has a mask.
template <class T, bool kExtras>
class RowWalk {
 public:
  __device__ __forceinline__ RowWalk(const Problem& p, const RowTile& tile, int tile_tokens,
                                     int64_t channel)
      : p_(p) {
    const auto row = [&](const View<3>& view) {
      return view.pointer<T>(tile.batch, tile.begin, channel);
    };
    const auto length = static_cast<int>(
        lesser<int64_t>(p.forward.sequences.tokens - tile.begin, tile_tokens + kMargin));
    origin_ = -misalignment(row(p.grad_x ? p.grad_x : p.forward.x), 16);
    own_end_ = length <= tile_tokens ? length : origin_ + tile_tokens;
    end_ = lesser(length, own_end_ + kSize);
    const int begin = tile.begin > 0 ? origin_ : kExtras ? 0 : first_tuned_token(p);
    x_ = {row(p.forward.x), origin_, tile.begin == 0 ? 0 : -kMargin, end_};
    grad_y_ = {row(p.grad_y), origin_, begin, end_};
    grad_x_ = {row(p.grad_x), origin_, begin, own_end_};
    grad_residual_ = {row(p.grad_residual), origin_, begin, own_end_};
  }

  // `masks[t]` is the mask of position t.
  __device__ __forceinline__ void run(const FilterBits& filter_bits, RowStage<T>* ring,
                                      const uint8_t* masks, float (&sums)[kMaxSums]) {
    const int last = ceil_div(end_ - origin_, int{kStepTokens}) - 1;
#pragma unroll
    for (int ahead = 0; ahead < kStages - 1; ++ahead) copy(last - ahead, ring);
    const Filter filter = Filter::of(p_.forward.weight.dtype, p_.forward.bias.dtype, filter_bits);
#pragma unroll 1
    for (int step = last; step >= 0; --step) {
      copy(step - (kStages - 1), ring);
      cuda::wait_for_copy_groups<kStages - 1>();
      __syncwarp();
      take(filter, stage_of(step, ring), position(step), masks, sums);
      __syncwarp();
    }
  }

 private:
  static constexpr int kSize = cuda::kVectorSize<T>;
  static constexpr int kLead = kHalo + 1;
  static constexpr int kStepTokens = kWarpSize * kSize;
  static_assert(kSize >= kLead && 2 * kSize <= kMargin);

  static __device__ __forceinline__ RowStage<T>& stage_of(uint32_t step, RowStage<T>* ring) {
    return ring[step % kStages];
  }
  [[nodiscard]] __device__ __forceinline__ int position(int step) const {
    return origin_ + step * kStepTokens + lane() * kSize;
  }

  __device__ __forceinline__ void copy(int step, RowStage<T>* ring) const {
    if (step >= 0) {
      RowStage<T>& stage = stage_of(step, ring);
      x_.copy(position(step), stage.x[1 + lane()]);
      grad_y_.copy(position(step), stage.grad_y[lane()]);
      if (lane() == 0) x_.copy(position(step) - kSize, stage.x[0]);
    }
    cuda::close_copy_group();
  }

  __device__ __forceinline__ void take(const Filter& filter, const RowStage<T>& stage, int first,
                                       const uint8_t* masks, float (&sums)[kMaxSums]) {
    float x[kLead + kSize];
    float grads[kSize];
    const auto* inputs = reinterpret_cast<const T*>(&stage.x[1 + lane()]);
    cuda::Vector<T, kLead>::load(inputs - kLead).unpack(x);
    cuda::Vector<T>::load(inputs).unpack(x + kLead);
    cuda::Vector<T>(stage.grad_y[lane()]).unpack(grads);
    const bool is_own = first < own_end_;
    const TapMask taps = taps_of(p_.forward.width) | 1U;  // Tap 0 then needs no test.
    TapMask mask[kSize];
    float before[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      mask[i] = kExtras ? masks[lesser(first, end_) + i] : taps;
      before[i] = filter.apply(x + kLead + i, mask[i]);
    }
    if (kExtras && p_.grad_residual && is_own) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) grads[i] = mask[i] == 0 ? 0 : grads[i];
      grad_residual_.store(first, grads);
    }
    differentiate(p_.forward.activation, before, grads);

    float passed[2 * kHalo] = {};
#pragma unroll
    for (int i = kHalo - 1; i >= 0; --i) spread(filter, grads[i], mask[i], passed + kHalo + i);
    float grad_x[kHalo + kSize] = {};
#pragma unroll
    for (int i = 0; i < kHalo; ++i) {
      grad_x[kSize + i] =
          __shfl_sync(cuda::kAllLanes, lane() == 0 ? carry_[i] : passed[i], lane() + 1);
      carry_[i] = passed[i];
    }
    if (!is_own) return;
#pragma unroll
    for (int i = kSize - 1; i >= 0; --i) {
      spread(filter, grads[i], mask[i], grad_x + kHalo + i);
      accumulate(grads[i], x + kLead + i, mask[i], sums);
    }
    if (p_.grad_x) grad_x_.store(first, grad_x + kHalo);
  }

  const Problem& p_;
  ClippedRow<T> x_, grad_y_, grad_x_, grad_residual_;
  int origin_;               // The last position up to 0 where grad_x is aligned.
  int own_end_;              // The vector after this only adds to the gradients before it.
  int end_;                  // Of what is read
  float carry_[kHalo] = {};  // What lane 0 passes on to the next step's last lane.
};

template <class T, bool kExtras>
__global__ void __launch_bounds__(kWarps* kWarpSize,
                                  kExtras ? kResidentBlocks - 1 : kResidentBlocks)
    channel_first_kernel(const __grid_constant__ Problem p, const __grid_constant__ RowTiles tiles,
                         MaskTable table, float* workspace) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const auto parts = static_cast<uint32_t>(tiles.parts);
  const uint32_t part = blockIdx.x % parts;
  const int64_t channel = int64_t{blockIdx.x / parts} * kWarps + threadIdx.x / kWarpSize;
  if (channel >= p.forward.channels) return;
  FilterBits filter_bits;
  filter_bits.fetch(p.forward, channel);
  float sums[kMaxSums] = {};
  RowStage<T>* ring = cuda::dynamic_shared<RowStage<T>>() + threadIdx.x / kWarpSize * kStages;
#pragma unroll 1
  for (int64_t number = part; number < tiles.count; number += parts) {
    const RowTile tile = tiles.at(p, number);
    RowWalk<T, kExtras> walk(p, tile, static_cast<int>(tiles.tokens), channel);
    walk.run(filter_bits, ring, kExtras ? table.row(p, tile.batch) + tile.begin : nullptr, sums);
  }
  if (!p.sums_over_tokens()) return;
  cuda::warp_sums<kWarpSize>(sums);
#pragma unroll
  for (int sum = 0; sum < kMaxSums; ++sum) {
    if (lane() == 0 && sum <= p.forward.width) {
      partial_sum(p, workspace, part, sum, channel) = sums[sum];
    }
  }
}

int64_t row_groups(const Problem& p) { return ceil_div<int64_t>(p.forward.channels, kWarps); }

// Long tiles are best, but a few waves of blocks even out the multiprocessors' work.
RowTiles row_tiles(const Problem& p, const Context& context) {
  constexpr int64_t kWaves = 8;
  const int64_t step = kWarpSize * int64_t{16} / size_of(p.forward.x.dtype);
  return {p,
          {.step = step, .halo = kMargin, .overhead = 2 * step},
          parts_to_fill(context, row_groups(p), kWaves * kResidentBlocks)};
}

template <class T, bool kExtras>
void launch_channel_first(const Problem& p, const Context& context, const RowTiles& tiles) {
  constexpr int64_t kSharedBytes = sizeof(RowStage<T>) * kWarps * kStages;
  const MaskTable table = start_tuned(p, context, tiles);
  cuda::launch<channel_first_kernel<T, kExtras>>(
      context,
      {row_groups(p) * tiles.parts, int64_t{kWarps} * kWarpSize, kSharedBytes, /*overlap=*/true}, p,
      tiles, table, static_cast<float*>(context.workspace));
  finish_tuned(p, context, tiles.parts);
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  const causal_conv::Problem& f = p.forward;
  if (const Verdict verdict = supports_taps(f); verdict.kind != Verdict::kAccepts) return verdict;
  if (const Verdict verdict = supports_rows(f); verdict.kind != Verdict::kAccepts) return verdict;
  for (const View<3>* view : {&p.grad_y, &p.grad_x, &p.grad_residual}) {
    if (*view && view->stride[1] != 1) {
      return bad_layout(f, "x is channel-first, but a gradient is not");
    }
  }
  return accepts();
}

size_t workspace_bytes(const Problem& p, const Context& context) {
  return tuned_workspace_bytes(p, context, row_tiles(p, context));
}

void run(const Problem& p, const Context& context) {
  with_variant(p.forward.x.dtype, MaskTable::is_needed(p),
               [&]<class T, bool kExtras>(Variant<T, kExtras>) {
                 launch_channel_first<T, kExtras>(p, context, row_tiles(p, context));
               });
}

}  // namespace

constinit const Kernel<Problem> kCudaChannelFirst = {.name = "cuda_channel_first",
                                                     .backend = Backend::kCuda,
                                                     .supports = supports,
                                                     .workspace_bytes = workspace_bytes,
                                                     .run = run};

}  // namespace dk::causal_conv::backward
