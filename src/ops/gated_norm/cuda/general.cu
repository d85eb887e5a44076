// The general CUDA norm: any size, strides and dtypes, a warp to a row.
#include <cstdint>

#include "ops/gated_norm/cuda/gate.cuh"
#include "ops/gated_norm/kernels.h"
#include "platform/cuda/launch.cuh"

namespace dk::gated_norm {
namespace {

constexpr int64_t kWarps = 4;

__global__ void __launch_bounds__(kWarps* cuda::kWarpSize)
    general_kernel(const __grid_constant__ Problem p) {
  const int64_t lane = threadIdx.x;
  for (int64_t index = blockIdx.x * kWarps + threadIdx.y; index < p.rows;
       index += gridDim.x * kWarps) {
    const RowIndex row = p.locate(index);
    float squares = 0;
    for (int64_t d = lane; d < p.channels; d += cuda::kWarpSize) {
      const auto sum = p.input<float>(row, d);
      squares += sum * sum;
    }
    const float inverse = rsqrtf(cuda::warp_sum(squares) / static_cast<float>(p.channels) +
                                 static_cast<float>(p.eps));
    for (int64_t d = lane; d < p.channels; d += cuda::kWarpSize) {
      const auto sum = p.input<float>(row, d);
      const float affine = sum * inverse * p.scale<float>(d) + p.offset<float>(d);
      const float gate = activate(p.gate, p.z.load<float>(row.offset(p.z, d)));
      p.y.store(row.offset(p.y, d), affine * gate);
      if (p.sum) p.sum.store(row.offset(p.sum, d), sum);
    }
  }
}

void run(const Problem& p, const Context& context) {
  const int64_t blocks = lesser(ceil_div(p.rows, kWarps), cuda::kMaxGridX);
  cuda::launch<general_kernel>(context, {blocks, {cuda::kWarpSize, kWarps}}, p);
}

}  // namespace

constinit const Kernel<Problem> kCudaGeneral = {
    .name = "cuda_general", .backend = Backend::kCuda, .general = true, .run = run};

}  // namespace dk::gated_norm
