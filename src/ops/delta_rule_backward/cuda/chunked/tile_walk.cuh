// The order of a block's steps, and the copies that run ahead of them.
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

// Fills in the step at the cursor, and moves that on. One warp does it, a tensor a lane.
__device__ __forceinline__ void plan_step(const delta_rule::Problem& p, TileShared& shared,
                                          Step& step) {
  const int lane = cuda::fresh_lane();
  Cursor at = shared.cursor;
  while (at.item < kMostTilesPerBlock && shared.items[at.item].rows == 0) ++at.item;
  __syncwarp();
  if (at.item == kMostTilesPerBlock) {
    if (lane == 0) step.rows = 0;
    if (lane == 0) shared.cursor = at;
    __syncwarp();
    return;
  }
  const Item item = shared.items[at.item];
  const int head = value_head(p, item.key_head, at.member);
  if (lane < kTensors) {
    const Source& source = shared.sources.of[lane];
    const int64_t offset = item.batch * source.batch + item.begin * source.token +
                           item.tile * source.tile + head * source.head +
                           item.key_head * source.key_head;
    step.tensors[lane] = {source.data + offset, source.row, source.dtype};
  }
  if (lane == 0) {
    step.rows = item.rows;
    step.first_key = at.first_key;
    step.head = head;
    step.starts_item = at.member == 0;
    step.ends_head = at.first_key + kBlockKeys >= p.key_dim;
    step.ends_item = step.ends_head && at.member + 1 == group_size(p);
    // nvcc 13.0 drops the zeros from a choice between partly initialised structs.
    shared.cursor.item = step.ends_item ? at.item + 1 : at.item;
    shared.cursor.member = step.ends_item ? 0 : at.member + int{step.ends_head};
    shared.cursor.first_key = step.ends_head ? 0 : at.first_key + kBlockKeys;
  }
  __syncwarp();
}

// Fills the stages in turn. Every thread of the block takes part.
class StageLoader {
 public:
  __device__ __forceinline__ StageLoader(const delta_rule::Problem& p, const Step* steps)
      : p_(p), steps_(steps) {}

  // Starts copying the next slice, if there is one, as a group of copies.
  __device__ __forceinline__ void start(TileStage& stage, int warp) {
    const Step& step = steps_[index_];
    if (step.rows > 0) {
      const unsigned thread = warp * cuda::kWarpSize + cuda::fresh_lane();
      copy_rows(stage.gradients.half<0>(), step, kGradO, thread);
      copy_rows(stage.gradients.half<1>(), step, kGradResiduals, thread);
      copy_rows(stage.residuals, step, kResiduals, thread);
      copy_states(stage.states[0], step, kStates, thread);
      copy_states(stage.states[1], step, kGradStates, thread);
      column_ += kSliceColumns;
      if (columns() <= 0) {
        prefetch(step, thread);
        column_ = 0;
        index_ = (index_ + 1) % kStepRing;
      }
    }
    cuda::close_copy_group();
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int columns() const {
    return static_cast<int>(p_.value_dim) - column_;
  }

  template <class Tile>
  __device__ __forceinline__ void copy_rows(Tile& tile, const Step& step, Tensor tensor,
                                            unsigned thread) const {
    const auto column = static_cast<int>(thread % 8 * 8);
    const int rows = column < columns() ? step.rows : 0;
    Rows from = step.tensors[tensor];
    from.first = cuda::advance(from.first, column_ + column, 2);
#pragma unroll
    for (int row = 0; row < kTileTokens; row += kTileThreads / 8) {
      const int token = row + token_in_row(static_cast<int>(thread / 8));
      cuda::copy_async(tile.at(row, 0, thread / 8, column), row_of(from, token), token < rows);
    }
  }

  __device__ __forceinline__ void copy_states(uint4 (&to)[kSliceColumns / 16][kTileThreads],
                                              const Step& step, Tensor tensor,
                                              unsigned thread) const {
    Rows from = step.tensors[tensor];
    const unsigned byte = step.first_key * (Trail::kBlockBytes / 16) + 16 * thread;
    const int count = byte < static_cast<unsigned>(from.token_bytes) ? columns() : 0;
    from.first = cuda::advance(row_of(from, column_ / 16), static_cast<int>(byte), 1);
#pragma unroll
    for (int i = 0; i < kSliceColumns / 16; ++i) {
      cuda::copy_async(&to[i][thread], row_of(from, i), 16 * i < count);
    }
  }

  // Asks L2 for what the step reads without a stage.
  __device__ __forceinline__ void prefetch(const Step& step, unsigned thread) const {
    const auto token = static_cast<int>(thread / 4);
    const unsigned part = thread % 4;
    const unsigned channel = step.first_key + 32 * part;
    if (token >= step.rows) return;
    if (const Rows own = step.tensors[part == 0 ? kHeadG : (part == 1 ? kHeadGate : kNorms)]) {
      cuda::prefetch_to_l2(row_of(own, token));
    }
    if (channel >= p_.key_dim) return;
    const auto ask = [&](Tensor tensor, unsigned byte) {
      cuda::prefetch_to_l2(row_of(step.tensors[tensor], token) + byte);
    };
    const auto ask_gate = [&](Tensor tensor, dk_dtype dtype) {
      ask(tensor, dtype == DK_FLOAT32 ? 4 * channel : 2 * channel);
      if (dtype == DK_FLOAT32 && channel + 16 < p_.key_dim) ask(tensor, 4 * channel + 64);
    };
    if (step.starts_item) {
      ask(kQ, 2 * channel);
      ask(kK, 2 * channel);
    }
    if (p_.g_per_channel) ask_gate(kChannelG, p_.g.dtype);
    if (p_.erase_per_channel) ask_gate(kChannelErase, p_.erase.dtype);
  }

  const delta_rule::Problem& p_;
  const Step* steps_;
  unsigned index_ = 0;
  int column_ = 0;
};

}  // namespace dk::delta_rule::backward
