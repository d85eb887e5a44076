// The top-k for few queries, and the general one. Several warps share a query's tiles, with a lane
// to a block, and each keeps its 32 best keys sorted across its lanes. Where the queries are too
// few to fill the card, their tiles are split among thread blocks, and a second kernel merges the
// lists.
#include <cstdint>

#include "ops/block_topk/cuda/products.cuh"
#include "ops/block_topk/kernels.h"
#include "platform/cuda/device.h"
#include "platform/cuda/launch.cuh"

namespace dk::block_topk {
namespace {

using cuda::kAllLanes;
using cuda::kWarpSize;

constexpr int kMostWarps = 16;
constexpr int64_t kListBytes = kWarpSize * sizeof(Key);

struct Schedule {
  bool staged;    // Otherwise every lane reads its centroid from where it lies.
  int warps;      // A power of two.
  int splits;     // Thread blocks to a query.
  int64_t ranks;  // The keys that each hands on, if there are several.
  Key* lists;     // [query, split, rank]
};

// Of this lane's key and that at `distance`, the larger if `high`.
__device__ __forceinline__ Key exchange(Key key, int distance, bool high) {
  const Key other = __shfl_xor_sync(kAllLanes, key, distance);
  return (other > key) == high ? other : key;
}

__device__ __forceinline__ Key sort_ascending(Key key) {
  const int lane = cuda::lane_index();
#pragma unroll
  for (int stage = 0; stage < 5; ++stage) {
#pragma unroll
    for (int bit = stage; bit >= 0; --bit) {
      key = exchange(key, bit == stage ? (2 << bit) - 1 : 1 << bit, (lane >> bit & 1) != 0);
    }
  }
  return key;
}

// The best 32 of two lists, descending.
__device__ __forceinline__ Key merge(Key descending, Key ascending) {
  Key key = greater(descending, ascending);
#pragma unroll
  for (int bit = 4; bit >= 0; --bit) {
    key = exchange(key, 1 << bit, (cuda::lane_index() >> bit & 1) == 0);
  }
  return key;
}

// Calls `sink(rank, key)` for the `ranks` best keys, or kNoKey, of the whole thread block. A warp
// gets its keys from `source(tile, is the first pass)` for every `step`-th tile from `last` down.
template <class Source, class Sink>
__device__ __forceinline__ void select(int64_t ranks, int64_t last, int step, Source source,
                                       Sink sink) {
  const int lane = cuda::lane_index();
  const int warp = cuda::warp_index();
  Key* lists = cuda::dynamic_shared<Key>();
  Key ceiling = kAboveAll;
  for (int64_t rank = 0; rank == 0 || rank < ranks; rank += kWarpSize) {
    Key best = kNoKey;
    for (int64_t tile = ceiling == kNoKey ? -1 : last; tile >= 0; tile -= step) {
      Key key = source(tile, rank == 0);
      if (key >= ceiling) key = kNoKey;
      if (__any_sync(kAllLanes, key > __shfl_sync(kAllLanes, best, kWarpSize - 1)) != 0) {
        best = merge(best, sort_ascending(key));
      }
    }
    __syncthreads();
    for (auto half = static_cast<int>(blockDim.x / kWarpSize / 2);; half /= 2) {
      if (warp >= half && warp < greater(2 * half, 1)) lists[warp * kWarpSize + lane] = best;
      __syncthreads();
      if (half == 0) break;
      if (warp < half) best = merge(best, lists[(warp + half + 1) * kWarpSize - 1 - lane]);
    }
    ceiling = lists[kWarpSize - 1];
    if (warp == 0 && rank + lane < ranks) sink(rank + lane, best);
  }
}

struct Query {
  __device__ __forceinline__ Query(const Problem& p, int64_t index)
      : row(index / p.tokens),
        token(index % p.tokens),
        field(p.field(p.positions.first(row), token)) {}

  __device__ __forceinline__ void store_own_block(const Problem& p) const {
    if (threadIdx.x == 0 && field.forced != 0 && p.slots > 0) {
      p.store_index(row, token, 0, field.own);
    }
  }

  __device__ __forceinline__ void store(const Problem& p, int64_t rank, Key key) const {
    const int64_t slot = field.forced + rank;
    p.store_index(row, token, slot, key == kNoKey ? p.unranked(field, slot) : block_of(key));
  }

  int64_t row, token;
  Field field;
};

// A lane's block within a tile, and its dot product.
struct Product {
  int block;
  float dot;
};

__device__ __forceinline__ Product multiply_staged(const Staging& staging, const unsigned char* q,
                                                   const unsigned char* centroids) {
  Product product = {cuda::lane_index(), 0};
  if (staging.dtype == DK_FLOAT32) {
    centroids += product.block * staging.pitch;
    for (int at = 0; at < staging.pieces * 16; at += 16) {
      product.dot = add_products(product.dot, load_piece(q + at), load_piece(centroids + at));
    }
    return product;
  }
  // Every row of the product is the same, so each group of lanes takes another of its elements.
  cuda::Accumulator<kTileBlocks> dots[1] = {};
  staging.multiply(dots, q, 0, centroids);
  const cuda::FragmentPlace place;
#pragma unroll
  for (int i = 0; i < 8; ++i) product.dot = place.row == i ? dots[0].x[i / 2][i % 2] : product.dot;
  product.block = place.row / 2 * 8 + place.column + place.row % 2;
  return product;
}

__global__ void __launch_bounds__(kMostWarps* kWarpSize, 2)
    score_kernel(const __grid_constant__ Problem p, const __grid_constant__ Staging staging,
                 const __grid_constant__ Schedule schedule) {
  const int lane = cuda::lane_index();
  const int warp = cuda::warp_index();
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const Query query(p, blockIdx.x);
  const int64_t rivals = query.field.rivals;

  const auto source = [&](int64_t tile, bool first_pass) {
    const int64_t first = tile * kTileBlocks;
    Product product = {lane, 0};
    if (schedule.staged && first < rivals) {
      unsigned char* q = cuda::dynamic_shared() + schedule.warps * kListBytes +
                         warp * (kTileBlocks + 1) * staging.pitch;
      unsigned char* centroids = q + staging.pitch;
      __syncwarp();
      staging.start(p.centroids, staging.copies_centroids, query.row, first, kTileBlocks, rivals,
                    centroids, lane, kWarpSize);
      staging.start(p.q, staging.copies_q, query.row, query.token, 1, p.tokens, q, lane, kWarpSize);
      cuda::wait_for_copies();
      __syncwarp();
      product = multiply_staged(staging, q, centroids);
    } else if (first + lane < rivals) {
#pragma unroll 1
      for (int64_t d = 0; d < p.channels; ++d) {
        product.dot = fmaf(p.q.load<float>(p.q.offset(query.row, query.token, d)),
                           p.centroids.load<float>(p.centroids.offset(query.row, first + lane, d)),
                           product.dot);
      }
    }
    const int64_t block = first + product.block;
    const float bias = bias_at(static_cast<float>(p.distance_penalty), query.field.own - block);
    const float score = fmaf(product.dot, static_cast<float>(p.scale), bias);
    if (p.scores && first_pass && block < p.blocks) {
      p.scores.store(p.scores.offset(query.row, query.token, block),
                     block < rivals ? score : Problem::fixed_score(query.field, block));
    }
    return block < rivals ? make_key(score, static_cast<int32_t>(block)) : kNoKey;
  };

  const bool alone = schedule.splits == 1;
  if (alone) query.store_own_block(p);
  const int64_t tiles = ceil_div<int64_t>(p.scores ? p.blocks : rivals, kTileBlocks);
  select(alone ? p.slots - query.field.forced : schedule.ranks,
         tiles - 1 - (static_cast<int>(blockIdx.y) * schedule.warps + warp),
         schedule.splits * schedule.warps, source, [&](int64_t rank, Key key) {
           if (alone) return query.store(p, rank, key);
           const int64_t list = int64_t{blockIdx.x} * schedule.splits + blockIdx.y;
           schedule.lists[list * schedule.ranks + rank] = key;
         });
}

__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    merge_kernel(const __grid_constant__ Problem p, const __grid_constant__ Schedule schedule) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const Query query(p, blockIdx.x);
  const int64_t count = schedule.splits * schedule.ranks;
  const Key* keys = schedule.lists + blockIdx.x * count + cuda::lane_index();
  query.store_own_block(p);
  select(
      p.slots - query.field.forced, count / kWarpSize - 1 - cuda::warp_index(),
      static_cast<int>(blockDim.x / kWarpSize),
      [&](int64_t tile, bool /*first_pass*/) { return keys[tile * kWarpSize]; },
      [&](int64_t rank, Key key) { query.store(p, rank, key); });
}

// The fewest warps that take an item each, up to `most`.
int warps_for(int64_t items, int64_t most) {
  int warps = 1;
  while (warps < items && 2 * warps <= lesser<int64_t>(most, kMostWarps)) warps *= 2;
  return warps;
}

int64_t bytes_per_warp(const Problem& p, bool staged) {
  return kListBytes + (staged ? (kTileBlocks + 1) * Staging(p).pitch : 0);
}

Schedule make_schedule(const Problem& p, const Context& context, bool staged) {
  const cuda::DeviceInfo& device = cuda::device_info(context.device.index);
  const int64_t queries = greater<int64_t>(p.batch * p.tokens, 1);
  const int64_t tiles = ceil_div<int64_t>(p.blocks, kTileBlocks);
  // More warps than the card holds would only have more lists to merge.
  const int64_t share = ceil_div(int64_t{2} * kMostWarps * device.multiprocessors, queries);
  const int warps =
      warps_for(tiles, lesser(share, device.shared_bytes / bytes_per_warp(p, staged)));
  const int64_t ranks = round_up<int64_t>(lesser(p.slots, p.blocks), kWarpSize);
  // The second launch costs less than a second tile.
  const bool splits = tiles > warps && ranks > 0;
  return {staged, warps,
          splits ? static_cast<int>(greater<int64_t>(lesser(tiles, share) / warps, 1)) : 1, ranks,
          static_cast<Key*>(context.workspace)};
}

template <bool kStaged>
size_t workspace_bytes(const Problem& p, const Context& context) {
  const Schedule schedule = make_schedule(p, context, kStaged);
  if (schedule.splits == 1) return 0;
  return p.batch * p.tokens * schedule.splits * schedule.ranks * sizeof(Key);
}

template <bool kStaged>
void run(const Problem& p, const Context& context) {
  const Schedule schedule = make_schedule(p, context, kStaged);
  const int64_t queries = p.batch * p.tokens;
  cuda::launch<score_kernel>(context,
                             {.grid = {queries, schedule.splits},
                              .block = int64_t{schedule.warps} * kWarpSize,
                              .shared_bytes = schedule.warps * bytes_per_warp(p, kStaged),
                              .overlap = true},
                             p, Staging(p), schedule);
  if (schedule.splits == 1) return;
  const int64_t warps = warps_for(schedule.splits * schedule.ranks / kWarpSize, kMostWarps);
  cuda::launch<merge_kernel>(context,
                             {.grid = queries,
                              .block = warps * kWarpSize,
                              .shared_bytes = warps * kListBytes,
                              .overlap = true},
                             p, schedule);
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  const Verdict verdict = supports_staging(p);
  const bool few = p.tokens <= 4 || p.batch * p.tokens <= 1536;  // As measured on an H100.
  return verdict.kind != Verdict::kAccepts || few ? verdict : defers("there are many queries");
}

}  // namespace

constinit const Kernel<Problem> kCudaDecode = {.name = "cuda_decode",
                                               .backend = Backend::kCuda,
                                               .supports = supports,
                                               .workspace_bytes = workspace_bytes<true>,
                                               .run = run<true>};

constinit const Kernel<Problem> kCudaGeneral = {.name = "cuda_general",
                                                .backend = Backend::kCuda,
                                                .general = true,
                                                .workspace_bytes = workspace_bytes<false>,
                                                .run = run<false>};

}  // namespace dk::block_topk
