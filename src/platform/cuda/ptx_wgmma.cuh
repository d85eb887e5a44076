// A warpgroup's instructions on sm_90a: its products, their stores, and register hand-over.
#pragma once

#include <cstdint>

#include "platform/cuda/ptx.cuh"

namespace dk::cuda {

// The inverse of load_matrices<false>.
__device__ __forceinline__ void store_matrices(void* row, const uint32_t (&m)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
      : "memory");
}

// The inverse of load_matrices<true>.
__device__ __forceinline__ void store_matrices_transposed(void* row, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// A whole warpgroup gives registers back, or waits to get more.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Orders earlier writes of registers before the wgmma that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a register's computation or use across this point.
__device__ __forceinline__ void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }

__device__ __forceinline__ void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// The accumulators' operands, and their places in an instruction.
#define DK_D4(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define DK_D16(i) DK_D4(i), DK_D4((i) + 1), DK_D4((i) + 2), DK_D4((i) + 3)
#define DK_D64(i) DK_D16(i), DK_D16((i) + 4), DK_D16((i) + 8), DK_D16((i) + 12)
#define DK_FIRST_32                                                       \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15," \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define DK_FIRST_64                                                                   \
  DK_FIRST_32                                                                         \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47," \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// d (64xN) = a (64x16, in registers) * b (16xN, in shared memory) + (kAccumulate ? d : 0), in bf16.
// b's rows in memory run along the 16, or along N if kTransposeB.
template <bool kTransposeB, int kEighths>
__device__ __forceinline__ void wgmma(float (&d)[kEighths][4], const uint32_t (&a)[4], uint64_t b,
                                      bool accumulate) {
#define DK_INPUTS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}), "n"(int{kTransposeB})
  if constexpr (kEighths == 2) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %13, 0;"
        "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7},"
        "{%8, %9, %10, %11}, %12, p, 1, 1, %14; }"
        : DK_D4(0), DK_D4(1)
        : DK_INPUTS);
  } else if constexpr (kEighths == 4) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %21, 0;"
        "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7,"
        "%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, p, 1, 1, %22; }"
        : DK_D16(0)
        : DK_INPUTS);
  } else if constexpr (kEighths == 8) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %37, 0;"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" DK_FIRST_32
        "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38; }"
        : DK_D16(0), DK_D16(4)
        : DK_INPUTS);
  } else {
    static_assert(kEighths == 16);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %69, 0;"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" DK_FIRST_64
        "}, {%64, %65, %66, %67}, %68, p, 1, 1, %70; }"
        : DK_D64(0)
        : DK_INPUTS);
  }
#undef DK_INPUTS
}

// d (64xN) = a (64x16) * b (16xN) + (accumulate ? d : 0), in bf16. a and b are descriptors. Each
// one's rows in memory run along the 16, or along its other side if it is transposed.
template <bool kTransposeA, bool kTransposeB, int kEighths>
__device__ __forceinline__ void wgmma_shared(float (&d)[kEighths][4], uint64_t a, uint64_t b,
                                             bool accumulate) {
#define DK_INPUTS "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{kTransposeA}), "n"(int{kTransposeB})
  if constexpr (kEighths == 8) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %34, 0;"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" DK_FIRST_32
        "}, %32, %33, p, 1, 1, %35, %36; }"
        : DK_D16(0), DK_D16(4)
        : DK_INPUTS);
  } else if constexpr (kEighths == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %66, 0;"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" DK_FIRST_64
        "}, %64, %65, p, 1, 1, %67, %68; }"
        : DK_D64(0)
        : DK_INPUTS);
  } else {
    static_assert(kEighths == 32);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %130, 0;"
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" DK_FIRST_64
        ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79,"
        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95,"
        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110,"
        "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124,"
        "%125, %126, %127}, %128, %129, p, 1, 1, %131, %132; }"
        : DK_D64(0), DK_D64(16)
        : DK_INPUTS);
  }
#undef DK_INPUTS
}

#undef DK_FIRST_64
#undef DK_FIRST_32
#undef DK_D64
#undef DK_D16
#undef DK_D4

}  // namespace dk::cuda
