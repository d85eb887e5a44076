#include "ops/causal_conv_backward/cuda/tuned.cuh"

namespace dk::causal_conv::backward {
namespace {

constexpr int kThreads = 128;

// The last sequence that starts at a packed token or before it, or 0.
__device__ __forceinline__ int64_t sequence_at(const Sequences& sequences, int64_t token) {
  int64_t low = 0;
  for (int64_t high = sequences.count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (sequences.boundary(middle) <= token ? low : high) = middle;
  }
  return low;
}

DK_INLINE int64_t mask_count(const Problem& p) {
  return p.forward.sequences.batch * MaskTable::pitch(p);
}

__global__ void __launch_bounds__(kThreads)
    mask_kernel(const __grid_constant__ Problem p, uint8_t* masks) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const int64_t index = cuda::share_of_grid().index;
  if (index >= mask_count(p)) return;
  const Sequences& sequences = p.forward.sequences;
  const int64_t token = index % MaskTable::pitch(p) - MaskTable::kMargin;
  const Sequence sequence =
      cuda::fetch_sequence(sequences, sequences.cu_seqlens ? sequence_at(sequences, token)
                                                           : index / MaskTable::pitch(p));
  const int64_t t = token - sequence.begin;
  const bool used = t >= first_tuned_token(p) && t < sequence.length && !sequence.padding;
  masks[index] =
      used ? tap_mask(p.forward, sequence, t) & taps_of(lesser(p.forward.width, t + 1)) : 0;
}

}  // namespace

RowTiles::RowTiles(const Problem& p, TileShape shape, int64_t workers) {
  constexpr int64_t kMostTokens = 1 << 20;  // Positions in a tile have 32 bits.
  constexpr int64_t kMostRounds = 8;
  const Sequences& sequences = p.forward.sequences;
  int64_t best = INT64_MAX;
  for (int64_t rounds = 1; rounds <= kMostRounds; ++rounds) {
    const int64_t pieces = greater<int64_t>(rounds * workers / sequences.batch, 1);
    const int64_t share = lesser(ceil_div(sequences.tokens, pieces), kMostTokens);
    const int64_t size =
        round_up(greater(share, shape.overhead / 2) + shape.halo, shape.step) - shape.halo;
    const int64_t tiles = ceil_div(sequences.tokens, size);
    const int64_t cost = ceil_div(tiles * sequences.batch, workers) * (size + shape.overhead);
    if (cost >= best) continue;
    best = cost;
    tokens = size;
    per_row = tiles;
  }
  count = per_row * sequences.batch;
  parts = lesser(count, workers);
}

size_t tuned_workspace_bytes(const Problem& p, const Context& context, const RowTiles& tiles) {
  return tuned_sum_bytes(p, context, tiles.parts) + (MaskTable::is_needed(p) ? mask_count(p) : 0);
}

MaskTable start_tuned(const Problem& p, const Context& context, const RowTiles& tiles) {
  if (!MaskTable::is_needed(p)) return {};
  uint8_t* masks =
      static_cast<uint8_t*>(context.workspace) + tuned_sum_bytes(p, context, tiles.parts);
  const int64_t blocks = ceil_div<int64_t>(mask_count(p), kThreads);
  cuda::launch<mask_kernel>(context, {.grid = blocks, .block = kThreads, .overlap = true}, p,
                            masks);
  return {masks};
}

}  // namespace dk::causal_conv::backward
