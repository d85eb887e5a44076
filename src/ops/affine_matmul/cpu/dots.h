// The inner loops of the GEMV: a few rows of W against one token, with vectors along K.
#pragma once

#include "ops/affine_matmul/cpu/products.h"

namespace dk::affine_matmul::DK_ISA {

// Rows share each load of x, and give the processor independent sums.
inline constexpr int kDotRows = 4;

struct Operands {
  const void* rows[kDotRows];
  int64_t length;  // The elements or words in a row.
  int64_t ahead;   // Bytes from a row to the one to prefetch.
  const float* x;  // Zero past its end, up to a whole step.

  // For codes only.
  const float* scales;  // [row][group], with rows `group_stride` apart
  const float* biases;
  int64_t group_stride;
  int group_shift;
};

using Dot = void (*)(const Operands& operands, float* sums);

DK_INLINE void store_sums(const Floats (&totals)[kDotRows], float* sums) {
  DK_UNROLL for (int i = 0; i < kDotRows; i += 2) {
    const Sums pair = sum_lanes(totals[i], totals[i + 1]);
    sums[i] = pair.first;
    sums[i + 1] = pair.second;
  }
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
  store_sums(totals, sums);
}

// Codes of 4 or 8 bits, at three instructions a vector: mask, convert, multiply-add. A step takes a
// vector of words, and each code stays in its word's lane and at its place in the word. It is x
// that is reordered, and divided by that place's power of two.
template <int kBits>
struct Codes {
  static constexpr int kPerWord = kWordBits / kBits;
  static constexpr int64_t kPerStep = kPerWord * kLanes;
  static constexpr int64_t kFloatsPerStep = kPerStep + kLanes;  // x, then each lane's sum of it.

  // `from` is zero past its end, up to a whole step.
  static void arrange(const float* __restrict from, int64_t depth, float* __restrict to) {
    for (int64_t k = 0; k < depth; k += kPerStep, from += kPerStep, to += kFloatsPerStep) {
      Floats sum = {};
      DK_UNROLL for (int j = 0; j < kPerWord; ++j) {
        Floats x;
        DK_UNROLL for (int lane = 0; lane < kLanes; ++lane) x[lane] = from[lane * kPerWord + j];
        sum += x;
        store(to + j * kLanes, is_last(j) ? x : x / static_cast<float>(1U << j * kBits));
      }
      store(to + kPerStep, sum);
    }
  }

  // kOneGroup: no step reaches into a second group.
  template <bool kOneGroup>
  static void dot(const Operands& operands, float* sums) {
    const Operands o = operands;
    Ints lane_group;
    DK_UNROLL for (int lane = 0; lane < kLanes; ++lane) lane_group[lane] = lane * kPerWord;
    lane_group >>= o.group_shift;
    Floats totals[kDotRows] = {};
    const float* x = o.x;
    const auto step = [&](int64_t word, const Words(&words)[kDotRows])
        __attribute__((always_inline)) {
      Floats partial[kDotRows];
      DK_UNROLL for (int j = 0; j < kPerWord; ++j) {
        const Floats factor = load(x + j * kLanes);
        DK_UNROLL for (int i = 0; i < kDotRows; ++i) {
          const Floats code = to_floats(field(words[i], j));
          partial[i] = j == 0 ? code * factor : multiply_add(code, factor, partial[i]);
        }
      }
      // The bias cancels most of the scaled sum, so adding it now keeps the totals small.
      DK_UNROLL for (int i = 0; i < kDotRows; ++i) {
        const int64_t group = i * o.group_stride + (word * kPerWord >> o.group_shift);
        const auto by_lane = [&](const float* from) __attribute__((always_inline)) {
          return kOneGroup ? broadcast(from[group]) : permute(load(from + group), lane_group);
        };
        totals[i] = multiply_add(by_lane(o.biases), load(x + kPerStep), totals[i]);
        totals[i] = multiply_add(by_lane(o.scales), partial[i], totals[i]);
      }
      x += kFloatsPerStep;
    };

    const int64_t whole = o.length / kLanes * kLanes;
    for (int64_t word = 0; word < whole; word += kLanes) {
      Words words[kDotRows];
      DK_UNROLL for (int i = 0; i < kDotRows; ++i) {
        const uint32_t* from = static_cast<const uint32_t*>(o.rows[i]) + word;
        prefetch(from, o.ahead);
        words[i] = load_bits<Words>(from);
      }
      step(word, words);
    }
    if (!kOneGroup && whole < o.length) {
      Words words[kDotRows] = {};
      for (int i = 0; i < kDotRows; ++i) {
        memcpy(&words[i], static_cast<const uint32_t*>(operands.rows[i]) + whole,
               (o.length - whole) * sizeof(uint32_t));
      }
      step(whole, words);
    }
    store_sums(totals, sums);
  }

 private:
  // The last code would be taken for a sign, so it alone is shifted down.
  static constexpr bool is_last(int j) { return j == kPerWord - 1; }

  static DK_INLINE Words field(Words words, int j) {
    return is_last(j) ? words >> j * kBits : words & ((1U << kBits) - 1) << j * kBits;
  }
};

}  // namespace dk::affine_matmul::DK_ISA
