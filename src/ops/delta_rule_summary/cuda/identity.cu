#include "ops/delta_rule_summary/cuda/identity.h"
#include "platform/cuda/launch.cuh"

namespace dk::delta_rule::summary {
namespace {

constexpr int kThreads = 128;

// A block writes a row.
__global__ void __launch_bounds__(kThreads) identity_kernel(float* matrix, int64_t size) {
  const int64_t row = blockIdx.x;
  for (int64_t column = threadIdx.x; column < size; column += kThreads) {
    matrix[row * size + column] = column == row ? 1.0F : 0.0F;
  }
}

}  // namespace

void launch_identity(float* matrix, int64_t size, const Context& context) {
  cuda::launch<identity_kernel>(context, {size, kThreads}, matrix, size);
}

}  // namespace dk::delta_rule::summary
