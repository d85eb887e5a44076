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

// One scan of one tile through one sequence.
struct Term {
  int scan;
  Sequence sequence;
  int64_t n, head, first_row, first_column;
  int rows, columns;
  float* sums;  // Of the sequence's first token and the tile's first column
  int64_t out_head;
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
  __device__ __forceinline__ void fetch(const Problem& p, const Scan& scan, const Term& term,
                                        int64_t step) {
    if (step >= term.sequence.length) return;
    const int64_t batch = term.sequence.batch;
    const int64_t token = term.token(step);
    const auto fetch_row = [&]<int kCount>(uint32_t(&bits)[kCount], const View<4>& view,
                                           int64_t first, int count) {
      const int64_t at = view.offset(batch, token, term.head, first + lane());
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i * kWarpSize + lane() >= count) continue;
        bits[i] = cuda::fetch(view, at + view.stride[3] * i * kWarpSize);
      }
    };
    fetch_row(reader_, scan.reader, term.first_row, term.rows);
    fetch_row(writer_, scan.writer, term.first_row, term.rows);
    fetch_row(value_, scan.value, term.first_column, term.columns);
    gate_ = fetch_gate(p, batch, token, term.head);
  }

  __device__ __forceinline__ void stage(const Problem& p, const Scan& scan, Token& token) const {
#pragma unroll
    for (int i = 0; i < kDepth / kWarpSize; ++i) {
      token.reader[i * kWarpSize + lane()] = cuda::widen(p.q.dtype, reader_[i]);
      token.writer[i * kWarpSize + lane()] = cuda::widen(p.q.dtype, writer_[i]);
    }
#pragma unroll
    for (int i = 0; i < kWidth / kWarpSize; ++i) {
      token.value[i * kWarpSize + lane()] = scan.write_scale * cuda::widen(p.q.dtype, value_[i]);
    }
    token.gamma = Multiplier::of(p, gate_);
  }

 private:
  static __device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

  uint32_t reader_[kDepth / kWarpSize] = {};
  uint32_t writer_[kDepth / kWarpSize] = {};
  uint32_t value_[kWidth / kWarpSize] = {};
  uint32_t gate_ = 0;
};

}  // namespace dk::linear_attention::recurrent
