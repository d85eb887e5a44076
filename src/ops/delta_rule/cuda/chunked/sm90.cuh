// The chunked kernels' platform for Hopper: TMA and wgmma, with K = 128.
#pragma once

#include "ops/delta_rule/cuda/chunked/pipeline.cuh"
#include "platform/cuda/ptx_relay.cuh"
#include "platform/cuda/sm90_tiles.cuh"

namespace dk::delta_rule::chunked {

// One elected lane of a preparing warp starts its copies. The stage's v tile still holds outputs
// when the keys are asked for, so values follow the keys, and have a barrier of their own.
template <class S>
class Hopper {
 public:
  using Mma = cuda::WarpgroupMma;
  using GateSource = StagedGates<S>;
  static constexpr bool kSkipsUnusedQueries = true;

  struct Maps {
    explicit Maps(const Problem& p) {
      cuda::ensure_context();
      const BoxedTensors boxed(p, S::kTokens);
      const auto make = [](const cuda::BoxedTensor& tensor) {
        return tensor.view ? cuda::make_tensor_map(tensor) : cuda::TensorMap{};
      };
      q = make(boxed.q);
      k = make(boxed.k);
      v = make(boxed.v);
      o = make(boxed.o);
      g = make(boxed.g);
      erase = make(boxed.erase);
      write = make(boxed.write);
    }

    __device__ __forceinline__ void prefetch(const Problem& p) const {
      cuda::prefetch_map(k);
      cuda::prefetch_map(q);
      if (p.g_per_channel) cuda::prefetch_map(g);
      if (p.v) cuda::prefetch_map(v);
    }

    cuda::TensorMap q, k, v, o, g, erase, write;
  };

  // An even share of the registers is too few to scan.
  static __device__ __forceinline__ void become_preparer() {
    static_assert(S::kMaxStages % 4 == 0, "each role is made of whole warpgroups");
    cuda::shrink_registers<kPreparerRegisters>();
  }
  static __device__ __forceinline__ void become_scanner() {
    constexpr int kShared = 65536 / S::kThreads / 8 * 8 * S::kThreads / cuda::kWarpSize;
    cuda::grow_registers<(kShared - kPreparerRegisters * S::kMaxStages) / S::kScanWarps>();
  }

  __device__ __forceinline__ Hopper(const Problem& p, const Maps& maps, Stage<S>& stage,
                                    Control<S>& control, int slot, bool queries)
      : p_(p),
        maps_(maps),
        job_(control.job),
        stage_(stage),
        keys_loaded_(control.keys_loaded[slot]),
        values_loaded_(control.values_loaded[slot]),
        origin_{cuda::uniform(job_.batch), cuda::uniform(job_.begin), cuda::uniform(job_.head),
                cuda::uniform(job_.column)},
        key_head_(cuda::uniform(job_.key_head)),
        end_column_(origin_.channel + cuda::uniform(job_.columns)),
        queries_(queries),
        has_values_(cuda::uniform(job_.v.dtype) != 0) {}

  __device__ __forceinline__ void start_keys(Chunk chunk) const {
    if (!cuda::elect_one()) return;
    load(keys_loaded_, S::kPremixed ? Mixes::kBytes : 0,
         [&](auto visit) { for_keys(chunk, visit); });
    if constexpr (S::kPremixed)
      cuda::load_bytes(&stage_.mix, mix_of(chunk), Mixes::kBytes, keys_loaded_);
  }

  __device__ __forceinline__ void store_outputs(Chunk chunk) const {
    if (chunk.rows < S::kTokens) {  // The rest of the box is the next sequence's.
      store_rows<1>(job_, chunk, stage_);
    } else if (cuda::elect_one()) {
      cuda::fence_async_proxy();
      cuda::for_boxes(stage_.v, origin(chunk), [&](void* panel, cuda::BoxOrigin at) {
        if (at.channel < end_column_) cuda::store_box(maps_.o, at, panel);
      });
      cuda::commit_stores();
    }
  }

  // Until this returns, TMA may be reading the outputs.
  static __device__ __forceinline__ void finish_stores() {
    if (cuda::elect_one()) cuda::wait_for_stores_to_read();
    __syncwarp();
  }

  // Each lane looks at one of the warp's next chunks, which lie `round` tokens apart.
  __device__ __forceinline__ void await_inputs(const cuda::Relay& relay, Chunk chunk, int round) {
    if (!kRelays || !relay || chunk.token < ready_end_) return;
    const int token = lesser(chunk.token + cuda::fresh_lane() * round, job_.length - 1);
    uint32_t ready = 0;
    for (;; cuda::pause_for_counter()) {
      ready = __ballot_sync(cuda::kAllLanes, cuda::is_zero(relay.at(job_.sequence, token)));
      if ((ready & 1U) != 0) break;
    }
    ready_end_ = chunk.token + __popc(ready & ~(ready + 1)) * round;
    __syncwarp();
    cuda::fence_global_proxy();
  }

  // For the chunk from `token`, which the warp has stored.
  __device__ __forceinline__ void report_outputs(const cuda::Relay& relay, int token) const {
    if (!kRelays || !relay || !cuda::elect_one()) return;
    constexpr int kTile = cuda::Relay::kTokens;
    const int tokens = token + S::kTokens < job_.length ? S::kTokens : kTile - token % kTile;
    cuda::wait_for_stores();
    cuda::fence_global_proxy();
    cuda::count_down(relay.at(job_.sequence, token), tokens * job_.columns);
  }

  static __device__ __forceinline__ void start_values(Chunk /*chunk*/) {}

  __device__ __forceinline__ void await_keys(Chunk chunk, uint32_t parity) const {
    keys_loaded_.wait(parity);
    finish_stores();
    if (has_values_ && cuda::elect_one()) {
      load(values_loaded_, 0, [&](auto visit) { for_values(chunk, visit); });
    }
    if (chunk.rows < S::kTokens) for_keys(chunk, ZeroFrom{chunk.rows});
  }

  __device__ __forceinline__ void await_values(Chunk chunk, uint32_t parity) const {
    if (has_values_) values_loaded_.wait(parity);
    const int rows = has_values_ ? chunk.rows : 0;
    if (rows < S::kTokens) for_values(chunk, ZeroFrom{rows});
  }

  __device__ __forceinline__ void prefetch(Chunk chunk) const {
    if constexpr (!S::kPerChannel) prefetch_rows<S::kTokens, 4>(job_.g, chunk, 1);
    if (!cuda::elect_one()) return;
    const auto visit = [](auto& tile, const cuda::TensorMap& map, cuda::BoxOrigin first) {
      cuda::for_boxes(tile, first, [&](void*, cuda::BoxOrigin at) { cuda::prefetch_box(map, at); });
    };
    for_keys(chunk, visit);
    if (has_values_) for_values(chunk, visit);
    if constexpr (S::kPremixed) cuda::prefetch_bytes(mix_of(chunk), Mixes::kBytes);
  }

 private:
  static constexpr bool kRelays = can_relay(S::kPerChannel && !S::kPremixed, S::kValues);
  static constexpr int kPreparerRegisters = S::kScanWarps == 4 ? 152 : (S::kPerChannel ? 112 : 96);

  // Rows past a sequence's end are the next one's, and may hold anything.
  struct ZeroFrom {
    int row;

    template <class Tile>
    __device__ __forceinline__ void operator()(Tile& tile, const cuda::TensorMap& /*map*/,
                                               cuda::BoxOrigin origin) const {
#pragma unroll 1
      for (int piece = 8 * row + cuda::lane_index(); piece < 8 * Tile::kRows; piece += 32) {
        cuda::for_boxes(tile, origin, [&](void* panel, cuda::BoxOrigin) {
          static_cast<uint4*>(panel)[piece] = {};
        });
      }
    }
  };

  [[nodiscard]] __device__ __forceinline__ cuda::BoxOrigin origin(Chunk chunk) const {
    return {origin_.batch, origin_.token + chunk.token, origin_.head, origin_.channel};
  }

  // These call `visit(tile, map, origin)` for the tiles that lie along keys, and along values.
  template <class Visit>
  __device__ __forceinline__ void for_keys(Chunk chunk, Visit visit) const {
    cuda::BoxOrigin at = origin(chunk);
    at.channel = 0;
    if constexpr (S::kPerChannel) {
      if (p_.g.dtype == DK_FLOAT32) {
        visit(stage_.wide_g, maps_.g, at);
      } else if (g_comes_as_erase(p_)) {
        visit(stage_.erase(), maps_.g, at);
      } else {
        visit(stage_.g, maps_.g, at);
      }
      if (p_.erase) visit(stage_.erase(), maps_.erase, at);
    }
    at.head = key_head_;
    visit(stage_.k(), maps_.k, at);
    if (queries_) visit(stage_.q(), maps_.q, at);
  }

  template <class Visit>
  __device__ __forceinline__ void for_values(Chunk chunk, Visit visit) const {
    visit(stage_.v, maps_.v, origin(chunk));
    if constexpr (S::kPerChannel) {
      if (p_.write) visit(stage_.write, maps_.write, origin(chunk));
    }
  }

  [[nodiscard]] __device__ __forceinline__ const char* mix_of(Chunk chunk) const {
    return job_.mixes + int64_t{chunk.token} * (Mixes::kBytes / Mixes::kTokens);
  }

  // By one lane. The barrier also expects `bytes` from elsewhere.
  template <class ForTiles>
  static __device__ __forceinline__ void load(cuda::Barrier& loaded, uint32_t bytes,
                                              ForTiles for_tiles) {
    for_tiles([&]<class Tile>(Tile&, const cuda::TensorMap&, cuda::BoxOrigin) {
      bytes += Tile::kPanels * Tile::kRows * 128;
    });
    cuda::arrive_expecting(loaded, bytes);
    for_tiles([&](auto& tile, const cuda::TensorMap& map, cuda::BoxOrigin first) {
      cuda::for_boxes(tile, first, [&](void* panel, cuda::BoxOrigin at) {
        cuda::load_box(panel, map, at, loaded);
      });
    });
  }

  const Problem& p_;
  const Maps& maps_;
  const Job& job_;
  Stage<S>& stage_;
  cuda::Barrier& keys_loaded_;
  cuda::Barrier& values_loaded_;
  cuda::BoxOrigin origin_;  // Of the job's first values.
  int key_head_;
  int end_column_;
  bool queries_;
  bool has_values_;
  int ready_end_ = 0;  // A relay has delivered those of the warp's chunks that begin before this.
};

template <Gates kGates, int kValues, int kPreparers = 8,
          bool kPerChannel = kGates != Gates::kPerHead>
using HopperShape =
    Shape<BFloat16, kGates, kPerChannel ? 16 : 32, 128, kValues, kPreparers, kPerChannel>;

template <Gates kGates, int kValues>
void launch_hopper(Scans scans, const Context& context, const Schedule& schedule, bool summarises) {
  using S = HopperShape<kGates, kValues>;
  launch_pass<S, Hopper<S>>(scans.front(), context, schedule, summarises);
}

}  // namespace dk::delta_rule::chunked
