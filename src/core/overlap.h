// Whether strided tensors share memory.
#pragma once

#include <cstdint>

#include "deltakern/base.h"

namespace dk {

// A non-empty tensor whose sizes cannot overflow, and the addresses [begin, end) it lies within.
struct Footprint {
  const char* name;
  const dk_tensor* tensor;
  uintptr_t begin;
  uintptr_t end;
};

// Whether each axis steps over all axes with smaller strides, so that no two elements coincide.
bool axes_nest(const dk_tensor& tensor);

// Whether each index gives the same element in both.
bool same_view(const dk_tensor& a, const dk_tensor& b);

// Whether a byte was found that both hold. Interleaved slices of one buffer share none. The search
// is exact for the layouts that slicing and transposing give, and gives up on contrived ones.
bool share_memory(const Footprint& a, const Footprint& b);

}  // namespace dk
