// The prefill kernel on Hopper's wgmma and TMA.
#include "ops/affine_matmul/cuda/gemm.cuh"
#include "ops/affine_matmul/kernels.h"
#include "platform/cuda/hopper.h"
#include "platform/cuda/sm90_tiles.cuh"

namespace dk::affine_matmul {
namespace {

cuda::BoxedTensor boxed(const View<2>& matrix, int64_t rows, int64_t columns) {
  return {
      {matrix.data, matrix.dtype, {0, matrix.stride[0], 0, 1}}, {1, rows, 1, columns}, gemm::kSide};
}

struct Hopper : cuda::WarpgroupMma {
  static constexpr int kStages = 3;
  static constexpr bool kPreparesFirst = false;  // Its products run in the background.

  cuda::TensorMap x;
  cuda::TensorMap weights;  // If they are dense.

  static Hopper make(const Problem& p) {
    Hopper maps = {};
    maps.x = cuda::make_tensor_map(boxed(p.x, p.tokens, p.depth));
    if (p.bits == 0) maps.weights = cuda::make_tensor_map(boxed(p.weight, p.rows, p.depth));
    return maps;
  }

  static __device__ __forceinline__ void initialize(cuda::Barrier* arrived) {
    if (threadIdx.x < kStages) arrived[threadIdx.x].init(1);
    cuda::fence_async_proxy();
    __syncthreads();
  }

  __device__ __forceinline__ void start_copies(const Problem& p, const gemm::Job& job, int column,
                                               gemm::Stage<BFloat16>& stage,
                                               cuda::Barrier& arrived) const {
    if (threadIdx.x != 0) return;
    cuda::arrive_expecting(arrived, p.bits == 0 ? sizeof(stage) : sizeof(stage.x));
    cuda::load_box(&stage.x, x, {0, static_cast<int>(job.first_token), 0, column}, arrived);
    if (p.bits != 0) return;
    cuda::load_box(&stage.weights, weights, {0, static_cast<int>(job.first_row), 0, column},
                   arrived);
  }

  static __device__ __forceinline__ void wait_for_copies(cuda::Barrier& arrived, uint32_t parity) {
    arrived.wait(parity);
  }
};

Verdict supports(const Problem& p, const Context& context) {
  if (p.x.dtype != DK_BFLOAT16) return declines("x is not bf16");
  if (const Verdict shared = gemm::supports(p, context); shared.kind != Verdict::kAccepts)
    return shared;
  if (!boxed(p.x, p.tokens, p.depth).is_addressable() ||
      (p.bits == 0 && !boxed(p.weight, p.rows, p.depth).is_addressable())) {
    return declines("TMA needs positive strides");
  }
  return accepts();
}

}  // namespace

constinit const Kernel<Problem> kCudaHopperGemm = {.name = "cuda_hopper_gemm",
                                                   .backend = Backend::kCuda,
                                                   .unavailable = cuda::needs_hopper,
                                                   .supports = supports,
                                                   .workspace_bytes = gemm::workspace_bytes,
                                                   .run = gemm::run<BFloat16, Hopper>};

}  // namespace dk::affine_matmul
