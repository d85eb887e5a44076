#include "platform/cpu/isa.h"

#ifdef __x86_64__
#include <cpuid.h>

namespace dk::cpu {
namespace {

// The builtin also checks that the system saves the wide registers. Older Clangs lack its "f16c".
bool detect_avx2() {
  __builtin_cpu_init();
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

bool detect_avx512() {
  return detect_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

}  // namespace

const char* avx512_missing(dk_device /*device*/) {
  static const bool present = detect_avx512();
  return present ? nullptr : "this processor lacks AVX-512 F, BW, DQ or VL";
}

const char* avx2_missing(dk_device /*device*/) {
  static const bool present = detect_avx2();
  return present ? nullptr : "this processor lacks AVX2, FMA or F16C";
}

}  // namespace dk::cpu
#endif
