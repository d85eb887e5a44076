// The slots of a top-k call by a stable sort of its scores, which shares no code with the kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/block_index_case.h"

namespace dk::test {

inline Tensor indices_by_sorting(const BlockIndexCase& c, const Tensor& scores) {
  Tensor indices(c.index_dtype, {c.batch, c.tokens, c.top_k});
  for (int64_t i = 0; i < c.batch * c.tokens; ++i) {
    const int64_t row_offset = c.offsets.empty() ? 0 : c.offsets[i / c.tokens];
    const int64_t own = (c.offset + row_offset + i % c.tokens) / c.block_size;
    Integers order(row_offset < 0 ? 0 : std::min(c.strict ? own : own + 1, c.blocks));
    std::iota(order.begin(), order.end(), 0);
    const double* score = scores.values.data() + i * c.blocks;
    std::stable_sort(order.begin(), order.end(), [score](int64_t a, int64_t b) {
      return !std::isnan(score[b]) && (std::isnan(score[a]) || score[a] > score[b]);
    });
    if (c.strict && row_offset >= 0) order.insert(order.begin(), own);
    for (int64_t slot = 0; slot < c.top_k; ++slot) {
      const int64_t spare = c.fill_future ? slot : -1;
      indices.values[i * c.top_k + slot] =
          static_cast<double>(slot < std::ssize(order) ? order[slot] : spare);
    }
  }
  return indices;
}

}  // namespace dk::test
