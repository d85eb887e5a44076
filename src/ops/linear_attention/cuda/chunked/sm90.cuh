// The chunked kernels' platform for Hopper: TMA and wgmma. portable.cuh describes the functions.
#pragma once

#include "ops/linear_attention/cuda/chunked/pipeline.cuh"
#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/ptx_tma.cuh"
#include "platform/cuda/ptx_wgmma.cuh"
#include "platform/cuda/sm90_tiles.cuh"

namespace dk::linear_attention::chunked {

struct Hopper {
  static constexpr int kTokens = kHopperChunk;
  static constexpr int kRingPanels = 11;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kSharedLimit = 227 * 1024;

  struct Mma : cuda::WarpgroupMma {
    template <bool kTransposeA, bool kTransposeB, int kDepth, int kColumns, class A, class B>
    static __device__ __forceinline__ void product(cuda::Accumulator<kColumns>& d, A& a, int row,
                                                   B& b, bool accumulate) {
      const unsigned first = static_cast<unsigned>(row) / 64 * 64;  // Of the warpgroup
      const unsigned skipped = kTransposeA ? first / 64 * A::kPanelStride : first * 128;
#pragma unroll
      for (int step = 0; step < kDepth; step += 16) {
        cuda::wgmma_shared<kTransposeA, kTransposeB>(
            d.x, (kTransposeA ? describe(a, step, 0) : describe(a, 0, step)) + skipped / 16,
            kTransposeB ? describe(b, step, 0) : describe(b, 0, step), accumulate || step > 0);
      }
    }

    template <class Tile>
    static __device__ __forceinline__ void store_block(
        Tile& tile, int row, int column, const cuda::RegisterTile<BFloat16, 16>& block) {
      cuda::store_matrices(cuda::block_row_down(tile, row, column, cuda::fresh_lane()), block.x[0]);
    }
  };

  struct Maps {
    explicit Maps(const Job& job) {
      cuda::ensure_context();
      for (int i = 0; i < kSourceCount; ++i) {
        if (job.sources[i].view.data != nullptr) of[i] = cuda::make_tensor_map(job.sources[i]);
      }
    }

    __device__ __forceinline__ void prefetch(const Job& job, int source) const {
      if (source < 0 || source >= kSourceCount) return;
      if (job.sources[source].view.data != nullptr) cuda::prefetch_map(of[source]);
    }

    cuda::TensorMap of[kSourceCount] = {};
  };

  // All three warpgroups start with 168 registers.
  template <int kHelperRegisters>
  static __device__ __forceinline__ void become_helper() {
    cuda::shrink_registers<kHelperRegisters>();
  }
  template <int kHelperRegisters>
  static __device__ __forceinline__ void become_worker() {
    cuda::grow_registers<(3 * 168 - kHelperRegisters) / 2>();
  }

  static __device__ __forceinline__ bool load_boxes(Panel<kPanelColumns>* boxes, const Maps& maps,
                                                    Source source, cuda::BoxOrigin at, bool is_band,
                                                    cuda::Barrier& loaded) {
    if (cuda::elect_one()) {
      cuda::arrive_expecting(loaded, sizeof(Panel<kTokens>));
      cuda::load_box(&boxes[0], maps.of[source], at, loaded);
      at.channel += is_band ? kPanelColumns : 0;
      at.token += is_band ? 0 : kPanelColumns;
      cuda::load_box(&boxes[1], maps.of[source], at, loaded);
    } else {
      loaded.arrive();
    }
    return true;
  }
};

}  // namespace dk::linear_attention::chunked
