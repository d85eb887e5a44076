// Decode's two passes over one head's state where it lies: reading it, and applying tokens to it.
// Only *.simd.cpp files may include this.
#pragma once

#include "ops/delta_rule/cpu/rows.h"
#include "platform/cpu/lookahead.h"

namespace dk::delta_rule::DK_ISA {

using namespace cpu::DK_ISA;  // NOLINT(google-build-using-namespace)

// Prefetches the next state. `rate` is 1 where two passes share that, 2 where one does it, or 0.
struct Pace {
  Lookahead ahead;
  int rate;

  template <int64_t kBytes>
  DK_INLINE void advance() {
    if (rate > 0) ahead.advance<kBytes>();
    if (rate > 1) ahead.advance<kBytes>();
  }
};

// One vector for the key, and one for the query.
struct Pair {
  float* key;
  float* query;
};

// `count` tokens, each S <- Diag(decay) S + key update^T, that lie `stride` floats apart.
struct Entries {
  const float* key;
  const float* decay;
  const float* update;
  int64_t stride;
  int64_t count;
};

// A state is a tile with dense rows of whole vectors. They are key channels if `kKeyMajor`.
template <class T, bool kKeyMajor>
struct Passes {
  // sums += S^T probes. For key-major rows each sum runs in the order of the panels' passes, for
  // the same bits.
  static void read(const cpu::Tile& state, Pair probes, Pair sums, Pace& pace) {
    if (fits_registers<8>(state)) return read_rows<8>(state, probes, sums, pace);
    if (fits_registers<4>(state)) return read_rows<4>(state, probes, sums, pace);
    read_blocks(state, probes, sums, pace);
  }

  // `to` may be `from`. This goes in the order of memory: backwards, or several rows at once, it
  // is slower.
  static void apply(const cpu::Tile& from, const cpu::Tile& to, const Entries& entries,
                    Pace& pace) {
    const bool one = entries.count == 1;
    if (one && fits_registers<8>(from)) return apply_rows<8>(from, to, entries, pace);
    if (one && fits_registers<4>(from)) return apply_rows<4>(from, to, entries, pace);
    apply_spans(from, to, entries, pace);
  }

 private:
  // Whether a row is kVectors long, and two such rows leave registers to spare.
  template <int kVectors>
  static DK_INLINE bool fits_registers(const cpu::Tile& state) {
    return kLanes == 16 && state.columns.size == kVectors * kLanes;
  }

  // This goes in the order of memory, which the processor foresees. So it prefetches only where no
  // second pass follows: on Zen 5, further streams slow its own.
  template <int kVectors>
  static void read_rows(cpu::Tile state, Pair probes, Pair sums, Pace& shared) {
    Pace pace = shared;
    const Pair along = kKeyMajor ? sums : probes;
    Floats x[kVectors];
    Floats y[kVectors];
    DK_UNROLL for (int i = 0; i < kVectors; ++i) {
      x[i] = load(along.key + i * kLanes);
      y[i] = load(along.query + i * kLanes);
    }
    for (int64_t row = 0; row < state.rows.size; ++row) {
      const T* elements = static_cast<const T*>(state.data) + row * state.rows.stride;
      Floats k = broadcast(kKeyMajor ? probes.key[row] : 0);
      Floats q = broadcast(kKeyMajor ? probes.query[row] : 0);
      DK_UNROLL for (int i = 0; i < kVectors; ++i) {
        accumulate(load(elements + i * kLanes), x[i], y[i], k, q);
      }
      if constexpr (!kKeyMajor) add_lanes(k, q, sums, row);
      if (pace.rate > 1) pace.advance<kVectors * kLanes * sizeof(T)>();
    }
    DK_UNROLL for (int i = 0; i < (kKeyMajor ? kVectors : 0); ++i) {
      store(sums.key + i * kLanes, x[i]);
      store(sums.query + i * kLanes, y[i]);
    }
    shared = pace;
  }

  // Several rows share each load of what goes along them.
  static void read_blocks(cpu::Tile state, Pair probes, Pair sums, Pace& shared) {
    constexpr int64_t kBytes = kRowsAtOnce * kLanes * sizeof(T);
    Pace pace = shared;
    const int64_t stride = state.rows.stride;
    for (int64_t row = 0; row < state.rows.size; row += kRowsAtOnce) {
      const T* first = static_cast<const T*>(state.data) + row * stride;
      const void* next_rows = address_at(first, kRowsAtOnce * stride * int64_t{sizeof(T)});
      Floats k[kRowsAtOnce];
      Floats q[kRowsAtOnce];
      DK_UNROLL for (int i = 0; i < kRowsAtOnce; ++i) {
        k[i] = broadcast(kKeyMajor ? probes.key[row + i] : 0);
        q[i] = broadcast(kKeyMajor ? probes.query[row + i] : 0);
      }
      const Pair along = kKeyMajor ? sums : probes;
      for (int64_t at = 0; at < state.columns.size; at += kLanes) {
        Floats x = load(along.key + at);
        Floats y = load(along.query + at);
        DK_UNROLL for (int i = 0; i < kRowsAtOnce; ++i) {
          accumulate(load(first + i * stride + at), x, y, k[i], q[i]);
        }
        if constexpr (kKeyMajor) {
          store(along.key + at, x);
          store(along.query + at, y);
        }
        // The processor does not foresee reads that hop between rows.
        DK_UNROLL for (int64_t i = 0; i < kBytes; i += kCacheLine) prefetch_near(next_rows, i);
        next_rows = address_at(next_rows, kBytes);
        pace.advance<kBytes>();
      }
      DK_UNROLL for (int i = 0; i < (kKeyMajor ? 0 : kRowsAtOnce); ++i) {
        add_lanes(k[i], q[i], sums, row + i);
      }
    }
    shared = pace;
  }

  // x and y go along the row, and k and q belong to it. One pair is probes, and the other sums.
  static DK_INLINE void accumulate(Floats element, Floats& x, Floats& y, Floats& k, Floats& q) {
    if constexpr (kKeyMajor) {
      x = multiply_add(k, element, x);
      y = multiply_add(q, element, y);
    } else {
      k = multiply_add(x, element, k);
      q = multiply_add(y, element, q);
    }
  }

  static DK_INLINE void add_lanes(Floats k, Floats q, Pair sums, int64_t row) {
    const Sums both = sum_lanes(k, q);
    sums.key[row] += both.first;
    sums.query[row] += both.second;
  }

  // For one token. Meanwhile it prefetches the first quarter of the next state.
  template <int kVectors>
  static void apply_rows(cpu::Tile from, cpu::Tile to, Entries token, Pace& shared) {
    Pace pace = shared;
    Floats along[kVectors];
    Floats decays[kVectors];
    DK_UNROLL for (int i = 0; i < kVectors; ++i) {
      along[i] = load((kKeyMajor ? token.update : token.key) + i * kLanes);
      decays[i] = kKeyMajor ? Floats{} : load(token.decay + i * kLanes);
    }
    for (int64_t row = 0; row < from.rows.size; ++row) {
      const T* before = static_cast<const T*>(from.data) + row * from.rows.stride;
      T* after = static_cast<T*>(to.data) + row * to.rows.stride;
      const Floats factor = broadcast((kKeyMajor ? token.key : token.update)[row]);
      const Floats row_decay = broadcast(kKeyMajor ? token.decay[row] : 0);
      DK_UNROLL for (int i = 0; i < kVectors; ++i) {
        const Floats kept = load(before + i * kLanes) * (kKeyMajor ? row_decay : decays[i]);
        store(after + i * kLanes, multiply_add(factor, along[i], kept));
      }
      if (pace.rate > 0) pace.ahead.advance_in_order<kVectors * kLanes * sizeof(T) / 4>();
    }
    shared = pace;
  }

  static void apply_spans(cpu::Tile from, cpu::Tile to, Entries entries, Pace& shared) {
    constexpr int kSpan = kLanes == 16 ? 4 : 8;
    Pace pace = shared;  // Local, to stay in registers.
    for (int64_t row = 0; row < from.rows.size; ++row) {
      const T* before = static_cast<const T*>(from.data) + row * from.rows.stride;
      T* after = static_cast<T*>(to.data) + row * to.rows.stride;
      int64_t at = 0;
      for (; at + kSpan * kLanes <= from.columns.size; at += kSpan * kLanes) {
        apply_span<kSpan>(before, after, entries, row, at);
        pace.advance<kSpan * kLanes * sizeof(T)>();
      }
      for (; at < from.columns.size; at += kLanes) {
        apply_span<1>(before, after, entries, row, at);
        pace.advance<kLanes * sizeof(T)>();
      }
    }
    shared = pace;
  }

  template <int kSpan>
  static DK_INLINE void apply_span(const T* before, T* after, const Entries& all, int64_t row,
                                   int64_t at) {
    Floats x[kSpan];
    DK_UNROLL for (int i = 0; i < kSpan; ++i) x[i] = load(before + at + i * kLanes);
    for (int64_t e = 0; e < all.count * all.stride; e += all.stride) {
      const Floats factor = broadcast((kKeyMajor ? all.key : all.update)[e + row]);
      const float* along = (kKeyMajor ? all.update : all.key) + e + at;
      DK_UNROLL for (int i = 0; i < kSpan; ++i) {
        const Floats decay =
            kKeyMajor ? broadcast(all.decay[e + row]) : load(all.decay + e + at + i * kLanes);
        x[i] = multiply_add(factor, load(along + i * kLanes), x[i] * decay);
      }
    }
    DK_UNROLL for (int i = 0; i < kSpan; ++i) store(after + at + i * kLanes, x[i]);
  }
};

// Calls `visit` with the Passes for a state.
template <class Visit>
DK_INLINE void with_passes(dk_dtype dtype, bool key_major, const Visit& visit) {
  const auto as = [&]<class T>(T /*element*/) {
    key_major ? visit(Passes<T, true>{}) : visit(Passes<T, false>{});
  };
  if (dtype == DK_FLOAT32) as(float{});
  if (dtype == DK_BFLOAT16) as(BFloat16{});
  if (dtype == DK_FLOAT16) as(Float16{});
}

}  // namespace dk::delta_rule::DK_ISA
