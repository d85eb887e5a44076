// Accesses to data that passes through once, which L2 then gives up first. tests/emulator has a
// stand-in for each.
#pragma once

#include <cstdint>

#include "platform/cuda/ptx_mma.cuh"

namespace dk::cuda {

__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// load_bytes, from sm_90 on.
__device__ __forceinline__ void load_bytes_once(void* to, const void* from, uint32_t bytes,
                                                Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(&barrier)),
      "l"(evict_first())
      : "memory");
}

// copy_async, always of 16 bytes.
__device__ __forceinline__ void copy_once_async(void* to, const void* from) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "l"(evict_first())
      : "memory");
}

// store_words for 2 or 4 words.
template <int kWords>
__device__ __forceinline__ void store_once(void* address, const uint32_t (&words)[kWords]) {
  const size_t global = __cvta_generic_to_global(address);
  if constexpr (kWords == 4) {
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    static_assert(kWords == 2);
    asm volatile("st.global.cs.v2.u32 [%0], {%1, %2};" ::"l"(global), "r"(words[0]), "r"(words[1])
                 : "memory");
  }
}

}  // namespace dk::cuda
