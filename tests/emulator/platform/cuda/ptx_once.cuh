// Stands in for src/platform/cuda/ptx_once.cuh.
#pragma once

#include <cstdint>

#include "platform/cuda/ptx.cuh"
#include "platform/cuda/ptx_bulk.cuh"

namespace dk::cuda {

inline void load_bytes_once(void* to, const void* from, uint32_t bytes, Barrier& barrier) {
  load_bytes(to, from, bytes, barrier);
}

inline void copy_once_async(void* to, const void* from) { copy_async(to, from, true); }

template <int kWords>
void store_once(void* address, const uint32_t (&words)[kWords]) {
  store_words(address, words);
}

}  // namespace dk::cuda
