// How the wide kernels cut sequences into chunks, and where a chunk lies in each kind of tensor.
#pragma once

#include <cstdint>

#include "core/sequences.h"

namespace dk::linear_attention::wide {

// The side of the squares that operands are copied in, and the depth of a step of a product.
inline constexpr int kSide = 64;
inline constexpr int kMostChunkTokens = 1024;

struct Chunk {
  int slot = 0;  // Its number, and its place in tensors of states.
  int batch = 0;
  int token = 0;     // Its first, in the caller's tensors.
  int position = 0;  // The same in the workspace's, where zeros pad each sequence to kSide tokens.
  int length = 0;    // 0: no chunk has this slot.
  bool first = false;
  bool last = false;
};

// The first or last chunk of each sequence, if no state crosses that end.
struct Ends {
  bool first = false;
  bool last = false;

  [[nodiscard]] DK_INLINE bool include(const Chunk& chunk) const {
    return (first && chunk.first) || (last && chunk.last);
  }
};

struct Chunks {
  Sequences sequences;
  int heads = 0;
  int size = 0;  // A multiple of kSide, and of a product's rows if a sequence may be longer.
  int slots = 0;
  int positions = 0;  // In each row of the workspace's token tensors.

  DK_INLINE Chunk operator[](int slot) const {
    if (sequences.cu_seqlens) {
      const int64_t n = sequences.sequence_of_tile(slot, size);
      return of(n, sequences[n], slot - static_cast<int>(sequences.first_tile(n, size)));
    }
    const auto tokens = static_cast<int>(sequences.tokens);
    const int each = ceil_div(tokens, size);
    const int token = slot % each * size;
    return {slot,       slot / each,           token, token, lesser(size, tokens - token),
            token == 0, token + size >= tokens};
  }

  // Chunk `index` of sequence `n`.
  [[nodiscard]] DK_INLINE Chunk of(int64_t n, const Sequence& sequence, int index) const {
    const int64_t before = int64_t{index} * size;
    if (index < 0 || before >= sequence.length) return {};
    const int64_t start = sequences.cu_seqlens ? sequences.first_tile(n, kSide) * kSide : 0;
    return {static_cast<int>(sequences.first_tile(n, size) + index),
            static_cast<int>(sequence.batch),
            static_cast<int>(sequence.begin + before),
            static_cast<int>(start + before),
            static_cast<int>(lesser<int64_t>(size, sequence.length - before)),
            index == 0,
            before + size >= sequence.length};
  }
};

// Every tensor is seen as [batch, row, head, channel]. This says what a chunk's rows are.
enum class Rows : uint8_t {
  kTokens,
  kPositions,
  kKeys,  // Of a state, whose batch is the slot.
};

DK_INLINE int batch_of(const Chunk& chunk, Rows rows) {
  return rows == Rows::kKeys ? chunk.slot : chunk.batch;
}

DK_INLINE int first_row_of(const Chunk& chunk, Rows rows) {
  if (rows == Rows::kKeys) return 0;
  return rows == Rows::kTokens ? chunk.token : chunk.position;
}

}  // namespace dk::linear_attention::wide
