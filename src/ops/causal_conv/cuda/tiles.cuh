// How the tuned forward kernels divide a call among blocks.
//
// The first blocks take the start and the states of each sequence, a thread to a channel. Each of
// the others takes a tile: a group of channels, and some of one sequence's tokens from kHalo on.
// Tiles touch no state.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "ops/causal_conv/cuda/filter.cuh"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/operand.cuh"

namespace dk::causal_conv {

struct Tile {
  Sequence sequence;
  int64_t begin;  // In the sequence. The tile is empty unless that has such a token.
  uint32_t group;

  [[nodiscard]] __device__ __forceinline__ bool empty() const {
    return begin < 0 || begin >= sequence.length;
  }
};

// How many elements `at` lies past a multiple of `bytes`.
template <class T>
__device__ __forceinline__ int misalignment(const T* at, uintptr_t bytes) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(at) % bytes / sizeof(T));
}

// Which changes from one block to the next, so that neighbours in time are neighbours in memory.
enum class Fastest { kChannels, kTokens };

struct TileGrid {
  TileGrid(const Problem& p, int threads, int64_t group_channels, int64_t tile_tokens,
           Fastest fastest)
      : tokens(tile_tokens),
        start_blocks(ceil_div<int64_t>(p.channels, threads) * p.sequences.count),
        blocks(start_blocks +
               ceil_div(p.channels, group_channels) * p.sequences.tile_count(tile_tokens)),
        start_groups(ceil_div<int64_t>(p.channels, threads)),
        inner(fastest == Fastest::kTokens ? p.sequences.tile_count(tile_tokens)
                                          : ceil_div(p.channels, group_channels)),
        row_tiles(ceil_div(p.sequences.tokens, tile_tokens)),
        fastest(fastest) {}

  // Returns whether this was one of the first blocks.
  __device__ __forceinline__ bool run_start(const Problem& p, int32_t* error_flag) const {
    if (blockIdx.x >= start_blocks) return false;
    const int64_t channel = int64_t{start_groups.remainder(blockIdx.x)} * blockDim.x + threadIdx.x;
    if (channel < p.channels) {
      convolve_start(p, start_groups.quotient(blockIdx.x), channel, kHalo, error_flag);
    }
    return true;
  }

  [[nodiscard]] __device__ __forceinline__ Tile tile(const Problem& p) const {
    const auto block = static_cast<uint32_t>(blockIdx.x - start_blocks);
    const bool by_tokens = fastest == Fastest::kTokens;
    const uint32_t number = by_tokens ? inner.remainder(block) : inner.quotient(block);
    const uint32_t group = by_tokens ? inner.quotient(block) : inner.remainder(block);
    int64_t n = row_tiles.quotient(number);
    int64_t index = row_tiles.remainder(number);
    if (p.sequences.cu_seqlens) {
      n = p.sequences.sequence_of_tile(number, tokens);
      index = number - p.sequences.first_tile(n, tokens);
    }
    return {cuda::fetch_sequence(p.sequences, n), index * tokens, group};
  }

  int64_t tokens;  // Of a tile
  int64_t start_blocks;
  int64_t blocks;
  cuda::Divisor start_groups;
  cuda::Divisor inner;      // The count of whichever is fastest
  cuda::Divisor row_tiles;  // Without cu_seqlens
  Fastest fastest;
};

// What a tuned kernel is compiled for. kExtras: the call has features that most calls lack.
template <class T, bool kExtras>
struct Variant {};

template <class Function>
void with_variant(dk_dtype dtype, bool extras, const Function& function) {
  cuda::with_element_type(dtype, [&]<class T>(T) {
    if (extras) {
      function(Variant<T, true>{});
    } else {
      function(Variant<T, false>{});
    }
  });
}

template <class Function>
void with_variant(const Problem& p, const Function& function) {
  with_variant(p.x.dtype, p.residual || p.seq_idx, function);
}

inline Verdict supports_taps(const Problem& p) {
  if (!p.weight) return declines("the call only computes the final state");
  if (p.width > kMaxTaps) return declines("W is above 4");
  if (p.sequences.count == 0) return declines("there are no sequences");
  return accepts();
}

// A fall to the general kernel is worth a warning once the tensors are large.
inline Verdict bad_layout(const Problem& p, const char* reason) {
  constexpr int64_t kLarge = int64_t{1} << 22;
  const bool large = p.sequences.batch * p.sequences.tokens * p.channels >= kLarge;
  return large ? misses(reason) : declines(reason);
}

// The channel-first kernels' verdict on x. They follow the channel-last ones in their tables.
inline Verdict supports_rows(const Problem& p) {
  if (p.x.stride[1] == 1) return accepts();
  return p.x.stride[2] == 1 ? declines("x is not channel-first")
                            : bad_layout(p, "neither the tokens nor the channels of x are dense");
}

inline Verdict supports_grid(const TileGrid& grid) {
  return grid.blocks <= cuda::kMaxGridX ? accepts() : declines("the grid would be too large");
}

}  // namespace dk::causal_conv
