cmake_minimum_required(VERSION 3.25)
project(deltakern VERSION 0.1.0 LANGUAGES C CXX)

set(DELTAKERN_CUDA AUTO CACHE STRING
  "Build the CUDA back end: ON, OFF, AUTO if nvcc is found, or EMULATED on the CPU for tests")
option(DELTAKERN_TESTS "Build the C++ tests (needs GoogleTest)" OFF)
option(DELTAKERN_FUZZ "Add the targets of tests/fuzz" ${DELTAKERN_TESTS})
option(DELTAKERN_PYTHON "Build the Python extension (needs nanobind)" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)

# What every part of the library is compiled with.
add_library(deltakern_options INTERFACE)
target_include_directories(deltakern_options INTERFACE include src)
target_compile_options(deltakern_options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -fno-math-errno>)

# A new op is a new folder, so sources are found by their place in the tree.
file(GLOB host_sources CONFIGURE_DEPENDS
  src/abi/*.cpp src/core/*.cpp src/objects/*.cpp
  src/platform/*.cpp src/platform/cpu/*.cpp src/ops/*/*.cpp src/ops/*/cpu/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "\\.simd\\.cpp$")
if(DELTAKERN_TESTS)
  # The tests spend much of their time in these loops, which touch no caller's memory.
  set_source_files_properties(src/ops/delta_rule/matrix.cpp PROPERTIES
    COMPILE_OPTIONS "-O3;-fno-sanitize=all")
endif()

include(cmake/combine.cmake)
if(DELTAKERN_COMBINE_HOST)
  deltakern_combine(host_sources cpp)
endif()

add_library(deltakern STATIC ${host_sources})
add_library(deltakern::deltakern ALIAS deltakern)
target_include_directories(deltakern PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(deltakern PRIVATE
  $<BUILD_INTERFACE:deltakern_options> Threads::Threads ${CMAKE_DL_LIBS})

include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
include(cmake/webgpu.cmake)
if(PROJECT_IS_TOP_LEVEL AND NOT cuda_mode STREQUAL "EMULATED")
  include(cmake/package.cmake)
endif()

if(DELTAKERN_PYTHON)
  add_subdirectory(bindings/python)
endif()
if(DELTAKERN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(DELTAKERN_FUZZ)
  add_subdirectory(tests/fuzz EXCLUDE_FROM_ALL)
endif()
