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
  const float* scales;  // [row][group], with rows padded by zeros to `group_stride`
  const float* biases;
  int64_t group_stride;
  int group_shift;
};

using Dot = void (*)(const Operands& operands, float* sums);

// Rows usually follow each other, and memory is faster in one stream than in one for each row.
template <int64_t kBytes>
DK_INLINE void prefetch_in_order(const void* base, int64_t from) {
  DK_UNROLL for (int64_t at = 0; at < kBytes; at += kCacheLine) prefetch(base, from + at);
}

// On x86, GCC would load the vector again in each instruction that uses it.
DK_INLINE Floats load_once(const float* from) {
  Floats x = load(from);
#if defined(DK_ISA_AVX512) || defined(DK_ISA_AVX2)
  asm("" : "+v"(x));
#endif
  return x;
}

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

// Codes of 4 or 8 bits, at three instructions a vector: mask, convert, multiply-add. A step takes a
// vector of words, and each code stays in its word's lane and at its place in the word. It is x
// that is reordered, and divided by that place's power of two.
//
// A weight is taken as scale * (code - kMiddle) + (bias + kMiddle * scale). Uncentred, the two
// terms would nearly cancel.
template <int kBits>
struct Codes {
  static constexpr int kPerWord = kWordBits / kBits;
  static constexpr int64_t kPerStep = kPerWord * kLanes;
  static constexpr float kMiddle = 1 << (kBits - 1);

  // Arranged, x is the sum of each group in whole vectors, and then for each step its elements and
  // -kMiddle times each lane's sum. `from` is zero past its end, up to a whole step.
  static void arrange(const Problem& p, const float* __restrict from, float* __restrict to) {
    const int64_t group_size = int64_t{1} << p.group_shift;
    for (int64_t group = 0; group < round_up(p.groups(), kLanes); group += 2) {
      Floats sums[2] = {};
      for (int64_t i = 0; i < 2 && group + i < p.groups(); ++i) {
        for (int64_t k = 0; k < group_size; k += kLanes)
          sums[i] += load(from + (group + i) * group_size + k);
      }
      store_pair(sum_lanes(sums[0], sums[1]), to + group);
    }
    to += round_up(p.groups(), kLanes);
    for (int64_t k = 0; k < p.depth; k += kPerStep, from += kPerStep, to += kPerStep + kLanes) {
      Floats sum = {};
      DK_UNROLL for (int j = 0; j < kPerWord; ++j) {
        Floats x;
        DK_UNROLL for (int lane = 0; lane < kLanes; ++lane) x[lane] = from[lane * kPerWord + j];
        sum += x;
        store(to + j * kLanes, is_last(j) ? x : x / static_cast<float>(1U << j * kBits));
      }
      store(to + kPerStep, sum * -kMiddle);
    }
  }

  // kOneGroup: no step reaches into a second group.
  template <bool kOneGroup>
  static void dot(const Operands& operands, float* sums) {
    for (int i = 0; i < kDotRows; i += 2) store_pair(dot_pair<kOneGroup>(operands, i), sums + i);
  }

 private:
  // Two rows of two sums each ran a third faster than four rows of one, on Zen 3.
  template <bool kOneGroup>
  static DK_INLINE Sums dot_pair(const Operands& o, int first) {
    Ints lane_group;
    DK_UNROLL for (int lane = 0; lane < kLanes; ++lane) lane_group[lane] = lane * kPerWord;
    lane_group >>= o.group_shift;
    const float* scales[] = {o.scales + first * o.group_stride,
                             o.scales + (first + 1) * o.group_stride};
    Floats totals[2] = {};
    for (int64_t group = 0; group < o.group_stride; group += kLanes) {
      DK_UNROLL for (int i = 0; i < 2; ++i) {
        const Floats bias = load(o.biases + (first + i) * o.group_stride + group);
        const Floats middle = multiply_add(load(scales[i] + group), broadcast(kMiddle), bias);
        totals[i] = multiply_add(middle, load(o.x + group), totals[i]);
      }
    }

    const float* x = o.x + o.group_stride;
    const int word_shift = o.group_shift - (kBits == 4 ? 3 : 2);
    const auto step = [&](int64_t word, const Words(&words)[2]) __attribute__((always_inline)) {
      const Floats start = load_once(x + kPerStep);
      Floats partial[2][2] = {{start}, {start}};
      DK_UNROLL for (int j = 0; j < kPerWord; ++j) {
        const Floats factor = load_once(x + j * kLanes);
        DK_UNROLL for (int i = 0; i < 2; ++i) {
          const Floats code = to_floats(field(words[i], j));
          partial[i][j % 2] =
              j == 1 ? code * factor : multiply_add(code, factor, partial[i][j % 2]);
        }
      }
      DK_UNROLL for (int i = 0; i < 2; ++i) {
        const float* from = scales[i] + (word >> word_shift);
        const Floats scale = kOneGroup ? broadcast(*from) : permute(load(from), lane_group);
        totals[i] = multiply_add(scale, partial[i][0] + partial[i][1], totals[i]);
      }
      x += kPerStep + kLanes;
    };

    const uint32_t* rows[] = {static_cast<const uint32_t*>(o.rows[first]),
                              static_cast<const uint32_t*>(o.rows[first + 1])};
    const int64_t ahead = o.ahead;
    const int64_t whole = o.length / kLanes * kLanes;
    for (int64_t word = 0; word < whole; word += kLanes) {
      prefetch_in_order<2 * sizeof(Words)>(rows[0], ahead + 2 * word * 4);
      step(word, {load_bits<Words>(rows[0] + word), load_bits<Words>(rows[1] + word)});
    }
    if (!kOneGroup && whole < o.length) {
      Words words[2] = {};
      for (int i = 0; i < 2; ++i)
        memcpy(&words[i], rows[i] + whole, (o.length - whole) * sizeof(uint32_t));
      step(whole, words);
    }
    return sum_lanes(totals[0], totals[1]);
  }

  // The last code would be taken for a sign, so it alone is shifted down.
  static constexpr bool is_last(int j) { return j == kPerWord - 1; }

  static DK_INLINE Words field(Words words, int j) {
    return is_last(j) ? words >> j * kBits : words & ((1U << kBits) - 1) << j * kBits;
  }
};

}  // namespace dk::affine_matmul::DK_ISA
