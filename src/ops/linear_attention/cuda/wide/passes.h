// The element-wise launches between the products. Within a chunk of C tokens, with D(a, b) the
// decay over its tokens [a, b), and L = 1 if the decay comes last:
//
//   mask[t][s] = scale D(s + 1 - L, t + 1 - L) for s <= t (s < t if strict), else 0
//   read[t]    = scale D(0, t + 1 - L)         write[s] = D(s + 1 - L, C)
//
//   O = (mask * Q K^T) V + read * Q S          S' = D(0, C) S + K^T (write * V)
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "ops/linear_attention/cuda/wide/product.h"

namespace dk::linear_attention::wide {

struct Decay {
  View<1> per_head;
  bool logarithmic = true;  // per_head is g, not the multiplier.
  // With g per token: [slot][head][chunk size + 1], log2 D(0, i).
  const double* levels = nullptr;
  int last = 0;  // L
};

// What every pass of a call shares.
struct Frame {
  Chunks chunks;
  Decay decay;
  int planes = 1;
  float scale = 1;
  bool strict = false;
};

enum class Weight : uint8_t { kNone, kRead, kWrite };

// A caller's tensor, of any dtype and strides.
struct Given {
  Given() = default;
  Given(const View<4>& view, int64_t channels)
      : view(view),
        channels(static_cast<int>(channels)),
        aligned(view && view.has_aligned_rows(3, 16) && channels % 8 == 0) {}

  DK_INLINE explicit operator bool() const { return static_cast<bool>(view); }

  View<4> view;
  int channels = 0;
  bool aligned = false;
};

void fill_levels(const Frame& frame, const View<3>& g, double* levels, const Context& context);

// Reports faulty sequences, and zeroes the packed tokens that belong to none.
struct Gaps {
  static constexpr int kMost = 4;
  Given outputs[kMost];
  int heads[kMost] = {};
};
void close_gaps(const Frame& frame, const Gaps& gaps, const Context& context);

// Makes an operand of a token tensor.
struct Staging {
  Given from;
  Weight weight;
  Matrix to;
};
void stage(const Frame& frame, const Staging& staging, const Context& context);

// Adds the parts of a product's output to the first, in a fixed order.
void add_parts(float* sums, int parts, int64_t part_elements, const Context& context);

struct Masking {
  Matrix scores;  // Q K^T, in float
  Matrix masked;  // Out
  // The rest is for the backward pass.
  Matrix grad_scores = {};  // dO V^T, in float
  Matrix grad_masked = {};  // Out
  bool symmetric = false;   // Add its transpose to grad_masked.
  // Out, optional: what each token adds to the decay's gradient. With the token in row i of the
  // squares, channel j <= i has its row of square (i, j), and j + 1 > i its column of (j, i).
  Matrix shares = {};
};
void mask(const Frame& frame, const Masking& masking, const Context& context);

// Carries a state through each sequence's chunks, or a state's gradient back.
struct Scan {
  bool reverse = false;
  int keys = 0;
  Given start;    // Optional, as are all.
  Given end;      // Out. It has the channels, even if it is absent.
  Matrix sums;    // What each chunk adds, in float. Without `end`, the last needs none.
  Matrix states;  // Out: the operand that each chunk starts from, if it is not zero.
  // Out: [slot][head][scan_blocks], the parts of the dot product of `states` and `others`.
  float* dots = nullptr;
  Matrix others;
  Ends without_others;
};
int64_t scan_blocks(int64_t keys, int64_t values);
void scan(const Frame& frame, const Scan& scan, const Context& context);

// out = within + weight * across, summed over the heads if `out` has one.
struct Joining {
  Matrix within;  // Float, as is `across`. Absent with `out`.
  Matrix across;  // Optional
  Ends without_across;
  Weight weight;
  Given out;
  bool sums_heads = false;
  // Out, optional: the weight's slope times the dot product of `across` and `partner`.
  Matrix shares = {};
  Given partner = {};
};
void join(const Frame& frame, const Joining& joining, const Context& context);

}  // namespace dk::linear_attention::wide
