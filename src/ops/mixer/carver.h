// The workspace of the rows that run the mixer in several steps.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/mixer/problem.h"

namespace dk::mixer {

// Deals out a workspace.
class Carver {
 public:
  explicit Carver(uintptr_t base) : base_(base) {}

  // NOLINTNEXTLINE(performance-no-int-to-ptr): while planning, it is no real address.
  [[nodiscard]] void* next() const { return reinterpret_cast<void*>(base_ + used_); }
  [[nodiscard]] size_t used() const { return used_; }

  template <int kRank>
  View<kRank> dense(dk_dtype dtype, const int64_t (&shape)[kRank]) {
    View<kRank> view = {next(), dtype};
    int64_t size = 1;
    for (int axis = kRank; axis-- > 0; size *= shape[axis]) {
      view.stride[axis] = shape[axis] == 1 ? 0 : size;
    }
    used_ += round_up<size_t>(size * size_of(dtype), DK_WORKSPACE_ALIGNMENT);
    return view;
  }

 private:
  uintptr_t base_;
  size_t used_ = 0;
};

// The rule, with q, k and v in the convolution's dense output.
inline delta_rule::Problem rule_on(const Problem& p, const View<3>& mixed) {
  delta_rule::Problem rule = p.rule;
  int64_t first = 0;
  const auto next_heads = [&](int64_t heads, int64_t size) {
    char* data = static_cast<char*>(mixed.data) + first * size_of(mixed.dtype);
    first += heads * size;
    return View<4>{data,
                   mixed.dtype,
                   {mixed.stride[0], mixed.stride[1], heads == 1 ? 0 : size, size == 1 ? 0 : 1}};
  };
  rule.q = next_heads(rule.key_heads, rule.key_dim);
  rule.k = next_heads(rule.key_heads, rule.key_dim);
  rule.v = next_heads(rule.value_heads, rule.value_dim);
  return rule;
}

}  // namespace dk::mixer
