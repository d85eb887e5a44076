#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/dtype.h"

namespace dk {
namespace {

// Looks for counts x_i in [0, most_i] with sum(x_i * step_i) equal to a target.
class StepSearch {
 public:
  // Adds the byte steps that lead from a tensor's lowest byte to each of its other bytes.
  void add(const dk_tensor& tensor) {
    const int64_t element = size_of(tensor.dtype);
    add_step(1, element - 1);
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      if (tensor.shape[axis] == 1) continue;
      add_step(std::abs(tensor.strides[axis]) * element, tensor.shape[axis] - 1);
    }
  }

  // With the largest steps first, the smaller ones leave only a few counts to try at each level.
  // NOLINTNEXTLINE(misc-no-recursion): one level per axis.
  bool reaches(int64_t target, int level = 0) {
    if (level == count_) return target == 0;
    int64_t rest = 0;
    for (int i = level + 1; i < count_; ++i) rest += terms_[i].step * terms_[i].most;
    const auto [step, most] = terms_[level];
    for (int64_t x = std::min(most, target / step); x >= 0 && target - x * step <= rest; --x) {
      if (--budget_ < 0) return false;
      if (reaches(target - x * step, level + 1)) return true;
    }
    return false;
  }

 private:
  struct Term {
    int64_t step;
    int64_t most;
  };

  void add_step(int64_t step, int64_t most) {
    if (step == 0 || most == 0) return;
    int at = 0;
    while (at < count_ && terms_[at].step > step) ++at;
    if (at == count_ || terms_[at].step != step) {
      for (int i = count_++; i > at; --i) terms_[i] = terms_[i - 1];
      terms_[at] = {step, 0};
    }
    terms_[at].most += most;
  }

  std::array<Term, 2 * DK_MAX_DIMS + 1> terms_ = {};
  int count_ = 0;
  int budget_ = 4096;
};

uintptr_t first_address(const dk_tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data) + static_cast<uintptr_t>(tensor.byte_offset);
}

// The usual case, in one pass: the axes nest in the order that they are given in.
bool is_row_major(const dk_tensor& tensor) {
  int64_t reach = 0;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (tensor.strides[axis] <= reach) return false;
    reach += tensor.strides[axis] * (tensor.shape[axis] - 1);
  }
  return true;
}

bool nest_in_any_order(const dk_tensor& tensor) {
  for (int outer = 0; outer < tensor.ndim; ++outer) {
    if (tensor.shape[outer] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[outer]);
    int64_t reach = 0;
    for (int inner = 0; inner < tensor.ndim; ++inner) {
      if (inner == outer || tensor.shape[inner] == 1) continue;
      const int64_t step = std::abs(tensor.strides[inner]);
      if (step <= stride) reach += step * (tensor.shape[inner] - 1);
    }
    if (reach >= stride) return false;
  }
  return true;
}

}  // namespace

bool axes_nest(const dk_tensor& tensor) {
  return is_row_major(tensor) || nest_in_any_order(tensor);
}

bool same_view(const dk_tensor& a, const dk_tensor& b) {
  if (first_address(a) != first_address(b) || a.dtype != b.dtype || a.ndim != b.ndim) return false;
  for (int axis = 0; axis < a.ndim; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool share_memory(const Footprint& a, const Footprint& b) {
  if (a.end <= b.begin || b.end <= a.begin) return false;
  if (a.begin == b.begin) return true;
  // Walk up from the lowest byte of one and down from the highest of the other, to meet.
  StepSearch search;
  search.add(*a.tensor);
  search.add(*b.tensor);
  return search.reaches(static_cast<int64_t>(b.end - 1 - a.begin));
}

}  // namespace dk
