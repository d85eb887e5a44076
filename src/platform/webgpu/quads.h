// Chooses between a pipeline that moves vectors and the one that takes every tensor.
#pragma once

#include <cstdint>

#include "platform/webgpu/launch.h"
#include "platform/webgpu/software.h"

namespace dk::webgpu {

// Whether the view is present, and its rows of `length` are whole, aligned groups of four.
template <int kRank>
bool has_quads(const View<kRank>& view, int64_t length) {
  return view && length % 4 == 0 && view.has_aligned_rows(kRank - 1, 4 * size_of(view.dtype));
}

// Whether tensors of this dtype get a pipeline of their own. A software adapter takes seconds to
// build one, so there only bf16 does, which has the most to gain.
inline bool is_tuned(const Context& context, dk_dtype dtype) {
  return dtype == DK_BFLOAT16 || !is_software(context);
}

constexpr Access fixed_if(bool condition) { return condition ? Access::kFixed : Access::kAny; }

}  // namespace dk::webgpu
