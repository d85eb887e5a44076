# A cross build has no packaged GoogleTest for its target, so it compiles one from source.
set(DELTAKERN_GTEST_SOURCE "" CACHE PATH "Build GoogleTest from this source tree")
set(DELTAKERN_TEST_FILES "*_test.cpp" CACHE STRING "Patterns of the test files to build")
option(DELTAKERN_COMBINE_TESTS "Compile several test files at a time: quicker, once" OFF)

if(DELTAKERN_GTEST_SOURCE)
  set(gtest_root ${DELTAKERN_GTEST_SOURCE}/googletest)
  add_library(gtest STATIC ${gtest_root}/src/gtest-all.cc ${gtest_root}/src/gtest_main.cc)
  target_include_directories(gtest SYSTEM PUBLIC ${gtest_root}/include PRIVATE ${gtest_root})
  target_compile_options(gtest PRIVATE -O0)
  add_library(GTest::gtest_main ALIAS gtest)
else()
  # Distributions ship static archives, so the binary runs on a machine without GoogleTest.
  find_package(GTest REQUIRED)
endif()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
file(GLOB test_sources CONFIGURE_DEPENDS ${DELTAKERN_TEST_FILES})
# These convert every element of every case. Sanitizers are for the library, and would slow them
# several times.
set_source_files_properties(support/elements.cpp support/tensor.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-sanitize=all")
if(DELTAKERN_COMBINE_HOST OR DELTAKERN_COMBINE_TESTS)
  deltakern_combine(support_sources cpp)
endif()
if(DELTAKERN_COMBINE_TESTS)
  include(combine.cmake)
  deltakern_combine_tests(test_sources)
  set_property(SOURCE ${support_sources} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all)
endif()

add_executable(deltakern_tests ${support_sources} ${test_sources})
deltakern_add_simd_sources(deltakern_tests simd_probe.simd.cpp)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_FLAGS MATCHES "-fsanitize=address")
  target_sources(deltakern_tests PRIVATE asan_memmove.cpp)
  target_link_options(deltakern_tests PRIVATE LINKER:--wrap=memmove)
endif()
if(CMAKE_CROSSCOMPILING)
  target_compile_definitions(deltakern_tests PRIVATE DK_CROSS_COMPILED)
endif()
target_include_directories(deltakern_tests PRIVATE .)
target_link_libraries(deltakern_tests PRIVATE
  deltakern deltakern_options GTest::gtest_main Threads::Threads
  $<TARGET_NAME_IF_EXISTS:deltakern_cuda_runtime>)
# GoogleTest's macros are slow to optimise, and the time goes to the kernels anyway.
target_compile_options(deltakern_tests PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
set_target_properties(deltakern_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_test(NAME deltakern_tests COMMAND deltakern_tests)

# The header as a C compiler sees it.
add_executable(abi_c99 abi_c99.c)
target_link_libraries(abi_c99 PRIVATE deltakern)
target_compile_options(abi_c99 PRIVATE -Wall -Wextra -pedantic-errors)
set_target_properties(abi_c99 PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
add_test(NAME abi_c99 COMMAND abi_c99)

add_test(NAME cuda_architectures
  COMMAND ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/tests/package/architectures.cmake)
