// Queries and centroids in shared memory, and their dot products. Prefill and decode both use
// these, so a query's scores have the same bits in either.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "ops/block_topk/keys.h"
#include "platform/cuda/tiles.cuh"

namespace dk::block_topk {

inline constexpr int64_t kMostStagedChannels = 256;

inline Verdict supports_staging(const Problem& p) {
  return p.channels > kMostStagedChannels ? misses("D is above 256") : accepts();
}

// Rows in shared memory, in 16-byte pieces, with zeros after the last channel.
struct Staging {
  explicit Staging(const Problem& p)
      : dtype(p.q.dtype == p.centroids.dtype ? p.q.dtype : DK_FLOAT32),
        channels(static_cast<int>(lesser(p.channels, kMostStagedChannels))),
        bytes(channels * static_cast<int>(size_of(dtype))),
        pieces(round_up(bytes, 32) / 16),
        pitch((pieces + 1) * 16),
        copies_q(can_copy(p.q)),
        copies_centroids(can_copy(p.centroids)) {}

  dk_dtype dtype;
  int channels;
  int bytes;
  int pieces;
  int pitch;  // An odd number of pieces, which spreads the rows over the banks.
  bool copies_q, copies_centroids;

  // Starts loading `count` rows from `first`, with zeros for those outside [0, end). `threads` is a
  // multiple of 8.
  __device__ __forceinline__ void start(const View<3>& view, bool copies, int64_t row,
                                        int64_t first, int count, int64_t end, unsigned char* to,
                                        int thread, int threads) const {
    const auto low = static_cast<int>(greater<int64_t>(-first, 0));
    const auto high = static_cast<int>(greater<int64_t>(lesser<int64_t>(end - first, count), 0));
    if (copies) {
      const int64_t size = dtype == DK_FLOAT32 ? 4 : 2;
      const int64_t step = view.stride[1] * size * (threads / 8);
      const char* data = static_cast<char*>(view.data);
#pragma unroll 1
      for (int at = thread % 8 * 16; at < pieces * 16; at += 128) {
        int64_t offset = view.offset(row, first + thread / 8) * size + at;
#pragma unroll 1
        for (int r = thread / 8; r < count; r += threads / 8, offset += step) {
          const bool valid = r >= low && r < high && at < bytes;
          cuda::copy_async(to + r * pitch + at, data + (valid ? offset : 0), valid);
        }
      }
      return;
    }
#pragma unroll 1
    for (int r = thread / 8; r < count; r += threads / 8) {
      const bool valid = r >= low && r < high;
      const int64_t offset = view.offset(row, first + r);
      const View<1> staged = {to + r * pitch, dtype};
#pragma unroll 1
      for (int d = thread % 8; d < pieces * (dtype == DK_FLOAT32 ? 4 : 8); d += 8) {
        staged.store(d, valid && d < channels ? view.load<float>(offset + d * view.stride[2]) : 0);
      }
    }
  }

  // Of 16-bit rows: kStrips * 16 queries, `q_pitch` bytes apart, with a tile of centroids.
  template <int kStrips>
  __device__ __forceinline__ void multiply(cuda::Accumulator<kTileBlocks> (&dots)[kStrips],
                                           const unsigned char* q, int q_pitch,
                                           const unsigned char* centroids) const {
    if (dtype == DK_BFLOAT16) {
      multiply_as<BFloat16>(dots, q, q_pitch, centroids);
    } else {
      multiply_as<Float16>(dots, q, q_pitch, centroids);
    }
  }

 private:
  [[nodiscard]] bool can_copy(const View<3>& view) const {
    return view.dtype == dtype && bytes % 16 == 0 && view.has_aligned_rows(2, 16);
  }

  template <class T, int kStrips>
  __device__ __forceinline__ void multiply_as(cuda::Accumulator<kTileBlocks> (&dots)[kStrips],
                                              const unsigned char* q, int q_pitch,
                                              const unsigned char* centroids) const {
    const int lane = cuda::lane_index();
    q += lane % 16 * q_pitch + lane / 16 * 16;
    centroids += (lane % 8 + lane / 16 * 8) * pitch + lane / 8 % 2 * 16;
#pragma unroll 2
    for (int at = 0; at < pieces * 16; at += 32) {
      uint32_t left[kStrips][4];
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        cuda::load_matrices<false>(left[i], q + 16 * i * q_pitch + at);
      }
#pragma unroll
      for (int j = 0; j < kTileBlocks / 16; ++j) {
        uint32_t right[4];
        cuda::load_matrices<false>(right, centroids + 16 * j * pitch + at);
#pragma unroll
        for (int i = 0; i < kStrips; ++i) {
          cuda::mma<T>(dots[i].x[2 * j], left[i], right[0], right[1]);
          cuda::mma<T>(dots[i].x[2 * j + 1], left[i], right[2], right[3]);
        }
      }
    }
  }
};

__device__ __forceinline__ float4 load_piece(const unsigned char* from) {
  return *reinterpret_cast<const float4*>(from);
}

// Continues a float32 dot product in the order of the channels.
__device__ __forceinline__ float add_products(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

}  // namespace dk::block_topk
