// The CUDA runtime, real or emulated, for the tests that call it. Needs DK_WITH_CUDA.
#pragma once

#ifdef DK_WITH_CUDA
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace dk::test {

inline void check_cuda(cudaError_t error, const char* what) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(error));
  }
}

}  // namespace dk::test

#define DK_TEST_CUDA(call) ::dk::test::check_cuda(call, #call)
#endif
