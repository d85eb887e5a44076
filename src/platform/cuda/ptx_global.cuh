// Loads and stores of global memory, in forms that the compiler would not choose.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dk::cuda {

// `steps` times `stride` bytes on, in one instruction. Written in C++, this may take five.
template <class T>
__device__ __forceinline__ T* advance(T* pointer, int32_t steps, int32_t stride) {
  T* moved;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(moved) : "r"(steps), "r"(stride), "l"(pointer));
  return moved;
}

// Reads 32 bits if `wide`, else 16. There is no branch, so many such loads can be in flight.
__device__ __forceinline__ uint32_t load_bits(const void* address, bool wide) {
  uint32_t bits;
  asm volatile(
      "{ .reg .pred wide; setp.ne.u32 wide, %2, 0;\n"
      "  @wide ld.global.u32 %0, [%1];\n"
      "  @!wide ld.global.u16 %0, [%1]; }"
      : "=r"(bits)
      : "l"(__cvta_generic_to_global(address)), "r"(static_cast<uint32_t>(wide))
      : "memory");
  return bits;
}

// Loads of read-only memory with no branch, which leave L1 alone. Unless `valid`, the words keep
// their values.
__device__ __forceinline__ void load_if(bool valid, uint32_t& word, const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.L1::no_allocate.b32 %0, [%2]; }"
      : "+r"(word)
      : "r"(int{valid}), "l"(from));
}

template <int kWords>
__device__ __forceinline__ void load_if(bool valid, uint32_t (&words)[kWords], const void* from) {
  if constexpr (kWords == 2) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.L1::no_allocate.v2.b32 {%0, %1}, "
        "[%3]; }"
        : "+r"(words[0]), "+r"(words[1])
        : "r"(int{valid}), "l"(from));
  } else {
    static_assert(kWords == 4);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, "
        "%3}, [%5]; }"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
        : "r"(int{valid}), "l"(from));
  }
}

// Writes 1, 2 or 4 words in one access. Left to itself, the compiler may split the store.
template <int kWords>
__device__ __forceinline__ void store_words(void* address, const uint32_t (&words)[kWords]) {
  const size_t global = __cvta_generic_to_global(address);
  if constexpr (kWords == 4) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else if constexpr (kWords == 2) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(global), "r"(words[0]), "r"(words[1])
                 : "memory");
  } else {
    static_assert(kWords == 1);
    asm volatile("st.global.u32 [%0], %1;" ::"l"(global), "r"(words[0]) : "memory");
  }
}

// store_words for 2 or 4 words, which L2 then gives up first.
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

// A store to global memory with no branch, so that the loads before a run of these overlap.
__device__ __forceinline__ void store_if(bool valid, void* to, uint4 words) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          int{valid}),
      "l"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

__device__ __forceinline__ void store_if(bool valid, void* to, uint2 words) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
                   int{valid}),
               "l"(to), "r"(words.x), "r"(words.y));
}

// Only a hint, so it may come before wait_for_previous_grid().
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

}  // namespace dk::cuda
