// The tensor cores' product of bytes. tests/emulator has a stand-in.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace dk::cuda {

// d (16x8) += a (16x32, unsigned) * b (32x8, signed). Laid out as for mma, with four to a word.
__device__ __forceinline__ void mma_bytes(int32_t (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                          uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace dk::cuda
