// The top-k for many queries. A warp scores 32 queries against a tile of centroids, and each lane
// then keeps one query's best. Most scores only meet a threshold: they never get their exact
// penalty or a key. K above 32 takes a pass for each 32 slots.
#include <cstdint>

#include "ops/block_topk/cuda/products.cuh"
#include "ops/block_topk/cuda/shortlist.cuh"
#include "ops/block_topk/kernels.h"
#include "platform/cuda/device.h"
#include "platform/cuda/launch.cuh"

namespace dk::block_topk {
namespace {

using cuda::kAllLanes;
using cuda::kWarpSize;

constexpr int kMostWarps = 2;  // On an H100, one or four are no faster.

// A warp's shared memory. Those of all warps are followed by the queries and a tile of centroids.
struct WarpMemory {
  union {
    float dots[kWarpSize][kTileBlocks + 4];           // [query, block]
    int32_t chosen[kWarpSize][Shortlist::kSize + 1];  // [query, place in its list]
  };
  Key queues[Shortlist::kQueue][kWarpSize];
  float biases[kTileBlocks + kWarpSize];  // By rising distance.
};

__device__ __forceinline__ void multiply_floats(const Staging& staging, const unsigned char* q,
                                                const unsigned char* centroids,
                                                WarpMemory& memory) {
  constexpr int kQueries = 4;
  constexpr int kBlocks = 8;
  const int query = cuda::lane_index() / 4;
  const int block = cuda::lane_index() % 4;
  q += query * staging.pitch;
  centroids += block * staging.pitch;
  float dots[kQueries][kBlocks] = {};
#pragma unroll 1
  for (int at = 0; at < staging.pieces * 16; at += 16) {
    float4 left[kQueries];
#pragma unroll
    for (int i = 0; i < kQueries; ++i) left[i] = load_piece(q + 8 * i * staging.pitch + at);
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const float4 right = load_piece(centroids + 4 * j * staging.pitch + at);
#pragma unroll
      for (int i = 0; i < kQueries; ++i) dots[i][j] = add_products(dots[i][j], left[i], right);
    }
  }
#pragma unroll
  for (int i = 0; i < kQueries; ++i) {
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) memory.dots[query + 8 * i][block + 4 * j] = dots[i][j];
  }
}

__device__ __forceinline__ void multiply_halves(const Staging& staging, const unsigned char* q,
                                                const unsigned char* centroids,
                                                WarpMemory& memory) {
  cuda::Accumulator<kTileBlocks> dots[2] = {};
  staging.multiply(dots, q, staging.pitch, centroids);
  const cuda::FragmentPlace place;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int j = 0; j < kTileBlocks / 8; ++j) {
      const float* pair = dots[i / 2].x[j] + i % 2 * 2;
      *reinterpret_cast<float2*>(&memory.dots[8 * i + place.row][8 * j + place.column]) =
          make_float2(pair[0], pair[1]);
    }
  }
}

// A warp's 32 queries, one to a lane. Those past the last token have no rivals.
class Queries {
 public:
  __device__ __forceinline__ Queries(const Problem& p, int64_t row, int64_t position,
                                     int64_t first_token, WarpMemory& memory)
      : p_(p),
        memory_(memory),
        row_(row),
        first_token_(first_token),
        count_(static_cast<int>(lesser<int64_t>(p.tokens - first_token, kWarpSize))),
        scale_(static_cast<float>(p.scale)) {
    const Field field = p.field(position, lesser(first_token + lane_, p.tokens - 1));
    least_own_ = __shfl_sync(kAllLanes, field.own, 0);
    ahead_ = static_cast<int>(field.own - least_own_);
    rivals_ = lane_ < count_ ? static_cast<int>(field.rivals) : 0;
    one_block_ = __all_sync(kAllLanes, ahead_ == 0) != 0;
  }

  // For the tile of blocks from `first`.
  __device__ __forceinline__ void tabulate_biases(int first) const {
    const auto penalty = static_cast<float>(p_.distance_penalty);
#pragma unroll 1
    for (int i = lane_; i < (one_block_ ? kTileBlocks : kTileBlocks + kWarpSize); i += kWarpSize) {
      memory_.biases[i] = bias_at(penalty, least_own_ - first - (kTileBlocks - 1) + i);
    }
  }

  // Offers the tile's keys below `ceiling` to the list. The last tile empties the queues.
  __device__ __forceinline__ void select(int first, Key ceiling, Shortlist& list) const {
    const float bound =
        bias_bound(memory_.biases[ahead_], memory_.biases[ahead_ + kTileBlocks - 1]);
    const float threshold = score_of(list.worst());
    uint32_t hopeful = 0;
#pragma unroll
    for (int j = 0; j < kTileBlocks; j += 4) {
      const auto dots = cuda::Vector<float>::load(&memory_.dots[lane_][j]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!(fmaf(dots[i], scale_, bound) < threshold)) hopeful |= 1U << (j + i);
      }
    }
    hopeful &= rival_bits(first, rivals_);

    const int crowded = first <= 0 ? 1 : Shortlist::kQueue;
    while (true) {
      while (hopeful != 0 && list.waiting() < Shortlist::kQueue) {
        const int j = 31 - __clz(static_cast<int>(hopeful));
        hopeful ^= 1U << j;
        const Key key = make_key(score(lane_, ahead_, j), first + j);
        if (key > list.worst() && key < ceiling) list.push(key);
      }
      if (__any_sync(kAllLanes, list.waiting() >= crowded) == 0) return;
      list.merge();
    }
  }

  // Here and below, the lanes work on one query at a time, so that their stores are adjacent.
  __device__ __forceinline__ void store_scores(int64_t first) const {
    const int64_t block = first + lane_;
#pragma unroll 1
    for (int query = 0; query < count_; ++query) {
      const int ahead = __shfl_sync(kAllLanes, ahead_, query);
      const int rivals = __shfl_sync(kAllLanes, rivals_, query);
      if (block < 0 || block >= p_.blocks) continue;
      p_.scores.store(p_.scores.offset(row_, first_token_ + query, block),
                      block < rivals ? score(query, ahead, lane_)
                                     : Problem::fixed_score({.own = least_own_ + ahead}, block));
    }
  }

  // The last `wanted` of the list go to the slots from `slot`.
  __device__ __forceinline__ void store_choice(const Shortlist& list, int64_t slot,
                                               int wanted) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Shortlist::kSize; ++i) {
      memory_.chosen[lane_][i] = list.best[i] == kNoKey ? -1 : block_of(list.best[i]);
    }
    __syncwarp();
    if (lane_ >= wanted) return;
    const int64_t spare = p_.unranked({}, slot + lane_);
#pragma unroll 2
    for (int query = 0; query < count_; ++query) {
      const int32_t block = memory_.chosen[query][Shortlist::kSize - wanted + lane_];
      p_.store_index(row_, first_token_ + query, slot + lane_, block < 0 ? spare : block);
    }
  }

  __device__ __forceinline__ void store_own_block() const {
    if (lane_ < count_) p_.store_index(row_, first_token_ + lane_, 0, least_own_ + ahead_);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ float score(int query, int ahead, int j) const {
    return fmaf(memory_.dots[query][j], scale_, memory_.biases[ahead + kTileBlocks - 1 - j]);
  }

  const Problem& p_;
  WarpMemory& memory_;
  int lane_ = cuda::lane_index();
  int64_t row_, first_token_;
  int count_;
  float scale_;
  int64_t least_own_;  // The first query's block.
  int ahead_;          // This lane's, from there.
  int rivals_;
  bool one_block_;
};

__global__ void __launch_bounds__(kMostWarps* kWarpSize, 6)
    tiles_kernel(const __grid_constant__ Problem p, const __grid_constant__ Staging staging) {
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  const int warp = cuda::warp_index();
  auto* memories = cuda::dynamic_shared<WarpMemory>();
  WarpMemory& memory = memories[warp];
  auto* all_q = reinterpret_cast<unsigned char*>(memories + threads / kWarpSize);
  const unsigned char* q = all_q + warp * kWarpSize * staging.pitch;
  unsigned char* centroids = all_q + threads * staging.pitch;

  // The last tokens have the most rivals, so they start first.
  const auto batch = static_cast<unsigned>(p.batch);
  const int64_t row = blockIdx.x % batch;
  const int64_t first_token = int64_t{(gridDim.x - 1 - blockIdx.x) / batch} * threads;
  cuda::wait_for_previous_grid();
  const int64_t position = p.positions.first(row);
  const Field last = p.field(position, lesser(first_token + threads, p.tokens) - 1);
  const auto rivals = static_cast<int>(last.rivals);
  const auto forced = static_cast<int>(last.forced);
  staging.start(p.q, staging.copies_q, row, first_token, threads, p.tokens, all_q, thread, threads);
  const Queries queries(p, row, position, first_token + warp * kWarpSize, memory);
  const auto start_tile = [&](int first) {
    staging.start(p.centroids, staging.copies_centroids, row, first, kTileBlocks, rivals, centroids,
                  thread, threads);
  };
  if (forced != 0 && p.slots > 0) queries.store_own_block();
  for (int64_t first = rivals; p.scores && first < p.blocks; first += kTileBlocks) {
    queries.store_scores(first);
  }

  Key ceiling = kAboveAll;
  for (int64_t rank = 0; rank == 0 || rank < p.slots - forced; rank += Shortlist::kSize) {
    const auto wanted =
        static_cast<int>(lesser<int64_t>(p.slots - forced - rank, Shortlist::kSize));
    const bool stores_scores = p.scores && rank == 0;
    Shortlist list(wanted, &memory.queues[0][cuda::lane_index()]);
    int end = rank < rivals && (wanted > 0 || stores_scores) ? rivals : 0;
    if (end > 0) start_tile(end - kTileBlocks);
    for (; end > 0; end -= kTileBlocks) {
      const int first = end - kTileBlocks;
      cuda::wait_for_copies();
      __syncthreads();
      queries.tabulate_biases(first);
      if (staging.dtype == DK_FLOAT32) {
        multiply_floats(staging, q, centroids, memory);
      } else {
        multiply_halves(staging, q, centroids, memory);
      }
      __syncthreads();
      if (first > 0) start_tile(first - kTileBlocks);
      if (stores_scores) queries.store_scores(first);
      queries.select(first, ceiling, list);
    }
    queries.store_choice(list, forced + rank, wanted);
    ceiling = list.worst();
  }
  cuda::wait_for_copies();
}

int64_t shared_bytes(const Staging& staging, int64_t warps) {
  return warps * (int64_t{sizeof(WarpMemory)} + int64_t{kWarpSize} * staging.pitch) +
         int64_t{kTileBlocks} * staging.pitch;
}

void run(const Problem& p, const Context& context) {
  const Staging staging(p);
  const int64_t room = cuda::device_info(context.device.index).shared_bytes;
  const int64_t warps =
      p.tokens > kWarpSize && shared_bytes(staging, kMostWarps) <= room ? kMostWarps : 1;
  cuda::launch<tiles_kernel>(context,
                             {.grid = p.batch * ceil_div(p.tokens, warps * kWarpSize),
                              .block = warps * kWarpSize,
                              .shared_bytes = shared_bytes(staging, warps),
                              .overlap = true},
                             p, staging);
}

Verdict supports(const Problem& p, const Context& /*context*/) { return supports_staging(p); }

}  // namespace

constinit const Kernel<Problem> kCudaTiles = {
    .name = "cuda_tiles", .backend = Backend::kCuda, .supports = supports, .run = run};

}  // namespace dk::block_topk
