// The inner loops of the GEMV: a few rows of W against one token, with vectors along K.
#pragma once

#include "ops/affine_matmul/cpu/steps.h"

namespace dk::affine_matmul::DK_ISA {

// Rows share each load of x, and give the processor independent sums.
inline constexpr int kDotRows = 4;

struct Operands {
  const void* rows[kDotRows];
  int64_t length;  // The elements or words in a row.
  int64_t ahead;   // Bytes from a row to the one to prefetch.
  const float* x;  // Zero past its end, up to a whole step.

  // For codes only.
  const void* scales[kDotRows];
  const void* biases[kDotRows];
  bool groups_are_bfloat16;  // Else float
  int64_t groups;            // In each of those rows: at least kLanes
  int64_t padded_groups;     // To whole vectors
  int group_shift;
  float* factors;  // Scratch for two rows of groups and one more vector
};

using Dot = void (*)(const Operands& operands, float* sums);

// Prefetches codes in the order of memory, as rows usually follow each other. A Xeon reads a third
// faster from four pages at a time. Zen 3 is bound by instructions, and those of that order cost it
// a tenth.
class CodeStream {
 public:
  DK_INLINE CodeStream(const void* row, int64_t ahead) : row_(row), ahead_(ahead) {
    if (!kByPages) return;
    // Has a later page's address translated, and starts the hardware's own prefetcher there.
    const uintptr_t page = (reinterpret_cast<uintptr_t>(row) + 4 * kBlock) / kPage * kPage;
    prefetch(nullptr, static_cast<int64_t>(page));
    prefetch(nullptr, static_cast<int64_t>(page + kCacheLine));
  }

  // For the step that leaves `done` bytes behind, and takes a vector from each of two rows.
  DK_INLINE void step(int64_t done) const {
    DK_UNROLL for (int64_t at = 0; at < 2 * int64_t{sizeof(Words)}; at += kCacheLine) {
      if constexpr (kByPages) {
        const uintptr_t next = reinterpret_cast<uintptr_t>(row_) + done + at + 2 * kBlock;
        const uintptr_t line = next % kBlock / kCacheLine;
        const uintptr_t offset = line % kPages * kPage + line / kPages * kCacheLine;
        prefetch(nullptr, static_cast<int64_t>(next / kBlock * kBlock + offset));
      } else {
        prefetch(row_, ahead_ + done + at);
      }
    }
  }

 private:
  static constexpr bool kByPages = kLanes == 16;
  static constexpr uintptr_t kPage = 4096;
  static constexpr uintptr_t kPages = 4;
  static constexpr uintptr_t kBlock = kPages * kPage;

  const void* row_;
  int64_t ahead_;
};

DK_INLINE void store_pair(Sums pair, float* to) {
  to[0] = pair.first;
  to[1] = pair.second;
}

template <class T>
void dot_elements(const Operands& operands, float* sums) {
  const Operands o = operands;  // Local, so that it stays in registers.
  const int64_t whole = o.length / kLanes * kLanes;
  Floats totals[kDotRows] = {};
  for (int64_t k = 0; k < whole; k += kLanes) {
    const Floats x = load(o.x + k);
    DK_UNROLL for (int i = 0; i < kDotRows; ++i) {
      const T* weights = static_cast<const T*>(o.rows[i]) + k;
      prefetch(weights, o.ahead);
      totals[i] = multiply_add(load(weights), x, totals[i]);
    }
  }
  if (whole < o.length) {
    DK_UNROLL for (int i = 0; i < kDotRows; ++i) {
      const Floats weights = load_first(static_cast<const T*>(o.rows[i]) + whole, o.length - whole);
      totals[i] = multiply_add(weights, load(o.x + whole), totals[i]);
    }
  }
  DK_UNROLL for (int i = 0; i < kDotRows; i += 2)
      store_pair(sum_lanes(totals[i], totals[i + 1]), sums + i);
}

// Codes of 4 or 8 bits, multiplied by one of the methods in steps.h.
//
// A weight is taken as scale * (code - kMiddle) + (bias + kMiddle * scale). Uncentred, the two
// terms would nearly cancel.
template <class Steps>
struct Codes {
  static constexpr int kPerWord = Steps::kPerWord;
  static constexpr int64_t kPerStep = kPerWord * kLanes;

  // Arranged, x is the sum of each group in whole vectors, then likewise its unit, and then the
  // vectors of each step. `from` is zero past its end, up to a whole step.
  static void arrange(const Problem& p, const float* __restrict from, float* __restrict to) {
    const int64_t group_size = int64_t{1} << p.group_shift;
    const int64_t padded_groups = round_up(p.groups(), kLanes);
    float* units = to + padded_groups;
    for (int64_t group = 0; group < padded_groups; ++group) {
      const int64_t size = group < p.groups() ? group_size : 0;
      const float* x = from + group * size;
      Floats sum = {};
      for (int64_t k = 0; k < size; k += kLanes) sum += load(x + k);
      to[group] = sum_lanes(sum, sum).first;
      units[group] = Steps::unit(x, size);
    }
    to += 2 * padded_groups;
    for (int64_t k = 0; k < p.depth; k += kPerStep, to += Steps::kVectors * kLanes) {
      Floats x[kPerWord];
      DK_UNROLL for (int j = 0; j < kPerWord; ++j) x[j] = load(from + k + j * kLanes);
      DK_UNROLL for (int way = 1; way < kPerWord; way *= 2) unzip(x, EachLane{});
      Steps::arrange(x, permute(load(units + (k >> p.group_shift)), lane_groups(p.group_shift)),
                     to);
    }
  }

  // kOneGroup: no step reaches into a second group.
  template <bool kOneGroup>
  static void dot(const Operands& operands, float* sums) {
    for (int i = 0; i < kDotRows; i += 2) store_pair(dot_pair<kOneGroup>(operands, i), sums + i);
  }

 private:
  // Moves the even elements of all the vectors before the odd ones.
  template <int... kLane>
  static DK_INLINE void unzip(Floats (&x)[kPerWord],
                              std::integer_sequence<int, kLane...> /*lanes*/) {
    Floats moved[kPerWord];
    DK_UNROLL for (int i = 0; i < kPerWord / 2; ++i) {
      moved[i] = shuffle<2 * kLane...>(x[2 * i], x[2 * i + 1]);
      moved[kPerWord / 2 + i] = shuffle<(2 * kLane + 1)...>(x[2 * i], x[2 * i + 1]);
    }
    DK_UNROLL for (int i = 0; i < kPerWord; ++i) x[i] = moved[i];
  }

  // Each lane's group, counted from the step's first.
  static DK_INLINE Ints lane_groups(int group_shift) {
    return lane_numbers() * kPerWord >> group_shift;
  }

  // Adds the second term of two rows' weights, and leaves scale * unit in `factors`.
  template <class T>
  static DK_INLINE void add_middles(const Operands& o, int first, Floats (&totals)[2]) {
    const int64_t padded = o.padded_groups;
    const auto add = [&](int64_t group, Floats sums) __attribute__((always_inline)) {
      const Floats units = load(o.x + padded + group);
      DK_UNROLL for (int i = 0; i < 2; ++i) {
        const Floats scale = load(static_cast<const T*>(o.scales[first + i]) + group);
        const Floats bias = load(static_cast<const T*>(o.biases[first + i]) + group);
        const Floats middle = multiply_add(scale, broadcast(Steps::kMiddle), bias);
        totals[i] = multiply_add(middle, sums, totals[i]);
        store(o.factors + i * padded + group, scale * units);
      }
    };
    const int64_t last = o.groups - kLanes;
    for (int64_t group = 0; group <= last; group += kLanes) add(group, load(o.x + group));
    if (o.groups == padded) return;
    // The last vector overlaps the one before.
    DK_UNROLL for (int i = 1; i <= 2; ++i) store(o.factors + i * padded - kLanes, Floats{});
    const auto repeated = static_cast<int32_t>(padded - o.groups);
    add(last, lane_numbers() < repeated ? Floats{} : load(o.x + last));
  }

  // Two rows at a time ran faster than one or four, on Zen 3.
  template <bool kOneGroup>
  static DK_INLINE Sums dot_pair(const Operands& o, int first) {
    Floats totals[2] = {};
    o.groups_are_bfloat16 ? add_middles<BFloat16>(o, first, totals)
                          : add_middles<float>(o, first, totals);

    const Ints lane_group = lane_groups(o.group_shift);
    const float* factors[] = {o.factors, o.factors + o.padded_groups};
    const float* x = o.x + 2 * o.padded_groups;
    const int word_shift = o.group_shift - (kPerWord == 8 ? 3 : 2);
    const auto step = [&](int64_t word, const Words(&words)[2]) __attribute__((always_inline)) {
      Floats products[2];
      Steps::multiply(words, x, products);
      DK_UNROLL for (int i = 0; i < 2; ++i) {
        const float* from = factors[i] + (word >> word_shift);
        const Floats factor = kOneGroup ? broadcast(*from) : permute(load(from), lane_group);
        totals[i] = multiply_add(factor, products[i], totals[i]);
      }
      x += Steps::kVectors * kLanes;
    };

    const uint32_t* rows[] = {static_cast<const uint32_t*>(o.rows[first]),
                              static_cast<const uint32_t*>(o.rows[first + 1])};
    const CodeStream stream(rows[0], o.ahead);
    const int64_t whole = o.length / kLanes * kLanes;
    _Pragma("GCC unroll 2") for (int64_t word = 0; word < whole; word += kLanes) {
      stream.step(2 * word * 4);
      step(word, {load_once<Words>(rows[0] + word), load_once<Words>(rows[1] + word)});
    }
    if (!kOneGroup && whole < o.length) {
      Words words[2] = {};
      for (int i = 0; i < 2; ++i)
        memcpy(&words[i], rows[i] + whole, (o.length - whole) * sizeof(uint32_t));
      step(whole, words);
    }
    return sum_lanes(totals[0], totals[1]);
  }
};

}  // namespace dk::affine_matmul::DK_ISA
