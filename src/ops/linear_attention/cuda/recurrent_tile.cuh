// What the threads of a recurrent block hold: a tile of the state, and a round's tokens.
#pragma once

#include <cstdint>

#include "ops/linear_attention/cuda/gate.cuh"
#include "ops/linear_attention/cuda/recurrent.h"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/math.cuh"

namespace dk::linear_attention::recurrent {

using cuda::kWarpSize;

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kRows = 8;  // Of a thread.
inline constexpr int kColumns = 4;
inline constexpr int kWidth = kWarpSize / 2 * kColumns;  // Of a block.
inline constexpr int kDepth = 2 * kWarps * kRows;

using Quad = cuda::Vector<float, kColumns>;

// A tile's channels of a token tensor, in the order of a scan's steps. Strides are in bytes.
struct Track {
  [[nodiscard]] __device__ __forceinline__ char* at(int64_t step, int channel) const {
    return first + step * step_stride + channel * channel_stride;
  }

  char* first;
  int64_t step_stride, channel_stride;
};

// One scan of one tile through one sequence.
struct Term {
  int scan;
  Sequence sequence;
  int64_t n, head, first_row, first_column;
  int rows, columns;
  Track reader, writer, value, gate;
  Track out, sums;
  float write_scale, read_scale;
  bool reverse;
  bool continues;  // Earlier terms have left sums.
  bool is_last;    // Of its block
  bool completes;  // There are no other parts either.

  [[nodiscard]] __device__ __forceinline__ int64_t token(int64_t step) const {
    return sequence.begin + (reverse ? sequence.length - 1 - step : step);
  }
};

struct alignas(16) Token {
  float reader[kDepth];
  float writer[kDepth];
  float value[kWidth];
  float reads[kWarps][kWidth];
  Multiplier gamma;
};

// A thread's part of a state, and of where it lies in memory.
class StateShare {
 public:
  __device__ __forceinline__ explicit StateShare(const Term& term) : term_(term) {}

  static __device__ __forceinline__ int row_in_tile() {
    return static_cast<int>(threadIdx.x / (kWarpSize / 2)) * kRows;
  }
  static __device__ __forceinline__ int column_in_tile() {
    return static_cast<int>(threadIdx.x % (kWarpSize / 2)) * kColumns;
  }

  // The last two axes of `view` are the state's.
  template <bool kAdds, int kRank, class... Index>
  __device__ __forceinline__ void load(const View<kRank>& view, Index... index) {
    const auto take = [](float& element, float stored) {
      element = kAdds ? element + stored : stored;
    };
    const bool converted = visit(
        view, view.offset(index..., term_.first_row, term_.first_column),
        [&]<class T>(const T* at, float(&row)[kColumns]) {
          const auto stored = cuda::Vector<T, kColumns>::load(at);
#pragma unroll
          for (int j = 0; j < kColumns; ++j) take(row[j], stored[j]);
        },
        [&](int64_t at, float& element) {
          const uint32_t bits = cuda::fetch(view, at);
          take(element, kAdds ? cuda::widen(view.dtype, bits) : __uint_as_float(bits));
        });
    if (kAdds || converted) return;
    // The bits have waited in the state, so that all loads were in flight together.
    transform([&](float x) { return cuda::widen(view.dtype, __float_as_uint(x)); });
  }

  template <int kRank, class... Index>
  __device__ __forceinline__ void store(const View<kRank>& view, Index... index) {
    visit(
        view, view.offset(index..., term_.first_row, term_.first_column),
        []<class T>(T* at, float(&row)[kColumns]) {
          cuda::Vector<T, kColumns>::pack(row).store_global(at);
        },
        [&](int64_t at, float element) {
          cuda::store_as(view.dtype, static_cast<char*>(view.data) + at * size_of(view.dtype),
                         element);
        });
  }

  __device__ __forceinline__ void decay(Multiplier gamma) {
    if (gamma.is_less_one) {  // One branch, rather than a choice for each element
      transform([&](float x) { return Multiplier{gamma.factor, true}.times(x); });
    } else {
      transform([&](float x) { return Multiplier{gamma.factor, false}.times(x); });
    }
  }

  __device__ __forceinline__ void write(const Token& token) {
    const auto writer = cuda::Vector<float, kRows>::load(token.writer + row_in_tile());
    const auto value = Quad::load(token.value + column_in_tile());
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) x_[i][j] += writer[i] * value[j];
    }
  }

  __device__ __forceinline__ void read(Token& token) const {
    const auto reader = cuda::Vector<float, kRows>::load(token.reader + row_in_tile());
    float sums[kColumns] = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sums[j] += reader[i] * x_[i][j];
    }
    cuda::warp_sums<2, kWarpSize / 2>(sums);
    Quad::pack(sums).store(token.reads[threadIdx.x / kWarpSize] + column_in_tile());
  }

 private:
  template <class Function>
  __device__ __forceinline__ void transform(Function function) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      x_[i / kColumns][i % kColumns] = function(x_[i / kColumns][i % kColumns]);
    }
  }

  // Calls `whole` for each row where that can move in one access, and else `single` for elements.
  // Returns whether it took whole rows.
  template <int kRank, class Whole, class Single>
  __device__ __forceinline__ bool visit(const View<kRank>& view, int64_t first, Whole whole,
                                        Single single) {
    const int64_t down = view.stride[kRank - 2];
    const int64_t along = view.stride[kRank - 1];
    const int rows = term_.rows - row_in_tile();
    const int columns = term_.columns - column_in_tile();
    first += row_in_tile() * down + column_in_tile() * along;
    const auto by_rows = [&]<class T>(T* data) {
      const auto address = reinterpret_cast<uintptr_t>(data) + first * sizeof(T);
      if (address % (kColumns * sizeof(T)) != 0) return false;
#pragma unroll
      for (int i = 0; i < kRows; ++i) whole(data + first + i * down, x_[i]);
      return true;
    };
    if (rows >= kRows && columns >= kColumns && along == 1 && down % kColumns == 0) {
      if (view.dtype == DK_FLOAT32 && by_rows(static_cast<float*>(view.data))) return true;
      if (view.dtype == DK_BFLOAT16 && by_rows(static_cast<BFloat16*>(view.data))) return true;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        if (i < rows && j < columns) single(first + i * down + j * along, x_[i][j]);
      }
    }
    return false;
  }

  const Term& term_;
  float x_[kRows][kColumns] = {};
};

// A token's inputs on their way from memory, across a warp.
class TokenBits {
 public:
  // Channels past the end repeat the last one, so that the loads need no branch.
  __device__ __forceinline__ void fetch(const Problem& p, const Term& term, int64_t step) {
    if (step >= term.sequence.length) return;
    const int lane = cuda::fresh_lane();
    const auto fetch_row = [&]<int kCount>(uint32_t(&bits)[kCount], Track track, int count) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        bits[i] = cuda::fetch(p.q.dtype, track.at(step, lesser(i * kWarpSize + lane, count - 1)));
      }
    };
    fetch_row(reader_, term.reader, term.rows);
    fetch_row(writer_, term.writer, term.rows);
    fetch_row(value_, term.value, term.columns);
    if (gates_of(p)) gate_ = cuda::fetch(gates_of(p).dtype, term.gate.at(step, 0));
  }

  __device__ __forceinline__ void stage(const Problem& p, const Term& term, Token& token) const {
    const int lane = cuda::fresh_lane();
    const int rows = term.rows;
    const float write_scale = term.write_scale;
#pragma unroll
    for (int i = 0; i < kDepth / kWarpSize; ++i) {
      const int row = i * kWarpSize + lane;
      token.reader[row] = cuda::widen(p.q.dtype, row < rows ? reader_[i] : 0);
      token.writer[row] = cuda::widen(p.q.dtype, row < rows ? writer_[i] : 0);
    }
#pragma unroll
    for (int i = 0; i < kWidth / kWarpSize; ++i) {
      token.value[i * kWarpSize + lane] = write_scale * cuda::widen(p.q.dtype, value_[i]);
    }
    token.gamma = Multiplier::of(p, gate_);
  }

 private:
  uint32_t reader_[kDepth / kWarpSize] = {};
  uint32_t writer_[kDepth / kWarpSize] = {};
  uint32_t value_[kWidth / kWarpSize] = {};
  uint32_t gate_ = 0;
};

}  // namespace dk::linear_attention::recurrent
