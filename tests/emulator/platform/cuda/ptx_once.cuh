// Stands in for src/platform/cuda/ptx_once.cuh.
#pragma once

#include <cstdint>

#include "platform/cuda/ptx.cuh"
#include "platform/cuda/ptx_mma.cuh"

namespace dk::cuda {

inline void copy_once_async(void* to, const void* from) { copy_async(to, from, true); }

template <int kWords>
void store_once(void* address, const uint32_t (&words)[kWords]) {
  store_words(address, words);
}

}  // namespace dk::cuda
