// The serial part: S forwards and D backwards through a whole sequence, in separate blocks.
//
// A block keeps a slice of one head's value columns in registers. Tokens come through shared memory
// in rounds, the next round arriving while this one is stepped through.
#pragma once

#include "ops/delta_rule_backward/cuda/recurrent/job.cuh"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::delta_rule::backward::recurrent {

// A thread has kKeys x kColumns of the state. `key_lanes` adjacent threads share their columns.
struct ScanShape {
  static constexpr int kKeys = 16;
  static constexpr int kColumns = 2;
  static constexpr int kRoundKeys = 64;  // The KeyTerms of a round.

  struct alignas(16) KeyTerms {
    float decay[kKeys], update[kKeys], query[kKeys], erase[kKeys];
    float spacing[4];  // Puts neighbouring lanes in different banks.
  };
  struct alignas(16) ValueTerms {
    float given[4];  // write * v going forwards, and grad_o going backwards
    float beta[4], decay[4];
  };

  DK_INLINE explicit ScanShape(int64_t key_dim) {
    for (; int64_t{key_lanes} * kKeys < key_dim; key_lanes *= 2) ++log_lanes;
  }
  DK_INLINE int columns() const { return kThreads * kColumns >> log_lanes; }
  DK_INLINE int round_tokens() const { return kRoundKeys >> log_lanes; }
  DK_INLINE int round_values() const { return round_tokens() * columns() / 4; }
  DK_INLINE int round_bytes() const {
    return static_cast<int>(kRoundKeys * sizeof(KeyTerms) + round_values() * sizeof(ValueTerms));
  }
  DK_INLINE int64_t slices(int64_t value_dim) const {
    return ceil_div<int64_t>(value_dim, columns());
  }

  int key_lanes = 4;
  int log_lanes = 2;
};

class Scan {
  static constexpr int kKeys = ScanShape::kKeys;
  static constexpr int kColumns = ScanShape::kColumns;
  static constexpr int kAnyShape = 0;  // Any number of key lanes, with or without value_decay.
  using KeyTerms = ScanShape::KeyTerms;
  using ValueTerms = ScanShape::ValueTerms;

 public:
  __device__ __forceinline__ Scan(const Job& job, ScanShape shape, int64_t n, int64_t head,
                                  int64_t slice, bool backwards)
      : job_(job),
        shape_(shape),
        n_(n),
        sequence_(job.p.forward.sequences[n]),
        first_(first_token(job.p.forward.sequences, sequence_)),
        head_(job.head(head)),
        first_column_(slice * shape.columns()),
        key_lane_(static_cast<int>(threadIdx.x) % shape.key_lanes),
        column_(static_cast<int>(threadIdx.x) / shape.key_lanes * kColumns),
        backwards_(backwards) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) cuda::report_faults(sequence_, job_.error_flag);
    if (!sequence_.padding) {
      const View<4>& start = backwards_ ? job_.p.grad_final_state : job_.p.forward.initial_state;
      const int64_t slot = backwards_ ? n_ : sequence_.read_slot;
      if (start && slot != kNoSlot) {
        pair_with(start, slot, [&](int64_t at, float& x) {
          x = cuda::widen(start.dtype, cuda::fetch(start, at));
        });
      }
      run_rounds();
    }
    const View<4>& end = job_.p.grad_initial_state;
    if (backwards_ && end) pair_with(end, n_, [&](int64_t at, float x) { end.store(at, x); });
  }

 private:
  __device__ __forceinline__ void run_rounds() {
    const int size = shape_.round_tokens();
    const int64_t rounds = ceil_div<int64_t>(sequence_.length, size);
    const auto offset_of = [&](int64_t i) { return (backwards_ ? rounds - 1 - i : i) * size; };
    const int first_warp_column = column_ - column_ % (shape_.columns() / kWarps);
    const bool has_columns = first_column_ + first_warp_column < job_.values.update.width;
    const Feeds feeds = make_feeds();
    for (int64_t i = -1; i < rounds; ++i) {
      cuda::wait_for_copies();
      __syncthreads();
      if (i + 1 < rounds) stage(feeds, buffer(i + 1), offset_of(i + 1));
      if (i < 0 || !has_columns) continue;
      const int64_t offset = offset_of(i);
      const int tokens = static_cast<int>(lesser<int64_t>(size, sequence_.length - offset));
      const bool at_checkpoint = offset != 0 && offset % kSegment == 0;
      if (backwards_) steps<true>(buffer(i), offset, tokens);
      if (at_checkpoint) {
        const View<4>& pool = backwards_ ? job_.grad_states : job_.states;
        pair_with(pool, (first_ + offset) / kSegment,
                  [&](int64_t at, float x) { static_cast<float*>(pool.data)[at] = x; });
      }
      if (!backwards_) steps<false>(buffer(i), offset, tokens);
    }
  }

  __device__ __forceinline__ KeyTerms* buffer(int64_t round) const {
    return reinterpret_cast<KeyTerms*>(cuda::dynamic_shared() + round % 2 * shape_.round_bytes());
  }
  static __device__ __forceinline__ ValueTerms* values_of(KeyTerms* round) {
    return reinterpret_cast<ValueTerms*>(round + ScanShape::kRoundKeys);
  }

  // A thread copies the same channels of every token that it takes.
  struct Feeds {
    Feed decay, update, erase, query;
    Feed given, beta, value_decay;
  };

  __device__ __forceinline__ Feeds make_feeds() const {
    const auto thread = static_cast<int>(threadIdx.x);
    const auto key = [&](const Plane& plane) {
      return Feed(plane, first_, head_, int64_t{4} * (thread % (shape_.key_lanes * 4)));
    };
    const auto value = [&](const Plane& plane) {
      return Feed(plane, first_, head_, first_column_ + thread * 4 % shape_.columns());
    };
    const Axis& keys = job_.keys;
    const Axis& values = job_.values;
    return {key(keys.decay),
            key(keys.update),
            key(keys.erase),
            key(keys.query),
            value(backwards_ ? values.query : values.update),
            value(job_.beta),
            value(values.decay)};
  }

  __device__ __forceinline__ void stage(const Feeds& feeds, KeyTerms* round, int64_t offset) const {
    const auto thread = static_cast<int>(threadIdx.x);
#pragma unroll
    for (int first = 0; first < ScanShape::kRoundKeys; first += kThreads / 4) {
      const int i = first + thread / 4;
      const int64_t t = offset + (i >> shape_.log_lanes);
      const bool has_token = t < sequence_.length;
      const int at = thread % 4 * 4;
      feeds.decay.stage(round[i].decay + at, t, 1, has_token);
      feeds.update.stage(round[i].update + at, t, 0, has_token);
      feeds.erase.stage(round[i].erase + at, t, 0, has_token);
      if (backwards_) feeds.query.stage(round[i].query + at, t, 0, has_token);
    }
#pragma unroll 1
    for (int i = thread; i < shape_.round_values(); i += kThreads) {
      const int64_t t = offset + (i * 4 << shape_.log_lanes) / (kThreads * kColumns);
      const bool has_token = t < sequence_.length;
      ValueTerms& terms = values_of(round)[i];
      feeds.given.stage(terms.given, t, 0, has_token);
      feeds.beta.stage(terms.beta, t, 1, has_token);
      feeds.value_decay.stage(terms.decay, t, 1, has_token);
    }
  }

  // Branches in a token's step cost more than its arithmetic, so the usual shapes have none.
  template <bool kBackwards>
  __device__ __forceinline__ void steps(KeyTerms* round, int64_t offset, int tokens) {
    const int lanes = job_.values.decay.data == nullptr ? shape_.key_lanes : kAnyShape;
    if (lanes == 4) {
      steps<kBackwards, 4>(round, offset, tokens);
    } else if (lanes == 8) {
      steps<kBackwards, 8>(round, offset, tokens);
    } else {
      steps<kBackwards, kAnyShape>(round, offset, tokens);
    }
  }

  template <bool kBackwards, int kLanes>
  __device__ __forceinline__ void steps(KeyTerms* round, int64_t offset, int tokens) {
    const Plane& out = kBackwards ? job_.values.erase : job_.values.update;
    const bool stores = key_lane_ < kColumns && out.has(first_column_ + column_);
    float* results =
        stores ? out.at(first_ + offset, head_, first_column_ + column_ + key_lane_) : nullptr;
    const int runs = shape_.columns() / 4;
#pragma unroll(kLanes == kAnyShape ? 1 : 2)
    for (int i = 0; i < tokens; ++i) {
      const int t = kBackwards ? tokens - 1 - i : i;
      const KeyTerms& keys = round[t * shape_.key_lanes + key_lane_];
      const ValueTerms& values = values_of(round)[t * runs + column_ / 4];
      float sums[kColumns];
      if constexpr (kBackwards) {
        undo<kLanes>(keys, values, sums);
      } else {
        advance<kLanes>(keys, values, sums);
      }
      static_assert(kColumns == 2);
      if (stores) results[t * out.token_stride()] = key_lane_ == 0 ? sums[0] : sums[1];
    }
  }

  // `errors` gets write * v - A^T (erase * k).
  template <int kLanes>
  __device__ __forceinline__ void advance(const KeyTerms& keys, const ValueTerms& values,
                                          float (&errors)[kColumns]) {
    float given[kColumns];
    float update[kColumns];
    read_columns(values.given, given);
    read_columns(values.beta, update);
    decay<kLanes>(keys, values);
    multiply<kLanes>(keys.erase, errors);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      errors[j] = given[j] - errors[j];
      update[j] *= errors[j];
    }
    add_product(keys.update, update);
  }

  template <int kLanes>
  __device__ __forceinline__ void undo(const KeyTerms& keys, const ValueTerms& values,
                                       float (&grad_u)[kColumns]) {
    float given[kColumns];
    float update[kColumns];
    read_columns(values.given, given);
    read_columns(values.beta, update);
    add_product(keys.query, given);
    multiply<kLanes>(keys.update, grad_u);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) update[j] *= -grad_u[j];
    add_product(keys.erase, update);
    decay<kLanes>(keys, values);
  }

  __device__ __forceinline__ void read_columns(const float* run, float (&own)[kColumns]) const {
    cuda::Vector<float, kColumns>::load(run + column_ % 4).unpack(own);
  }

  // Calls `visit(key, column, x[key], element)` for each of the thread's elements.
  template <class Visit>
  __device__ __forceinline__ void for_each(const float* x, const Visit& visit) {
#pragma unroll
    for (int first = 0; first < kKeys; first += 4) {
      const Four run = Four::load(x + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < kColumns; ++j) visit(first + i, j, run[i], state_[first + i][j]);
      }
    }
  }

  template <int kLanes>
  __device__ __forceinline__ void decay(const KeyTerms& keys, const ValueTerms& values) {
    for_each(keys.decay, [](int, int, float factor, float& element) { element *= factor; });
    if (kLanes != kAnyShape) return;
    float factors[kColumns];
    read_columns(values.decay, factors);
    for_each(keys.decay, [&](int, int j, float, float& element) { element *= factors[j]; });
  }

  __device__ __forceinline__ void add_product(const float* x, const float (&y)[kColumns]) {
    for_each(x, [&](int, int j, float weight, float& element) { element += weight * y[j]; });
  }

  // sums = state^T x, over all keys.
  template <int kLanes>
  __device__ __forceinline__ void multiply(const float* x, float (&sums)[kColumns]) {
    float halves[2][kColumns] = {};  // Two chains of additions are shorter than one.
    for_each(x, [&](int i, int j, float weight, float& element) {
      halves[i % 2][j] += weight * element;
    });
#pragma unroll
    for (int j = 0; j < kColumns; ++j) sums[j] = halves[0][j] + halves[1][j];
    cuda::warp_sums<kLanes == kAnyShape ? 4 : kLanes>(sums);
    if (kLanes != kAnyShape) return;
    if (shape_.key_lanes > 4) cuda::warp_sums<2, 4>(sums);
    if (shape_.key_lanes > 8) cuda::warp_sums<2, 8>(sums);
    if (shape_.key_lanes > 16) cuda::warp_sums<2, 16>(sums);
  }

  // Calls `visit(offset in the pool, element)` for each element of the state that the problem has.
  template <class Visit>
  __device__ __forceinline__ void pair_with(const View<4>& pool, int64_t slot, const Visit& visit) {
    const int keys = static_cast<int>(job_.keys.size) - key_lane_ * kKeys;
    const int64_t columns = job_.values.size - first_column_ - column_;
    int64_t at = pool.offset(slot, head_.value, key_lane_ * kKeys, first_column_ + column_);
#pragma unroll
    for (int i = 0; i < kKeys; ++i, at += pool.stride[2]) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        if (i < keys && j < columns) visit(at + j * pool.stride[3], state_[i][j]);
      }
    }
  }

  const Job& job_;
  ScanShape shape_;
  int64_t n_;
  Sequence sequence_;
  int64_t first_;
  Head head_;
  int64_t first_column_;
  int key_lane_;
  int column_;  // The thread's first, in the block's slice.
  bool backwards_;
  float state_[kKeys][kColumns] = {};
};

DK_INLINE int64_t scan_tasks(const Job& job, ScanShape shape) {
  return job.p.forward.sequences.count * job.p.forward.value_heads * shape.slices(job.values.size) *
         2;
}

}  // namespace dk::delta_rule::backward::recurrent
