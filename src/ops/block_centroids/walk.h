// How the kernels share out the blocks, and the arithmetic that they have in common. Each adds a
// block's keys in order, so that a call may end anywhere.
#pragma once

#include <cstdint>

#include "ops/block_centroids/problem.h"

namespace dk::block_centroids {

// The call's tokens in one block.
struct Segment {
  int64_t block;
  int64_t begin, end;  // Empty only if the call has no tokens.
  int64_t before;      // The block's keys from earlier calls.
  bool last;

  DK_INLINE int64_t count() const { return before + end - begin; }
};

// A row has at most this many jobs.
DK_INLINE int64_t jobs_per_row(const Problem& p) {
  const int64_t size = p.positions.block_size;
  const int64_t before = p.positions.offsets ? size - 1 : p.positions.offset % size;
  return greater<int64_t>(ceil_div(before + p.tokens, size), 1);
}

// Calls `action` with each segment of a job. There is one as a rule. But the state may be updated
// in place, so a job that reads it also takes the last segment, which writes it.
template <class Action>
DK_INLINE void for_each_segment(const Problem& p, int64_t first, int64_t job, Action action) {
  const int64_t size = p.positions.block_size;
  const int64_t block = first == 0 ? 0 : first / size;
  const int64_t before = first - block * size;
  const auto is_last = [&](int64_t index) { return (index + 1) * size - before >= p.tokens; };
  const bool chained = before != 0 && p.final_state.data == p.initial_state.data;
  if (job > 0 && (is_last(job - 1) || (chained && is_last(job)))) return;
  for (int64_t index = job;; index = (before + p.tokens - 1) / size) {
    const int64_t begin = index * size - before;
    action(Segment{block + index, greater<int64_t>(begin, 0), lesser(begin + size, p.tokens),
                   index == 0 ? before : 0, is_last(index)});
    if (!chained || index != 0 || is_last(index)) return;
  }
}

// Passes on a NaN from either side.
template <class Real>
DK_INLINE Real maximum(Real a, Real b) {
  return a > b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
}

// The zeros that fill up a block of `count` keys.
DK_INLINE int64_t padding(const Problem& p, int64_t count) {
  return p.pad_zeros ? p.positions.block_size - count : 0;
}

// One channel's sum and maximum so far.
template <class Real>
struct Tally {
  Real sum = 0;
  Real most = -__builtin_huge_valf();

  DK_INLINE void resume(const Problem& p, int64_t row, const Segment& segment, int64_t d) {
    if (segment.before == 0) return;
    sum = *p.initial_state.pointer<Real>(row, 0, d);
    most = *p.initial_state.pointer<Real>(row, 1, d);
  }

  DK_INLINE void add(Real key) {
    sum += key;
    most = maximum(most, key);
  }

  DK_INLINE void finish(const Problem& p, int64_t row, const Segment& segment, int64_t d) const {
    const int64_t count = segment.count();
    if (segment.end > segment.begin) {
      const int64_t zeros = padding(p, count);
      const Real mean = sum / static_cast<Real>(count + zeros);
      p.centroids.store(p.centroids.offset(row, segment.block, d),
                        mean / 2 + (zeros > 0 ? maximum<Real>(most, 0) : most) / 2);
    }
    if (!segment.last || !p.final_state) return;
    const bool open = count != 0 && count != p.positions.block_size;
    *p.final_state.pointer<Real>(row, 0, d) = open ? sum : 0;
    *p.final_state.pointer<Real>(row, 1, d) = open ? most : 0;
  }
};

// One channel of a job, for any strides and dtypes.
template <class Real>
DK_INLINE void run_channel(const Problem& p, int64_t row, int64_t first, int64_t job, int64_t d) {
  for_each_segment(p, first, job, [&](const Segment& segment) {
    Tally<Real> tally;
    tally.resume(p, row, segment, d);
    for (int64_t t = segment.begin; t < segment.end; ++t) {
      tally.add(p.keys.load<Real>(p.keys.offset(row, t, d)));
    }
    tally.finish(p, row, segment, d);
  });
}

namespace backward {

// One channel's maximum and the number of keys that have it, which is 0 for a NaN.
template <class Real>
struct Peak {
  Real most;
  Real ties;

  DK_INLINE static Peak of_zeros(int64_t zeros) {
    return {zeros > 0 ? 0 : -__builtin_huge_valf(), static_cast<Real>(zeros)};
  }

  // `higher` is at least `most`.
  DK_INLINE void raise(Real higher) {
    ties = higher == most ? ties : 0;
    most = higher;
  }

  DK_INLINE void add(Real key) {
    raise(maximum(most, key));
    ties += key == most ? 1 : 0;
  }
};

// The gradient of one channel's keys in a block.
template <class Real>
struct Shares {
  Real most, of_most, of_others;

  DK_INLINE static Shares of(const Peak<Real>& peak, Real grad, int64_t count) {
    const Real by_mean = 1 / static_cast<Real>(count);
    return {peak.most, grad / 2 * (by_mean + 1 / peak.ties),
            peak.ties == 0 ? peak.most : grad / 2 * by_mean};
  }

  DK_INLINE Real operator()(Real key) const { return key == most ? of_most : of_others; }
};

// One channel of a block, for any strides and dtypes.
template <class Real>
DK_INLINE void run_channel(const Problem& p, int64_t row, int64_t block, int64_t d) {
  const block_centroids::Problem& f = p.forward;
  const int64_t begin = block * f.positions.block_size;
  const int64_t end = lesser(begin + f.positions.block_size, f.tokens);
  const int64_t zeros = padding(f, end - begin);
  auto peak = Peak<Real>::of_zeros(zeros);
  for (int64_t t = begin; t < end; ++t) peak.add(f.keys.load<Real>(f.keys.offset(row, t, d)));
  const auto grad = p.grad_centroids.load<Real>(p.grad_centroids.offset(row, block, d));
  const auto shares = Shares<Real>::of(peak, grad, end - begin + zeros);
  for (int64_t t = begin; t < end; ++t) {
    p.grad_keys.store(p.grad_keys.offset(row, t, d),
                      shares(f.keys.load<Real>(f.keys.offset(row, t, d))));
  }
}

}  // namespace backward
}  // namespace dk::block_centroids
