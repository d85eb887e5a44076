// Gives a launch what positions.wgsl needs.
#pragma once

#include <cstdint>

#include "core/positions.h"
#include "platform/webgpu/launch.h"
#include "platform/webgpu/words.h"

namespace dk::webgpu {

inline void add_positions(Launch& launch, const Positions& positions, int64_t batch) {
  launch.param("offset_low", positions.offset & INT32_MAX)
      .param("offset_high", positions.offset >> 31)
      .param("size_low", positions.block_size & INT32_MAX)
      .param("size_high", positions.block_size >> 31)
      .param("offset_words", words_in(positions.offsets))
      .input("offsets", as_words(positions.offsets), {batch, words_in(positions.offsets)});
}

}  // namespace dk::webgpu
