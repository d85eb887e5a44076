// The wide kernels' last step: the decay's gradient from the shares that other passes left.
#pragma once

#include "ops/linear_attention/cuda/wide/passes.h"

namespace dk::linear_attention::wide {

struct DecayShares {
  Matrix within;      // Masking::shares
  Matrix reads = {};  // Joining::shares. Optional, as are the next two.
  Matrix writes = {};
  const float* dots = nullptr;  // Scan::dots
  int64_t dots_each = 0;
  // Out, one of the two: [batch, token, head], or each chunk's share as [slot, head].
  View<3> per_token = {};
  View<2> per_chunk = {};
};

void gather_shares(const Frame& frame, const DecayShares& shares, const Context& context);

// Adds up DecayShares::per_chunk, in float.
void add_chunks(const Frame& frame, const View<2>& per_chunk, const View<1>& per_head,
                const Context& context);

}  // namespace dk::linear_attention::wide
