// Turns an item's KeySums into the gradients of q and k. Eight threads share a token.
#pragma once

#include "ops/delta_rule_backward/cuda/chunked/tile.cuh"

namespace dk::delta_rule::backward {

class KeyFinisher {
 public:
  // Starts reading q and k, which does not need the sums.
  __device__ __forceinline__ KeyFinisher(const StepContext& c, int warp)
      : c_(c), thread_(warp * cuda::kWarpSize + cuda::fresh_lane()) {
    if (c.p.normalize_qk) fetch(0);
  }

  // Normalising x takes its gradient d to d - x (x . d) / (x . x + eps). With two blocks of keys,
  // the first is visited twice: for its share of those sums, and to be stored.
  __device__ __forceinline__ void run(bool two_blocks) {
    float dots[2 * kRows] = {};
#pragma unroll 1
    for (int visit = 0; visit < (two_blocks ? 3 : 1); ++visit) {
      const int first_key = visit % 2 * kBlockKeys;
      const bool stores = visit > 0 || !two_blocks;
      float gradients[kRows][kChannels];
      load_sums(first_key, gradients);
      if (c_.p.normalize_qk) {
        if (visit > 0) fetch(first_key);
        float inputs[kRows][kChannels];
        for_pieces(
            [&](int row, int piece) { inputs_[row][piece].unpack(inputs[row] + 8 * piece); });
        if (visit < 2) {
          for_elements([&](int row, int n) {
            dots[2 * row] += inputs[row][n] * gradients[row][n];
            dots[2 * row + 1] += inputs[row][n] * inputs[row][n];
          });
          if (stores) cuda::warp_sums<8>(dots);
        }
        const auto eps = static_cast<float>(c_.p.qk_eps);
        float along[kRows];
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          along[row] = dots[2 * row] * cuda::fast_reciprocal(dots[2 * row + 1] + eps);
        }
        for_elements([&](int row, int n) { gradients[row][n] -= inputs[row][n] * along[row]; });
      }
      for_pieces([&](int row, int piece) {
        const Piece words = Piece::pack(gradients[row] + 8 * piece);
        cuda::store_if(stores && exists(first_key, row, piece),
                       address(row % 2 == 0 ? kGradQ : kGradK, first_key, row, piece),
                       uint4{words.words[0], words.words[1], words.words[2], words.words[3]});
      });
    }
  }

 private:
  using Piece = cuda::Vector<BFloat16>;
  static constexpr int kRows = 4;  // A thread has q and k of one token, then of another.
  static constexpr int kPieces = kBlockKeys / 64;
  static constexpr int kChannels = 8 * kPieces;
  static_assert(kRows / 2 * kTileThreads / 8 == kTileTokens);

  template <class Function>
  static __device__ __forceinline__ void for_pieces(Function function) {
#pragma unroll
    for (int i = 0; i < kRows * kPieces; ++i) function(i / kPieces, i % kPieces);
  }
  template <class Function>
  static __device__ __forceinline__ void for_elements(Function function) {
#pragma unroll
    for (int i = 0; i < kRows * kChannels; ++i) function(i % kRows, i / kRows);
  }

  [[nodiscard]] __device__ __forceinline__ int keys() const {
    return static_cast<int>(c_.p.key_dim);
  }
  [[nodiscard]] __device__ __forceinline__ int token(int row) const {
    return thread_ / 8 + row / 2 * (kTileThreads / 8);
  }
  [[nodiscard]] __device__ __forceinline__ int channel() const { return thread_ % 8 * 8; }
  [[nodiscard]] __device__ __forceinline__ bool exists(int first_key, int row, int piece) const {
    return token(row) < rows_ && first_key + channel() + 64 * piece < keys();
  }
  [[nodiscard]] __device__ __forceinline__ void* address(Tensor tensor, int first_key, int row,
                                                         int piece) const {
    char* first = row_of(c_.step.tensors[tensor], token(row));
    return cuda::advance(first, first_key + channel(), 2) + 128 * piece;
  }

  __device__ __forceinline__ void fetch(int first_key) {
    for_pieces([&](int row, int piece) {
      inputs_[row][piece] = {};
      cuda::load_if(exists(first_key, row, piece), inputs_[row][piece].words,
                    address(row % 2 == 0 ? kQ : kK, first_key, row, piece));
    });
  }

  __device__ __forceinline__ void load_sums(int first_key,
                                            float (&gradients)[kRows][kChannels]) const {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const Quad* first = c_.key_sums.at(first_key, token(0), channel() + 2 * pair);
      for_pieces([&](int row, int piece) {
        const Quad entry = first[(token(row) - token(0)) * KeySums::kRowEntries + 32 * piece];
        gradients[row][8 * piece + 2 * pair] = entry[row % 2 * 2];
        gradients[row][8 * piece + 2 * pair + 1] = entry[row % 2 * 2 + 1];
      });
    }
  }

  const StepContext& c_;
  int rows_ = c_.step.rows;
  unsigned thread_;
  Piece inputs_[kRows][kPieces] = {};
};

}  // namespace dk::delta_rule::backward
