// The chunked kernels' platform for sm_80 and later: cp.async and mma.sync.
#pragma once

#include "ops/linear_attention/cuda/chunked/pipeline.cuh"

namespace dk::linear_attention::chunked {

struct Portable {
  static constexpr int kTokens = kPortableChunk;
  static constexpr int kRingPanels = 8;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kSharedLimit = 81 * 1024;  // Two blocks on sm_80

  struct Mma : cuda::WarpMma {
    // d (+)= a b over kDepth, for the 16 rows of a from `row`. As stored, a's rows run along the
    // depth unless kTransposeA, and so do b's unless kTransposeB.
    template <bool kTransposeA, bool kTransposeB, int kDepth, int kColumns, class A, class B>
    static __device__ __forceinline__ void product(cuda::Accumulator<kColumns>& d, A& a, int row,
                                                   B& b, bool accumulate) {
      if (!accumulate) d = {};
      const int lane = cuda::fresh_lane();
#pragma unroll
      for (int step = 0; step < kDepth; step += 16) {
        cuda::RegisterTile<BFloat16, 16> left;
        if constexpr (kTransposeA) {
          cuda::load_matrices<true>(left.x[0], cuda::block_row_along(a, step, row, lane));
        } else {
          left = cuda::load_left(a, row, step, lane);
        }
#pragma unroll
        for (int j = 0; j < kColumns / 16; ++j) {
          const auto right = kTransposeB ? cuda::load_right_transposed(b, step, 16 * j, lane)
                                         : cuda::load_right(b, 16 * j, step, lane);
          cuda::mma<BFloat16>(d.x[2 * j], left.x[0], right.x[0], right.x[1]);
          cuda::mma<BFloat16>(d.x[2 * j + 1], left.x[0], right.x[2], right.x[3]);
        }
      }
    }

    // The inverse of load_left.
    template <class Tile>
    static __device__ __forceinline__ void store_block(
        Tile& tile, int row, int column, const cuda::RegisterTile<BFloat16, 16>& block) {
      const int lane = cuda::fresh_lane();
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        void* to = tile.at(row, column, lane / 4 + m % 2 * 8, lane % 4 * 2 + m / 2 * 8);
        *static_cast<uint32_t*>(to) = block.x[0][m];
      }
    }
  };

  struct Maps {
    explicit Maps(const Job& /*job*/) {}
    __device__ __forceinline__ void prefetch(const Job& /*job*/, int /*source*/) const {}
  };

  template <int kHelperRegisters>
  static __device__ __forceinline__ void become_helper() {}
  template <int kHelperRegisters>
  static __device__ __forceinline__ void become_worker() {}

  template <class... Arguments>
  static __device__ __forceinline__ bool load_boxes(const Arguments&... /*arguments*/) {
    return false;
  }
};

}  // namespace dk::linear_attention::chunked
