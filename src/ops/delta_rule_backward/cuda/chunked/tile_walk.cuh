// Which tiles a block takes, and the order of its steps.
#pragma once

#include "ops/delta_rule_backward/cuda/chunked/tile.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::delta_rule::backward {

// Blocks take every `blocks`-th item, so that neighbouring heads are read at the same time.
__device__ __forceinline__ Item find_item(const delta_rule::Problem& p, const TileWork& work,
                                          int index) {
  const unsigned number = blockIdx.x + static_cast<unsigned>(index * work.blocks);
  const auto heads = static_cast<unsigned>(p.key_heads);
  Item item = {.tile = static_cast<int>(number / heads),
               .key_head = static_cast<int>(number % heads)};
  if (item.tile >= work.trail.tiles) return {.tile = -1};
  const int64_t n = p.sequences.sequence_of_tile(item.tile, kTileTokens);
  const Sequence sequence = p.sequences[n];
  const int64_t skipped = (item.tile - p.sequences.first_tile(n, kTileTokens)) * kTileTokens;
  if (skipped < 0 || skipped >= sequence.length) return item;
  item.batch = static_cast<int>(sequence.batch);
  item.begin = static_cast<int>(sequence.begin + skipped);
  (sequence.padding ? item.zero_rows : item.rows) =
      static_cast<int>(lesser<int64_t>(sequence.length - skipped, kTileTokens));
  return item;
}

inline Sources make_sources(const Problem& p, const TileWork& work) {
  const delta_rule::Problem& f = p.forward;
  Sources sources = {};
  const auto tokens = [&](Tensor tensor, const View<4>& view) {
    if (!view) return;
    const int64_t size = size_of(view.dtype);
    Source& source = sources.of[tensor];
    source = {.data = static_cast<char*>(view.data),
              .batch = view.stride[0] * size,
              .token = view.stride[1] * size,
              .row = static_cast<int>(view.stride[1] * size),
              .dtype = view.dtype};
    (tensor <= kGradK ? source.key_head : source.head) = view.stride[2] * size;
  };
  const auto tiles = [&](Tensor tensor, void* data, int64_t bytes, int row) {
    if (data == nullptr) return;
    sources.of[tensor] = {.data = static_cast<char*>(data),
                          .tile = bytes,
                          .head = work.trail.tiles * bytes,
                          .row = row,
                          .dtype = DK_FLOAT32};
  };
  tokens(kQ, f.q);
  tokens(kK, f.k);
  tokens(kGradQ, p.grad_q);
  tokens(kGradK, p.grad_k);
  tokens(f.g_per_channel ? kChannelG : kHeadG, f.g);
  tokens(f.g_per_channel ? kGradChannelG : kGradHeadG, p.grad_g);
  tokens(f.erase_per_channel ? kChannelErase : kHeadGate, f.erase);
  tokens(f.erase_per_channel ? kGradChannelErase : kGradHeadGate, p.grad_erase);
  tokens(kHeadGate, f.beta);
  tokens(kGradHeadGate, p.grad_beta);
  tokens(kGradO, p.grad_o);
  tokens(kGradResiduals, p.grad_v);
  tokens(kResiduals, work.residuals);
  const int state_row = Trail::key_blocks(f) * Trail::kBlockBytes;
  tiles(kStates, work.trail.state(f, 0, 0, 0), Trail::state_bytes(f), state_row);
  tiles(kGradStates, work.trail.state(f, 1, 0, 0), Trail::state_bytes(f), state_row);
  tiles(kNorms, work.trail.norms, kTileTokens * sizeof(float2), sizeof(float2));
  tiles(kShares, work.shares, TileWork::share_channels(f) * 2 * 4, 0);
  return sources;
}

__device__ __forceinline__ int group_size(const delta_rule::Problem& p) {
  return static_cast<int>(p.value_heads) / static_cast<int>(p.key_heads);
}

__device__ __forceinline__ int value_head(const delta_rule::Problem& p, int key_head, int member) {
  return p.tiled_heads ? member * static_cast<int>(p.key_heads) + key_head
                       : key_head * group_size(p) + member;
}

// Works out a block's steps in order. One warp does it, a tensor a lane.
class StepPlanner {
 public:
  __device__ __forceinline__ void next(const delta_rule::Problem& p, const TileShared& shared,
                                       Step& step) {
    while (item_ < kMostTilesPerBlock && shared.items[item_].rows == 0) ++item_;
    const int lane = cuda::fresh_lane();
    __syncwarp();
    if (item_ == kMostTilesPerBlock) {
      if (lane == 0) step.rows = 0;
      __syncwarp();
      return;
    }
    const Item item = shared.items[item_];
    const int head = value_head(p, item.key_head, member_);
    const bool ends_head = first_key_ + kBlockKeys >= p.key_dim;
    const bool ends_item = ends_head && member_ + 1 == group_size(p);
    if (lane < kTensors) {
      const Source& source = shared.sources.of[lane];
      const int64_t offset = item.batch * source.batch + item.begin * source.token +
                             item.tile * source.tile + head * source.head +
                             item.key_head * source.key_head;
      step.tensors[lane] = {source.data + offset, source.row, source.dtype};
    }
    if (lane == 0) {
      step.rows = item.rows;
      step.first_key = first_key_;
      step.head = head;
      step.starts_item = member_ == 0;
      step.ends_head = ends_head;
      step.ends_item = ends_item;
    }
    __syncwarp();
    item_ += int{ends_item};
    member_ = ends_item ? 0 : member_ + int{ends_head};
    first_key_ = ends_head ? 0 : first_key_ + kBlockKeys;
  }

 private:
  int item_ = 0;
  int member_ = 0;  // Among the value heads of the key head.
  int first_key_ = 0;
};

// Zeroes what no step writes: rows of no sequence or of a padding one, and idle tiles' shares.
__attribute__((noinline)) inline __device__ void zero_unused(const Problem& p, const TileWork& work,
                                                             const Item* items) {
  const delta_rule::Problem& f = p.forward;
  const auto for_tensors = [&](auto function) {
    function(p.grad_q, true, f.key_dim);
    function(p.grad_k, true, f.key_dim);
    if (p.grad_g) function(p.grad_g, false, f.g_per_channel ? f.key_dim : 1);
    if (p.grad_beta) function(p.grad_beta, false, 1);
    if (p.grad_erase) function(p.grad_erase, false, f.erase_per_channel ? f.key_dim : 1);
  };
  if (f.sequences.leading_gap().end > 0 || f.sequences.trailing_gap().begin < f.sequences.tokens) {
    cuda::zero_gaps(f.sequences, p.grad_v, f.value_heads, f.value_dim);
    for_tensors([&](const View<4>& view, bool by_key_head, int64_t channels) {
      cuda::zero_gaps(f.sequences, view, by_key_head ? f.key_heads : f.value_heads, channels);
    });
  }
  for (int index = 0; index < kMostTilesPerBlock && items[index].tile >= 0; ++index) {
    const Item& item = items[index];
    for (int member = 0; item.rows == 0 && member < group_size(f); ++member) {
      const int head = value_head(f, item.key_head, member);
      const int64_t shares = work.shares != nullptr ? 2 * TileWork::share_channels(f) : 0;
      for (int64_t i = threadIdx.x; i < shares; i += blockDim.x) {
        work.shares_of(f, head, item.tile)[i] = 0.0F;
      }
      if (item.zero_rows == 0) continue;
      for_tensors([&](View<4> view, bool by_key_head, int64_t channels) {
        view.data = chunked::rows_of(view, 0, 0, by_key_head ? item.key_head : head, 0).first;
        cuda::zero_rows(view, item.batch, {item.begin, item.begin + item.zero_rows}, 1, channels,
                        cuda::share_of_block());
      });
    }
  }
}

// Finds the block's items, and waits for the scans.
__device__ __forceinline__ void start_tiles(const Problem& p, const TileWork& work,
                                            const Sources& sources, TileShared& shared) {
  if (threadIdx.x < kTensors) shared.sources.of[threadIdx.x] = sources.of[threadIdx.x];
  // The scans that this grid may overlap do not write index tensors, and have waited for them.
  if (threadIdx.x < kMostTilesPerBlock) {
    shared.items[threadIdx.x] = find_item(p.forward, work, static_cast<int>(threadIdx.x));
  }
  __syncthreads();
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  if (cuda::has_indices(p.forward.sequences) || p.forward.sequences.first_valid_slot > 0) {
    zero_unused(p, work, shared.items);
  }
}

}  // namespace dk::delta_rule::backward
