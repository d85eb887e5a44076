// The gated norm at the speed of memory. Each thread loads its next row while it works on this one.
#include "ops/gated_norm/cuda/pieces.cuh"
#include "ops/gated_norm/kernels.h"

namespace dk::gated_norm {
namespace {

// Pieces of 16-bit elements leave registers for twice the threads.
template <class T>
constexpr int kResidentBlocks = sizeof(T) == 2 ? 2 : 1;

template <class T>
__global__ void __launch_bounds__(kMostThreads, kResidentBlocks<T>)
    rows_kernel(const __grid_constant__ Problem p, int lane_bits) {
  Walk walk(p, lane_bits);
  const float per_channel = 1.0F / static_cast<float>(p.channels);
  const auto eps = static_cast<float>(p.eps);
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  Inputs<T> inputs;
  if (walk.active()) inputs.load(p, walk);
  const Affine affine(p, walk.channel());

  for (Walk next = walk; !walk.done(); walk = next) {
    next = walk.next();
    float sum[kPiece];
    float values[kPiece];
    inputs.unpack(p, sum, values);
    if (next.active()) inputs.load(p, next);
    float squares[1] = {};
#pragma unroll
    for (const float value : sum) squares[0] += value * value;
    walk.sum_over_row(squares);
    if (!walk.active()) continue;
    affine.apply(p.gate, sum, rsqrtf(squares[0] * per_channel + eps), values);
    Piece<T>::store(p.y, walk.offset(p.y), values);
    if constexpr (kIsMixed<T>) Piece<T>::store(p.sum, walk.offset(p.sum), sum);
  }
}

void run(const Problem& p, const Context& context) {
  const auto start = [&]<class T>(T) {
    // As measured on an H100: one wave of blocks is best for 16 bits, and several for wider rows.
    const Geometry geometry = choose_geometry(p, context, kIsMixed<T> ? 4096 : 1024);
    cuda::launch<rows_kernel<T>>(
        context, {.grid = geometry.blocks, .block = geometry.threads, .overlap = true}, p,
        geometry.lane_bits);
  };
  if (p.x.dtype == DK_FLOAT32 || p.z.dtype != p.x.dtype || p.residual || p.sum) {
    start(Mixed{});
  } else {
    p.x.dtype == DK_BFLOAT16 ? start(BFloat16{}) : start(Float16{});
  }
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  return supports_pieces(p, {&p.y, &p.sum});
}

}  // namespace

constinit const Kernel<Problem> kCudaRows = {
    .name = "cuda_rows", .backend = Backend::kCuda, .supports = supports, .run = run};

}  // namespace dk::gated_norm
