# Adds the CUDA back end. Targets that call the CUDA runtime link deltakern_cuda_runtime, which
# exists whenever the back end is built and is either static cudart or the emulator.
set(DELTAKERN_CUDA_ARCHITECTURES "" CACHE STRING
  "Such as 90 or 80;90, native for this machine's cards, or all. Empty: native if it can, else all")
option(DELTAKERN_CUDA_HOPPER "Build the Hopper kernels even if 90 is not among those" OFF)
set(DELTAKERN_EMULATED_OPTIONS "" CACHE STRING "More compiler options for emulated kernels")

string(TOUPPER "${DELTAKERN_CUDA}" cuda_mode)
if(NOT cuda_mode)
  return()
endif()
if(NOT cuda_mode MATCHES "^(AUTO|EMULATED|ON|TRUE|YES|1)$")
  message(FATAL_ERROR "DELTAKERN_CUDA must be AUTO, ON, OFF or EMULATED, not ${DELTAKERN_CUDA}")
endif()

file(GLOB cuda_host_sources CONFIGURE_DEPENDS src/platform/cuda/*.cpp src/ops/*/cuda/*.cpp)
file(GLOB portable_kernels CONFIGURE_DEPENDS src/ops/*/cuda/*.cu)
file(GLOB sm90_kernels CONFIGURE_DEPENDS src/ops/*/cuda/sm90_*.cu)
list(FILTER portable_kernels EXCLUDE REGEX "/sm90_[^/]*$")
if(DELTAKERN_COMBINE_HOST)
  deltakern_combine(cuda_host_sources cuda.cpp)
endif()
if(DELTAKERN_COMBINE_CUDA)
  deltakern_combine(portable_kernels cu)
  deltakern_combine(sm90_kernels sm90.cu)
endif()

if(cuda_mode STREQUAL "EMULATED")
  add_subdirectory(tests/emulator)
  # The emulator's headers come first, so that they replace the headers of inline PTX.
  target_include_directories(deltakern_options BEFORE INTERFACE tests/emulator)
  target_compile_definitions(deltakern_options INTERFACE DK_WITH_CUDA DK_WITH_SM90)
  target_sources(deltakern PRIVATE ${cuda_host_sources} ${portable_kernels} ${sm90_kernels})
  # GCC leaves ASan's scope marks on the stack when it inlines into the emulator's unchecked
  # functions, and a later kernel trips over them.
  set(emulated_options -fno-strict-aliasing -fno-sanitize-address-use-after-scope
    # ASan finds these faults too, and checking for them twice costs a third of the time.
    -fno-sanitize=null,pointer-overflow,object-size ${DELTAKERN_EMULATED_OPTIONS})
  set_source_files_properties(${portable_kernels} ${sm90_kernels} PROPERTIES
    LANGUAGE CXX COMPILE_OPTIONS "${emulated_options}")
  target_link_libraries(deltakern PRIVATE $<BUILD_INTERFACE:deltakern_cuda_runtime>)
  return()
endif()

# Sets `result` to why nvcc cannot build the back end, or to nothing.
function(deltakern_find_nvcc result)
  if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}" CACHE FILEPATH "CUDA compiler" FORCE)
  endif()
  find_program(CMAKE_CUDA_COMPILER nvcc
    HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    set(${result} "nvcc was not found" PARENT_SCOPE)
    return()
  endif()
  if(CMAKE_CUDA_HOST_COMPILER)
    set(host -ccbin ${CMAKE_CUDA_HOST_COMPILER})
  endif()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} ${host} -std=c++20 -x cu -E /dev/null
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE complaint)
  if(failed)
    set(${result} "${CMAKE_CUDA_COMPILER} cannot compile C++20: ${complaint}" PARENT_SCOPE)
  else()
    set(${result} "" PARENT_SCOPE)
  endif()
endfunction()

deltakern_find_nvcc(cuda_obstacle)
if(cuda_obstacle AND cuda_mode STREQUAL "AUTO")
  message(STATUS "deltakern: building without CUDA, as ${cuda_obstacle}")
  return()
elseif(cuda_obstacle)
  message(FATAL_ERROR "DELTAKERN_CUDA is ON, but ${cuda_obstacle}")
endif()

enable_language(CUDA)
find_package(CUDAToolkit 12.0 REQUIRED)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake learnt this in 3.25.2.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE listing)
string(REGEX MATCHALL "[0-9]+" known "${listing}")
deltakern_choose_architectures(cuda_architectures "${DELTAKERN_CUDA_ARCHITECTURES}" "${known}")
message(STATUS "deltakern: building CUDA kernels for ${cuda_architectures}")
deltakern_gencode(gencode "${cuda_architectures}")

add_library(deltakern_cuda_runtime INTERFACE)
target_link_libraries(deltakern_cuda_runtime INTERFACE CUDA::cudart_static)

target_compile_definitions(deltakern_options INTERFACE DK_WITH_CUDA)
target_compile_options(deltakern_options INTERFACE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>)
if(CUDAToolkit_VERSION_MAJOR GREATER_EQUAL 13)  # Drivers of CUDA 12 may not read this format.
  target_compile_options(deltakern_options INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size>)
endif()
target_sources(deltakern PRIVATE ${cuda_host_sources} ${portable_kernels})
set_source_files_properties(${portable_kernels} PROPERTIES COMPILE_OPTIONS "${gencode}")
if(90 IN_LIST cuda_architectures OR DELTAKERN_CUDA_HOPPER)
  target_compile_definitions(deltakern_options INTERFACE DK_WITH_SM90)
  target_sources(deltakern PRIVATE ${sm90_kernels})
  set_source_files_properties(${sm90_kernels} PROPERTIES
    COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
endif()
# The target is older than the language, so it missed a launcher from the environment.
set_target_properties(deltakern PROPERTIES CUDA_COMPILER_LAUNCHER "${CMAKE_CUDA_COMPILER_LAUNCHER}"
  CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
target_link_libraries(deltakern PRIVATE CUDA::cudart_static)
