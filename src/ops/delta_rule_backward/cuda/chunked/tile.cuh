// What the parts of the tile kernel share.
//
// A block takes one tile and key head at a time, in steps of one value head and 128 key channels.
// Everything is transposed: warp w has channels 16 w to 16 w + 15 of all 64 tokens, so that a
// decay scales a lane's own numbers. Let S be the state before the tile, dS the gradient of the one
// after it, and for each channel D(i, j) the decay from after token j to after token i. A token has
// three roles, each with the factor that scales and normalises it:
//     read = q      erase = -erase k      write = beta k
// Their gradients are:
//     d read[i]  = D(i, start) S do[i] + sum_{j <= i} D(i, j) (do[i] . r[j]) write[j]
//     d erase[i] = D(i, start) S dr[i] + sum_{j <  i} D(i, j) (dr[i] . r[j]) write[j]
//     d write[j] = D(end, j) dS r[j]   + sum_{i >= j} D(i, j) (do[i] . r[j]) read[i]
//                                      + sum_{i >  j} D(i, j) (dr[i] . r[j]) erase[i]
// The gradient of g_t is the sum of all terms whose decay includes token t.
#pragma once

#include "ops/delta_rule/cuda/chunked/gates.cuh"
#include "ops/delta_rule_backward/cuda/chunked/builds.h"
#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/ptx_global.cuh"

namespace dk::delta_rule::backward {

using chunked::Rows;
using Block = cuda::Accumulator<16>;
using Operand = cuda::RegisterTile<BFloat16, 16>;
using Quad = cuda::Vector<float, 4>;

inline constexpr int kTileWarps = kBlockKeys / 16;
inline constexpr int kTileThreads = kTileWarps * cuda::kWarpSize;
inline constexpr int kTokenBlocks = kTileTokens / 16;
inline constexpr int kSliceColumns = 64;

// The result may lie outside the tensor.
__device__ __forceinline__ char* row_of(Rows tensor, int token) {
  return cuda::advance(tensor.first, token, tensor.token_bytes);
}

// One tile of one key head.
struct alignas(16) Item {
  int batch, begin, rows;  // No rows: nothing to compute.
  int tile, key_head;
  int zero_rows;  // Of a padding sequence.
};

// The tensors that a step touches. A gate is absent from one of its two places.
enum Tensor {
  kQ,
  kK,
  kGradQ,
  kGradK,
  kChannelG,
  kChannelErase,
  kGradChannelG,
  kGradChannelErase,
  kHeadG,
  kHeadGate,
  kGradHeadG,
  kGradHeadGate,  // The gate is beta, or an erase per head.
  kGradO,
  kGradResiduals,
  kResiduals,
  kStates,
  kGradStates,  // Their "tokens" are blocks of 16 value columns.
  kNorms,
  kShares,
  kTensors
};

// The bytes from one index to the next, so that all tensors are found in the same way.
struct Source {
  char* data;
  int64_t batch, token, tile, head, key_head;
  int row;  // Within a tile.
  dk_dtype dtype;
};

struct Sources {
  Source of[kTensors];
};

// One warp works it out ahead, so that the others need little 64-bit arithmetic.
struct alignas(16) Step {
  Rows tensors[kTensors];  // From the tile's first token, and channel 0.
  int rows;                // 0 after the last step.
  int first_key;
  int head;
  bool starts_item, ends_head, ends_item;  // The first stays true for all keys of a head.
};

inline constexpr int kStepRing = 4;  // Steps are planned up to three ahead.

// Of 16 channels and 16 tokens, lane 4 r + c has the channels 2 r + h and the tokens 4 c + t.
// Shared tiles order their rows to match.
struct Place {
  int warp;
  int lane = cuda::fresh_lane();
  int pair = lane / 4;
  int quad = lane % 4;

  [[nodiscard]] __device__ __forceinline__ int channel() const { return 16 * warp + 2 * pair; }
  [[nodiscard]] __device__ __forceinline__ int token(int block) const {
    return 16 * block + 4 * quad;
  }
};

__device__ __forceinline__ int token_in_row(int row) {
  return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2;
}

__device__ __forceinline__ float& at(Block& block, int h, int t) {
  return block.x[t / 2][2 * h + t % 2];
}
__device__ __forceinline__ float at(const Block& block, int h, int t) {
  return block.x[t / 2][2 * h + t % 2];
}
__device__ __forceinline__ float at(const Operand& block, int h, int t) {
  return block.get(t / 2, 2 * h + t % 2);
}

// Calls `function(h, t)` for a lane's part of a block.
template <class Function>
__device__ __forceinline__ void for_block(Function function) {
#pragma unroll
  for (int i = 0; i < 8; ++i) function(i / 4, i % 4);
}

template <class Function>
__device__ __forceinline__ Block make_block(Function function) {
  return Block::generate([&](int j, int i) { return function(i / 2, 2 * j + i % 2); });
}

// From a lane's two channels of four tokens, or of four value columns.
__device__ __forceinline__ Operand to_operand(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  return {{{__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632), __byte_perm(c, d, 0x5410),
            __byte_perm(c, d, 0x7632)}}};
}

// The sums over value channels.
struct Products {
  cuda::Accumulator<2 * kTileTokens> reads;  // S do, then S dr
  cuda::Accumulator<kTileTokens> writes;     // dS r
  cuda::Accumulator<kTileTokens> pairs;      // The warp's 16 rows of do . r above dr . r
  float overlaps[2][4];                      // S dS^T, of which the diagonal counts.

  // The lane's share of the sum of S * dS for channel h: three lanes of every four have 0.
  [[nodiscard]] __device__ __forceinline__ float overlap(const Place& place, int h) const {
    const float own = place.pair % 2 == 0 ? overlaps[h][2 * h] : overlaps[h][2 * h + 1];
    return place.quad == place.pair / 2 ? own : 0.0F;
  }
};

// One number for each token. What lies past the tile's rows is 0.
struct alignas(16) TokenNumbers {
  float x[kTileTokens];

  [[nodiscard]] __device__ __forceinline__ Quad of(const Place& place, int block) const {
    return Quad::load(x + place.token(block));
  }
};

struct TokenTable {
  // The roles' factors, with any gate that is given per head.
  TokenNumbers read, erase, write;
  TokenNumbers log_decay;  // Base 2. With gates per head, summed from the tile's start.
  // Only with gates per head.
  TokenNumbers read_from_start, erase_from_start, to_end;
  TokenNumbers write_unless_last;
  // What turns the sums over channels into gradients of the arguments.
  TokenNumbers g_slope, a_log_slope, gate_slope;
};

// Sums over channels for one token: for the log decay, and for beta or an erase per head.
struct alignas(8) TokenSums {
  float x[2];
};

struct TileShared {
  cuda::SharedTile<BFloat16, 2 * kTileTokens, kTileTokens> pairs;
  // Unrounded pairs: of each token with the four of its lane, or with itself if gates are per head.
  Quad near_pairs[2][kTileTokens];
  TokenTable tables[2];
  TokenSums sums[kTileWarps][kTileTokens];
  float totals[kTileWarps];  // What all tokens' gradients of g share, with gates per head.
  Step steps[kStepRing];
  Sources sources;
  Item items[kMostTilesPerBlock];
  // Only where other warps do the chores. See sm90_tiles.cu.
  Step loading[2];
  cuda::Barrier loaded[2], released[2], ready, paired, summed;
};

// 64 value columns of a step.
struct TileStage {
  cuda::SharedTile<BFloat16, 2 * kTileTokens, kSliceColumns> gradients;  // do above dr
  cuda::SharedTile<BFloat16, kTileTokens, kSliceColumns> residuals;
  uint4 states[2][kSliceColumns / 16][kTileThreads];
};

static_assert(sizeof(TileShared) == kTileFixedBytes && sizeof(TileStage) == kTileStageBytes);

__device__ __forceinline__ TileStage* stages_of(TileShared& shared) {
  return reinterpret_cast<TileStage*>(&shared + 1);
}

// The gradients of q and k before normalising is undone, summed over a key head's steps. An entry
// has two channels of each. Entries are so placed that neither side has bank conflicts.
struct KeySums {
  static constexpr int kRowEntries = kBlockKeys / 2;
  Quad* entries;

  [[nodiscard]] __device__ __forceinline__ Quad* at(unsigned first_key, unsigned token,
                                                    unsigned channel) const {
    const unsigned pair = channel / 2;
    const unsigned within = pair % 4 * 8 + (pair / 4 % 8 ^ pair % 2 ^ token / 4 % 4 * 2);
    return entries + (first_key / 2 * kTileTokens + token * kRowEntries + pair / 32 * 32 + within);
  }
};

// What the gradients of one step are computed from, and where they go.
struct StepContext {
  const delta_rule::Problem& p;
  TileShared& shared;
  KeySums key_sums;
  const Step& step;
  TokenTable& table;

  [[nodiscard]] __device__ __forceinline__ int channel(const Place& place) const {
    return step.first_key + place.channel();
  }
  [[nodiscard]] __device__ __forceinline__ bool has_channel(const Place& place) const {
    return channel(place) < static_cast<int>(p.key_dim);
  }

  // The lane's first token of `block`, and its first channel. It has `rows_of` tokens from there.
  [[nodiscard]] __device__ __forceinline__ char* address(Rows tensor, const Place& place, int block,
                                                         int element_bytes) const {
    return cuda::advance(row_of(tensor, place.token(block)), channel(place), element_bytes);
  }
  [[nodiscard]] __device__ __forceinline__ int rows_of(const Place& place, int block) const {
    return has_channel(place) ? step.rows - place.token(block) : 0;
  }

  // Starts reading the lane's two channels of four tokens. Words past the end keep their values,
  // which the tokens' factors of 0 will cancel.
  template <class Load>
  __device__ __forceinline__ void fetch(Tensor tensor, const Place& place, int block,
                                        int element_bytes, Load load) const {
    const Rows rows = step.tensors[tensor];
    const int count = rows_of(place, block);
    const char* from = address(rows, place, block, element_bytes);
#pragma unroll
    for (int t = 0; t < 4; ++t, from = cuda::advance(from, 1, rows.token_bytes)) {
      load(t < count, t, from);
    }
  }
  __device__ __forceinline__ void fetch(Tensor tensor, const Place& place, int block,
                                        uint32_t (&words)[4]) const {
    fetch(tensor, place, block, 2,
          [&](bool valid, int t, const char* from) { cuda::load_if(valid, words[t], from); });
  }

  // Hands on the gradients of q and k for kBlocks blocks from `first`.
  template <int kBlocks>
  __device__ __forceinline__ void add_keys(const Place& place, int first,
                                           const Block (&grad_q)[kBlocks],
                                           const Block (&grad_k)[kBlocks]) const {
    Quad* entries = key_sums.at(step.first_key, place.token(0), place.channel()) +
                    16 * first * KeySums::kRowEntries;
    const auto entry = [&](int i) -> Quad& {
      return entries[(i / 4 * 16 + i % 4) * KeySums::kRowEntries];
    };
    float values[4 * kBlocks][4];
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) {
      values[i / 2][i % 2] = at(grad_q[i / 8], i % 2, i / 2 % 4);
      values[i / 2][2 + i % 2] = at(grad_k[i / 8], i % 2, i / 2 % 4);
    }
    if (!step.starts_item) {
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        const Quad earlier = entry(i);
#pragma unroll
        for (int n = 0; n < 4; ++n) values[i][n] += earlier[n];
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) entry(i) = Quad::pack(values[i]);
  }

  // Likewise the lane's shares of the TokenSums of its four tokens.
  template <int kBlocks>
  __device__ __forceinline__ void add_sums(const Place& place, int first,
                                           float (&shares)[kBlocks][8]) const {
    float sums[kBlocks];
    cuda::scattered_sums<8, 4>(shares, sums);
    const bool adds = step.first_key > 0;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int token = place.token(first + i) + place.pair / 2;
      float& total = shared.sums[place.warp][token].x[place.pair % 2];
      total = adds ? total + sums[i] : sums[i];
    }
  }
};

// The later token of the lane's row 0 or 1 in Products::pairs.
__device__ __forceinline__ int pair_token(const Place& place, int row) {
  return place.warp % kTokenBlocks * 16 + token_in_row(8 * row + place.pair);
}

// Stores `function(block)` for the warp's blocks of `pairs` on and below the diagonal.
template <class Function>
__device__ __forceinline__ void store_pairs(TileShared& shared, const Place& place,
                                            Function function) {
#pragma unroll
  for (int block = 0; block < kTokenBlocks; ++block) {
    if (block > place.warp % kTokenBlocks) continue;
    const Operand rounded = cuda::round_to<BFloat16>(function(block));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto* to = shared.pairs.at(16 * place.warp, 16 * block, i % 2 * 8 + place.pair,
                                 i / 2 * 8 + 2 * place.quad);
      *reinterpret_cast<uint32_t*>(to) = rounded.x[0][i];
    }
  }
}

// Blocks of `pairs` as the right side of a product that sums over the earlier tokens j, or the
// later ones i. Kind 0 is do . r and kind 1 is dr . r.
__device__ __forceinline__ auto over_earlier(TileShared& shared, const Place& place, int kind,
                                             int i, int j) {
  return cuda::load_right(shared.pairs, kind * kTileTokens + 16 * i, 16 * j, place.lane);
}

__device__ __forceinline__ auto over_later(TileShared& shared, const Place& place, int kind, int i,
                                           int j) {
  return cuda::load_right_transposed(shared.pairs, kind * kTileTokens + 16 * i, 16 * j, place.lane);
}

}  // namespace dk::delta_rule::backward
