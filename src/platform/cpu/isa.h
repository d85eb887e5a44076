// The instruction sets that *.simd.cpp files are compiled for, each in a namespace of its name.
#pragma once

#include "core/kernel.h"

#if defined(__x86_64__) && defined(DK_WITHOUT_AVX512)
#define DK_FOR_EACH_NATIVE_ISA(X) X(avx2)
#elif defined(__x86_64__)
#define DK_FOR_EACH_NATIVE_ISA(X) X(avx512) X(avx2)
#elif defined(__aarch64__)
#define DK_FOR_EACH_NATIVE_ISA(X) X(neon)
#else
#define DK_FOR_EACH_NATIVE_ISA(X)
#endif
// Best first. lanes16 follows baseline, so it runs only when asked for by name.
#ifdef DK_HAS_LANES16
#define DK_FOR_EACH_ISA(X) DK_FOR_EACH_NATIVE_ISA(X) X(baseline) X(lanes16)
#else
#define DK_FOR_EACH_ISA(X) DK_FOR_EACH_NATIVE_ISA(X) X(baseline)
#endif

// In an op's namespace: a kernel made of its `simd_supports` and its *.simd.cpp's two functions.
#define DK_DECLARE_SIMD_KERNEL(isa)                                                  \
  namespace isa {                                                                    \
  size_t workspace_bytes(const Problem& p, const Context& context);                  \
  void run(const Problem& p, const Context& context);                                \
  inline constexpr Kernel<Problem> kKernel = {.name = "cpu_" #isa,                   \
                                              .backend = Backend::kCpu,              \
                                              .unavailable = dk::cpu::isa##_missing, \
                                              .supports = simd_supports,             \
                                              .workspace_bytes = workspace_bytes,    \
                                              .run = run};                           \
  }

// In an op's table: the rows of those kernels, then that of the general one.
#define DK_SIMD_ROW(isa) &row<isa::kKernel>,
#define DK_CPU_ROWS(general) DK_FOR_EACH_ISA(DK_SIMD_ROW) & row<general>

namespace dk::cpu {

// Why this processor cannot run the instruction set, or nullptr if it can.
const char* avx512_missing(dk_device device);
const char* avx2_missing(dk_device device);
inline const char* neon_missing(dk_device /*device*/) { return nullptr; }
inline const char* baseline_missing(dk_device /*device*/) { return nullptr; }
inline const char* lanes16_missing(dk_device /*device*/) { return nullptr; }

}  // namespace dk::cpu
