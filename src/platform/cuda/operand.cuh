// Arguments that the host prepares for kernels whose time is the length of one thread's code.
#pragma once

#include <bit>
#include <cstdint>
#include <cstdlib>

#include "core/view.h"

namespace dk::cuda {

// A View with strides in bytes, all but the first in 32 bits: one instruction for each index.
template <int kRank>
struct Operand {
  static bool fits(const View<kRank>& view) {
    for (int axis = 1; axis < kRank; ++axis) {
      if (std::abs(view.stride[axis]) > INT32_MAX / size_of(view.dtype)) return false;
    }
    return true;
  }

  // Every element of an absent view is `filler`, so it can be read without a branch.
  Operand(const View<kRank>& view, void* filler)
      : data(static_cast<char*>(view ? view.data : filler)) {
    if (!view) return;
    outer = view.stride[0] * size_of(view.dtype);
    for (int axis = 1; axis < kRank; ++axis) {
      stride[axis] = static_cast<int32_t>(view.stride[axis] * size_of(view.dtype));
    }
  }

  // Omitted trailing indices are 0.
  template <class... Index>
  DK_INLINE char* at(int64_t first, Index... index) const {
    static_assert(sizeof...(Index) < kRank);
    [[maybe_unused]] int axis = 0;
    char* address = data + first * outer;
    ((address += int64_t{static_cast<int32_t>(index)} * stride[++axis]), ...);
    return address;
  }

  char* data;
  int64_t outer = 0;
  int32_t stride[kRank] = {};  // From axis 1 on
};

// Divides numbers below 2^31 with a multiplication.
class Divisor {
 public:
  // Any number above 2^31 acts as that, and 0 as 1.
  explicit Divisor(int64_t divisor)
      : value_(lesser<int64_t>(greater<int64_t>(divisor, 1), int64_t{1} << 31)),
        shift_(31 + std::bit_width(value_ - 1)),
        multiplier_((uint64_t{1} << shift_) / value_ + 1) {}

  [[nodiscard]] DK_INLINE uint32_t quotient(uint32_t n) const {
    return uint64_t{n} * multiplier_ >> shift_;
  }
  [[nodiscard]] DK_INLINE uint32_t remainder(uint32_t n) const { return n - quotient(n) * value_; }

 private:
  uint32_t value_;
  uint32_t shift_;
  uint32_t multiplier_;
};

}  // namespace dk::cuda
