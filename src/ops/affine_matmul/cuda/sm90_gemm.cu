// The prefill kernel on Hopper's wgmma.
#include "ops/affine_matmul/cuda/gemm.cuh"
#include "ops/affine_matmul/kernels.h"
#include "platform/cuda/hopper.h"
#include "platform/cuda/sm90_tiles.cuh"

namespace dk::affine_matmul {
namespace {

struct HopperMma : cuda::WarpgroupMma {
  static constexpr bool kPreparesFirst = false;  // Its products run in the background.
  static __device__ __forceinline__ void publish() { cuda::fence_async_proxy(); }
};

Verdict supports(const Problem& p, const Context& context) {
  return p.x.dtype == DK_BFLOAT16 ? gemm::supports(p, context) : declines("x is not bf16");
}

}  // namespace

constinit const Kernel<Problem> kCudaHopperGemm = {.name = "cuda_hopper_gemm",
                                                   .backend = Backend::kCuda,
                                                   .unavailable = cuda::needs_hopper,
                                                   .supports = supports,
                                                   .workspace_bytes = gemm::workspace_bytes,
                                                   .run = gemm::run<BFloat16, HopperMma>};

}  // namespace dk::affine_matmul
