// A score and its block as one integer that is larger for the better rival. So ties and NaN need no
// further care, and the result does not depend on the order in which blocks are visited.
#pragma once

#include <cmath>
#include <cstdint>

#include "ops/block_topk/problem.h"

namespace dk::block_topk {

// 32 bits of score above 31 of block. Read as a float64, a key is positive, finite and in order.
using Key = uint64_t;

inline constexpr uint32_t kNanRank = 0xff800001U;  // One above that of +inf.
inline constexpr Key kNoKey = 0;
inline constexpr Key kAboveAll = Key{kNanRank + 1} << 31U;

DK_INLINE Key make_key(float score, int32_t block) {
  const auto bits = bit_cast<int32_t>(score + 0.0F);  // -0 ties with 0.
  const uint32_t rank = score != score ? kNanRank : bits ^ (bits >> 31 | INT32_MIN);
  return Key{rank} << 31U | static_cast<uint32_t>(INT32_MAX - block);
}

DK_INLINE int32_t block_of(Key key) { return static_cast<int32_t>(~key & INT32_MAX); }

// NaN for kNoKey, so that no score is less.
DK_INLINE float score_of(Key key) {
  const auto rank = static_cast<int32_t>(key >> 31U);
  return bit_cast<float>(rank ^ (~rank >> 31 | INT32_MIN));
}

// What a block adds to its score at this distance from the query's own.
DK_INLINE float bias_at(float distance_penalty, int64_t distance) {
  return 0.0F - distance_penalty * logf(static_cast<float>(greater<int64_t>(distance, 0) + 1));
}

// At least every bias between these two, though logf may be off in its last bit.
DK_INLINE float bias_bound(float a, float b) {
  const float most = greater(a, b);
  return most + fabsf(most) * 0x1p-20F;
}

// The kernels take the blocks in tiles, nearest first, where the penalty soon leaves few to keep.
inline constexpr int kTileBlocks = 32;

// A bit for each rival among the tile of blocks from `first`, which may be negative.
DK_INLINE uint32_t rival_bits(int32_t first, int32_t rivals) {
  const auto below = [&](int64_t block) {
    return static_cast<uint32_t>(
        (uint64_t{1} << lesser<int64_t>(greater<int64_t>(block - first, 0), kTileBlocks)) - 1);
  };
  return below(rivals) & ~below(0);
}

}  // namespace dk::block_topk
