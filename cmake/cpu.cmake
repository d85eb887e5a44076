# Compiles each *.simd.cpp once per instruction set. The list must match DK_FOR_EACH_ISA in
# src/platform/cpu/isa.h.
option(DELTAKERN_CPU_LANES16
  "Add cpu_lanes16: AVX-512's vector width in portable code, for tests" ${DELTAKERN_TESTS})
option(DELTAKERN_CPU_AVX512 "On x86-64, build the AVX-512 kernels" ON)
set(DELTAKERN_CPU_OPTIMIZATION -O2 CACHE STRING "For the SIMD kernels, in every build type")

set(deltakern_isas baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND deltakern_isas avx2)
  if(DELTAKERN_CPU_AVX512)
    list(APPEND deltakern_isas avx512)
  else()
    target_compile_definitions(deltakern_options INTERFACE DK_WITHOUT_AVX512)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND deltakern_isas neon)
endif()
if(DELTAKERN_CPU_LANES16)
  list(APPEND deltakern_isas lanes16)
  target_compile_definitions(deltakern_options INTERFACE DK_HAS_LANES16)
endif()

set(deltakern_flags_avx2 -mavx2 -mfma -mf16c)
set(deltakern_flags_avx512 ${deltakern_flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(deltakern_flags_lanes16 -Wno-psabi -O1)  # Its speed does not matter, and it compiles slowly.

# Adds a copy of the sources to `target` for each instruction set, as `<target>_<isa>`.
function(deltakern_add_simd_sources target)
  foreach(isa IN LISTS deltakern_isas)
    string(TOUPPER ${isa} upper)
    add_library(${target}_${isa} OBJECT ${ARGN})
    target_link_libraries(${target}_${isa} PRIVATE deltakern_options)
    target_compile_definitions(${target}_${isa} PRIVATE DK_ISA=${isa} DK_ISA_${upper})
    # Optimised in every build type: at -O0 even an implicit constructor becomes a weak symbol,
    # which the linker may hand to baseline code. check_simd_symbols.cmake proves there is none.
    # Without contraction, every path through a kernel rounds as it is written.
    target_compile_options(${target}_${isa} PRIVATE
      ${DELTAKERN_CPU_OPTIMIZATION} -ffp-contract=off ${deltakern_flags_${isa}})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${isa}>)
  endforeach()
endfunction()

file(GLOB simd_sources CONFIGURE_DEPENDS src/platform/cpu/*.simd.cpp src/ops/*/cpu/*.simd.cpp)
if(DELTAKERN_COMBINE_HOST)
  deltakern_combine(simd_sources simd.cpp)
endif()
deltakern_add_simd_sources(deltakern ${simd_sources})

if(DELTAKERN_TESTS)
  enable_testing()
  foreach(isa IN LISTS deltakern_isas)
    if(isa STREQUAL "lanes16")  # It uses no instruction that baseline code may not.
      continue()
    endif()
    add_test(NAME simd_symbols.${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
      "-DOBJECTS=$<TARGET_OBJECTS:deltakern_${isa}>"
      -P ${CMAKE_CURRENT_LIST_DIR}/check_simd_symbols.cmake)
  endforeach()
endif()
