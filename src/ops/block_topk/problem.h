// A validated call of the top-k block choice. deltakern/block_index.h has the formula.
#pragma once

#include <cstdint>

#include "core/positions.h"
#include "deltakern/block_index.h"

namespace dk::block_topk {

// The blocks that one query may choose.
struct Field {
  int64_t own = -1;    // The query's block, or -1 in a padding row.
  int64_t rivals = 0;  // Blocks 0 to rivals - 1 compete.
  int64_t forced = 0;  // 1 if the own block takes the first slot.
};

// Plain data, so it can be a CUDA kernel argument.
struct Problem {
  dk_device device = {};
  int64_t batch = 0;
  int64_t tokens = 0;
  int64_t channels = 0;  // D >= 1
  int64_t blocks = 0;    // N < 2^31
  int64_t slots = 0;     // K
  Positions positions;
  double scale = 1;
  double distance_penalty = 0;
  bool strict = false;
  bool fill_future = false;

  View<3> q;          // [batch, token, channel]
  View<3> centroids;  // [batch, block, channel]
  View<3> indices;    // [batch, token, slot]
  View<3> scores;     // [batch, token, block]

  // `first` is the position of the row's first token.
  DK_INLINE Field field(int64_t first, int64_t token) const {
    if (first < 0) return {};
    const int64_t own = (first + token) / positions.block_size;
    return {own, lesser(strict ? own : own + 1, blocks), strict ? 1 : 0};
  }

  // What a slot holds if it is the forced one or no rival is left for it.
  DK_INLINE int64_t unranked(const Field& field, int64_t slot) const {
    if (slot < field.forced) return field.own;
    return fill_future ? slot : -1;
  }

  // The score of a block that is no rival.
  DK_INLINE static float fixed_score(const Field& field, int64_t block) {
    return block == field.own ? __builtin_huge_valf() : -__builtin_huge_valf();
  }

  DK_INLINE void store_index(int64_t row, int64_t token, int64_t slot, int64_t block) const {
    if (indices.dtype == DK_INT64) {
      *indices.pointer<int64_t>(row, token, slot) = block;
    } else {
      *indices.pointer<int32_t>(row, token, slot) =
          static_cast<int32_t>(lesser<int64_t>(block, INT32_MAX));
    }
  }
};

// The only validation of this op. Throws Error.
Problem validate(const dk_block_topk_args& args);

}  // namespace dk::block_topk
