# Runs CUDA kernels on the CPU. emulator.h says how.
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  message(FATAL_ERROR "The CUDA emulator needs an x86-64 host")
endif()

add_library(deltakern_cuda_runtime STATIC fiber.cpp runtime.cpp scheduler.cpp)
target_include_directories(deltakern_cuda_runtime PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(deltakern_cuda_runtime PUBLIC DK_CUDA_EMULATED)
target_compile_options(deltakern_cuda_runtime PRIVATE -Wall -Wextra -O2)
# Checking the scheduler's own accesses would take most of a sanitized run.
set_source_files_properties(scheduler.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
target_compile_options(deltakern_cuda_runtime INTERFACE -Wno-unknown-pragmas)  # For "#pragma unroll"
