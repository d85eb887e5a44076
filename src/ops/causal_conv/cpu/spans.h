// Tokens of all rows count as one line, which tasks share out in spans.
#pragma once

#include "ops/causal_conv/problem.h"

namespace dk::causal_conv::DK_ISA {

// The last span is open, for empty sequences at the very end.
DK_INLINE TokenRange span_of(const Sequences& sequences, int64_t index, int64_t size) {
  const int64_t tokens = sequences.batch * sequences.tokens;
  const int64_t end = (index + 1) * size;
  return {index * size, end < tokens ? end : tokens + 1};
}

// Calls `visit(n, its start on the line)` for each sequence that begins, runs or ends in the span.
template <class Visit>
DK_INLINE void for_each_sequence(const Sequences& sequences, TokenRange span, Visit visit) {
  const auto start = [&](int64_t n) {
    return sequences.cu_seqlens ? sequences.boundary(n) : n * sequences.tokens;
  };
  int64_t n = 0;
  for (int64_t high = sequences.count; n < high;) {
    const int64_t middle = (n + high) / 2;
    if (start(middle + 1) < span.begin) {
      n = middle + 1;
    } else {
      high = middle;
    }
  }
  for (; n < sequences.count && start(n) < span.end; ++n) visit(n, start(n));
}

// Whether memory is best read along the tokens of `view`.
DK_INLINE bool is_channel_first(const Problem& p, const View<3>& view) {
  const bool long_sequences = p.sequences.batch * p.sequences.tokens >= 16 * p.sequences.count;
  return long_sequences && view.stride[1] == 1 && view.stride[2] != 1;
}

}  // namespace dk::causal_conv::DK_ISA
