// Stands in for src/platform/cuda/ptx_global.cuh.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

namespace dk::cuda {

template <class T>
T* advance(T* pointer, int32_t steps, int32_t stride) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the result may lie outside any array.
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + int64_t{steps} * stride);
}

inline uint32_t load_bits(const void* address, bool wide) {
  return wide ? *static_cast<const uint32_t*>(address) : *static_cast<const uint16_t*>(address);
}

template <class Words>
void load_if(bool valid, Words& words, const void* from) {
  if (!valid) return;
  if (reinterpret_cast<uintptr_t>(from) % sizeof(Words) != 0) emulator::trap("a misaligned load");
  std::memcpy(&words, from, sizeof(Words));
}

template <int kWords>
void store_words(void* address, const uint32_t (&words)[kWords]) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(words) != 0) emulator::trap("misaligned store");
  std::memcpy(address, words, sizeof(words));
}

template <int kWords>
void store_once(void* address, const uint32_t (&words)[kWords]) {
  store_words(address, words);
}

template <class Words>
void store_if(bool valid, void* to, Words words) {
  if (valid) *static_cast<Words*>(to) = words;
}

// Reads, so that AddressSanitizer checks the address.
inline void prefetch_to_l2(const void* address) {
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(address);
}

}  // namespace dk::cuda
