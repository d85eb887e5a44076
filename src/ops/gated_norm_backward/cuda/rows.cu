// The norm's gradients at the speed of memory, in one pass. reference.cpp has the formulas.
#include "ops/gated_norm/cuda/pieces.cuh"
#include "ops/gated_norm_backward/cuda/sums.h"
#include "ops/gated_norm_backward/kernels.h"

namespace dk::gated_norm::backward {
namespace {

template <class T>
struct GradientInputs {
  Inputs<T> forward;
  Piece<T> grad_y, grad_sum;

  __device__ __forceinline__ void load(const Problem& p, const Walk& walk) {
    forward.load(p.forward, walk);
    grad_y.load(p.grad_y, walk.offset(p.grad_y));
    if constexpr (kIsMixed<T>) grad_sum.load(p.grad_sum, walk.offset(p.grad_sum));
  }
};

// Adds up the pieces of the block's rows, and stores the D results. The whole block must call it.
__device__ __forceinline__ void store_block_sums(const float* piece, int lane_bits, int channels,
                                                 float* to) {
  auto* pieces = cuda::dynamic_shared<float>();
  cuda::Vector<float, kPiece>::pack(piece).store(pieces + threadIdx.x * kPiece);
  __syncthreads();
  for (int d = threadIdx.x; d < channels; d += blockDim.x) {
    float sum = 0;
    for (unsigned at = d; at < blockDim.x * kPiece; at += kPiece << lane_bits) sum += pieces[at];
    to[d] = sum;
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    rows_kernel(const __grid_constant__ Problem p, int lane_bits, float* partial) {
  // Mixed pieces are large enough to keep memory busy, and leave no registers for a second row.
  constexpr bool kLoadsAhead = !kIsMixed<T>;
  const gated_norm::Problem& f = p.forward;
  Walk walk(f, lane_bits);
  const float per_channel = 1.0F / static_cast<float>(f.channels);
  const auto eps = static_cast<float>(f.eps);
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  GradientInputs<T> inputs;
  if (kLoadsAhead && walk.active()) inputs.load(p, walk);
  const Affine affine(f, walk.channel());
  float grad_weight[kPiece] = {};
  float grad_bias[kPiece] = {};

  for (Walk next = walk; !walk.done(); walk = next) {
    next = walk.next();
    if constexpr (!kLoadsAhead) {
      inputs = {};
      if (walk.active()) inputs.load(p, walk);
    }
    float sum[kPiece];
    float grad_z[kPiece];       // z, then grad_y * gate'(z)
    float grad_affine[kPiece];  // grad_y, then grad_y * gate(z)
    inputs.forward.unpack(f, sum, grad_z);
    inputs.grad_y.unpack(p.grad_y.dtype, grad_affine);
    if (kLoadsAhead && next.active()) inputs.load(p, next);
    float totals[2] = {};
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const GateAndSlope gate = activate_with_slope(f.gate, grad_z[i]);
      grad_z[i] = grad_affine[i] * gate.slope;
      grad_affine[i] *= gate.value;
      totals[0] += sum[i] * sum[i];
      totals[1] += grad_affine[i] * affine.scale[i] * sum[i];
    }
    walk.sum_over_row(totals);
    if (!walk.active()) continue;

    const float inverse = rsqrtf(totals[0] * per_channel + eps);
    const float mean = totals[1] * inverse * per_channel;
    float grad_x[kPiece] = {};
    if constexpr (kIsMixed<T>) inputs.grad_sum.unpack(p.grad_sum.dtype, grad_x);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const float n = sum[i] * inverse;
      grad_x[i] += inverse * (grad_affine[i] * affine.scale[i] - n * mean);
      grad_z[i] *= n * affine.scale[i] + affine.offset[i];
      grad_weight[i] += grad_affine[i] * n;
      grad_bias[i] += grad_affine[i];
    }
    Piece<T>::store(p.grad_x, walk.offset(p.grad_x), grad_x);
    Piece<T>::store(p.grad_z, walk.offset(p.grad_z), grad_z);
    if constexpr (kIsMixed<T>) {
      Piece<T>::store(p.grad_residual, walk.offset(p.grad_residual), grad_x);
    }
  }

  const auto channels = static_cast<int>(f.channels);
  const int64_t first = blockIdx.x * f.channels * 2;
  if (p.grad_weight) store_block_sums(grad_weight, lane_bits, channels, partial + first);
  if (p.grad_bias) store_block_sums(grad_bias, lane_bits, channels, partial + first + channels);
}

// One wave of blocks, which leaves few partial sums.
Geometry geometry_of(const Problem& p, const Context& context) {
  return choose_geometry(p.forward, context, kMostThreads);
}

void run(const Problem& p, const Context& context) {
  const Geometry geometry = geometry_of(p, context);
  const cuda::LaunchShape shape = {.grid = geometry.blocks,
                                   .block = geometry.threads,
                                   .shared_bytes = geometry.threads * kPiece * size_of(DK_FLOAT32),
                                   .overlap = true};
  const auto start = [&]<class T>(T) {
    cuda::launch<rows_kernel<T>>(context, shape, p, geometry.lane_bits,
                                 static_cast<float*>(context.workspace));
  };
  const dk_dtype dtype = p.forward.x.dtype;
  if (dtype == DK_FLOAT32 || p.forward.z.dtype != dtype || p.grad_z.dtype != dtype ||
      p.forward.residual || p.grad_sum) {
    start(Mixed{});
  } else {
    dtype == DK_BFLOAT16 ? start(BFloat16{}) : start(Float16{});
  }
  add_partial_sums(p, context, geometry.blocks);
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  return supports_pieces(p.forward,
                         {&p.grad_y, &p.grad_sum, &p.grad_x, &p.grad_z, &p.grad_residual});
}

size_t workspace_bytes(const Problem& p, const Context& context) {
  return partial_sums_bytes(p, geometry_of(p, context).blocks);
}

}  // namespace

constinit const Kernel<Problem> kCudaRows = {.name = "cuda_rows",
                                             .backend = Backend::kCuda,
                                             .supports = supports,
                                             .workspace_bytes = workspace_bytes,
                                             .run = run};

}  // namespace dk::gated_norm::backward
