// The gradients along one axis of the state, for all segments at once.
//
// The scans have left u and its gradient for every token, so each element of S and of D now follows
// a recurrence of its own (see Axis), and the gradients are sums along rows. Rows are key channels,
// or value channels for the gradient of value_decay. The gradient of a log decay is the sum of
// A * dA itself, in which nothing cancels however strong the decay is.
//
// A thread keeps its share of A for kRun tokens in registers. It first notes the state that enters
// each such run, and then takes the runs from last to first.
#pragma once

#include "ops/delta_rule_backward/cuda/recurrent/job.cuh"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/ptx_copy.cuh"

namespace dk::delta_rule::backward::recurrent {

inline constexpr int kSegmentRows = 32;  // Of a block.

template <bool kColumnsDecay>
class Segment {
  static constexpr int kRun = 8;
  static constexpr int kRows = 2;  // Of a thread.
  static constexpr int kColumns =
      8;                            // Of a thread: two runs of four, half a block's columns apart.
  static constexpr int kLanes = 8;  // That share their rows.
  static constexpr int kBlockColumns = kLanes * kColumns;
  static_assert(kThreads / kLanes * kRows == kSegmentRows);

  enum Term { kUpdate, kQuery, kErase, kDecay, kTerms };
  static_assert(kTerms * kRows == kLanes, "each lane stores one sum");

  struct alignas(16) Token {
    float rows[kTerms][kSegmentRows];
    float columns[kColumnsDecay ? kTerms : kDecay][kBlockColumns];
  };
  struct alignas(16) Share {
    float x[kRows][kColumns];
  };
  // A thread's part of one term of both axes.
  struct Pair {
    float row[kRows];
    float column[kColumns];
  };

 public:
  static constexpr int kSharedBytes = kSegment * sizeof(Token);

  __device__ __forceinline__ Segment(const Job& job, bool transposed, const Tile& tile,
                                     int64_t head, int64_t first_row)
      : job_(job),
        transposed_(transposed),
        tile_(tile),
        head_(job.head(head)),
        first_row_(first_row),
        row_(static_cast<int>(threadIdx.x) / kLanes * kRows),
        lane_(static_cast<int>(threadIdx.x) % kLanes) {}

  __device__ __forceinline__ void run() {
    const int runs = ceil_div(tile_.tokens, kRun);
    const bool has_rows = first_row_ + row_ - row_ % (kSegmentRows / kWarps) < rows().size;
    for (int64_t column = 0; column < columns().size; column += kBlockColumns) {
      __syncthreads();
      stage(column, runs * kRun);
      Share state = load_boundary(column, /*end=*/false);
      Share gradient = load_boundary(column, /*end=*/true);
      cuda::wait_for_copies();
      __syncthreads();
      if (!has_rows) continue;

      Share entering[kSegment / kRun];
      Share decayed[kRun];
#pragma unroll 1
      for (int run = 0; run < runs; ++run) {
        entering[run] = state;
        if (run + 1 < runs) advance(run, state, decayed);
      }
#pragma unroll 1
      for (int run = runs - 1; run >= 0; --run) {
        state = entering[run];
        advance(run, state, decayed);
        undo(run, decayed, gradient, /*adds=*/column != 0);
      }
    }
  }

 private:
  __device__ __forceinline__ const Axis& rows() const {
    return transposed_ ? job_.values : job_.keys;
  }
  __device__ __forceinline__ const Axis& columns() const {
    return transposed_ ? job_.keys : job_.values;
  }
  __device__ __forceinline__ const AxisGradients& results() const {
    return transposed_ ? job_.value_gradients : job_.key_gradients;
  }
  static __device__ __forceinline__ Token* tokens() { return cuda::dynamic_shared<Token>(); }

  // Tokens past the segment's end change nothing.
  template <int kCount, int kWidth>
  __device__ __forceinline__ void stage_axis(const Axis& axis, int64_t first, int count,
                                             float (Token::*member)[kCount][kWidth]) const {
    const int at = static_cast<int>(threadIdx.x) % (kWidth / 4) * 4;
    const auto copy = [&](const Plane& plane, Term term) {
      const Feed feed(plane, tile_.first, head_, first + at);
      constexpr int kStep = kThreads / (kWidth / 4);
#pragma unroll 1
      for (int t = static_cast<int>(threadIdx.x) / (kWidth / 4); t < count; t += kStep) {
        feed.stage((tokens()[t].*member)[term] + at, t, term == kDecay ? 1 : 0, t < tile_.tokens);
      }
    };
    copy(axis.update, kUpdate);
    copy(axis.query, kQuery);
    copy(axis.erase, kErase);
    if constexpr (kCount > kDecay) copy(axis.decay, kDecay);
  }

  __device__ __forceinline__ void stage(int64_t first_column, int count) const {
    stage_axis(rows(), first_row_, count, &Token::rows);
    stage_axis(columns(), first_column, count, &Token::columns);
  }

  __device__ __forceinline__ int column_of(int j) const {
    return j / 4 * (kBlockColumns / 2) + lane_ * 4 + j % 4;
  }

  template <class Visit>
  static __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) visit(i, j);
    }
  }

  // S at the segment's start, or D at its end.
  __device__ __forceinline__ Share load_boundary(int64_t first_column, bool end) const {
    const Problem& p = job_.p;
    const bool inner = end ? tile_.offset + kSegment < tile_.sequence.length : tile_.offset > 0;
    const View<4>& outer_pool = end ? p.grad_final_state : p.forward.initial_state;
    const View<4>& pool = inner ? (end ? job_.grad_states : job_.states) : outer_pool;
    const int64_t outer_slot = end ? tile_.n : tile_.sequence.read_slot;
    const int64_t slot = inner ? tile_.first / kSegment + (end ? 1 : 0) : outer_slot;
    Share share = {};
    if (!pool || slot == kNoSlot) return share;
    const int64_t row_stride = pool.stride[transposed_ ? 3 : 2];
    const int64_t column_stride = pool.stride[transposed_ ? 2 : 3];
    const int64_t row = first_row_ + row_;
    const int64_t column = first_column + column_of(0);
    const int64_t corner =
        pool.offset(slot, head_.value) + row * row_stride + column * column_stride;
    const int own_rows = static_cast<int>(lesser<int64_t>(kRows, rows().size - row));
    const int own_columns =
        static_cast<int>(lesser<int64_t>(kBlockColumns, columns().size - column));
    uint32_t bits[kRows][kColumns] = {};
    for_each([&](int i, int j) {
      const int step = column_of(j) - column_of(0);
      if (i < own_rows && step < own_columns)
        bits[i][j] = cuda::fetch(pool, corner + i * row_stride + step * column_stride);
    });
    for_each([&](int i, int j) { share.x[i][j] = cuda::widen(pool.dtype, bits[i][j]); });
    return share;
  }

  template <Term kTerm>
  __device__ __forceinline__ Pair read(const Token& token) const {
    Pair pair;
    cuda::Vector<float, kRows>::load(token.rows[kTerm] + row_).unpack(pair.row);
    if constexpr (kTerm != kDecay || kColumnsDecay) {
      Four::load(token.columns[kTerm] + column_of(0)).unpack(pair.column);
      Four::load(token.columns[kTerm] + column_of(4)).unpack(pair.column + 4);
    }
    return pair;
  }

  static __device__ __forceinline__ float apply(const Pair& decay, int i, int j, float x) {
    if constexpr (kColumnsDecay) x *= decay.column[j];
    return x * decay.row[i];
  }

  __device__ __forceinline__ void advance(int run, Share& state, Share (&decayed)[kRun]) const {
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      const Token& token = tokens()[run * kRun + t];
      const Pair decay = read<kDecay>(token);
      const Pair update = read<kUpdate>(token);
      for_each([&](int i, int j) {
        decayed[t].x[i][j] = apply(decay, i, j, state.x[i][j]);
        state.x[i][j] = fmaf(update.row[i], update.column[j], decayed[t].x[i][j]);
      });
    }
  }

  // With `adds`, earlier columns have left their part of the sums.
  __device__ __forceinline__ void undo(int run, const Share (&decayed)[kRun], Share& gradient,
                                       bool adds) const {
    const AxisGradients& all = results();
    const int term = lane_ / kRows;
    const Plane& out =
        term == kUpdate ? all.update
                        : (term == kQuery ? all.query : (term == kErase ? all.erase : all.decay));
    const int64_t row = first_row_ + row_ + lane_ % kRows;
    const int count = out.has(row) ? tile_.tokens - run * kRun : 0;
    float* sums = count > 0 ? out.at(tile_.first + int64_t{run} * kRun, head_, row) : nullptr;
    const int64_t stride = out.token_stride();
    float totals[kRun];
#pragma unroll
    for (int t = 0; t < kRun; ++t) totals[t] = adds && t < count ? sums[t * stride] : 0;
#pragma unroll
    for (int t = kRun - 1; t >= 0; --t)
      totals[t] += undo_token(tokens()[run * kRun + t], decayed[t], gradient);
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      if (t < count) sums[t * stride] = totals[t];
    }
  }

  // Returns the gradient of term `lane_ / kRows`, for the thread's row `lane_ % kRows`.
  __device__ __forceinline__ float undo_token(const Token& token, const Share& decayed,
                                              Share& gradient) const {
    const Pair update = read<kUpdate>(token);
    const Pair query = read<kQuery>(token);
    const Pair erase = read<kErase>(token);
    const Pair decay = read<kDecay>(token);
    float sums[kTerms * kRows] = {};
    for_each([&](int i, int j) {
      const float a = decayed.x[i][j];
      const float grad_next = gradient.x[i][j] + query.row[i] * query.column[j];
      const float grad_a = grad_next - erase.row[i] * erase.column[j];
      sums[kUpdate * kRows + i] += grad_next * update.column[j];
      sums[kQuery * kRows + i] += fmaf(update.row[i], update.column[j], a) * query.column[j];
      sums[kErase * kRows + i] -= a * erase.column[j];
      sums[kDecay * kRows + i] += grad_a * a;
      gradient.x[i][j] = apply(decay, i, j, grad_a);
    });
    if (results().erase.data == nullptr) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) sums[kUpdate * kRows + i] += sums[kErase * kRows + i];
    }
    return cuda::scattered_sum(sums);
  }

  const Job& job_;
  bool transposed_;
  const Tile& tile_;
  Head head_;
  int64_t first_row_;
  int row_;  // The thread's first, in the block's rows.
  int lane_;
};

}  // namespace dk::delta_rule::backward::recurrent
