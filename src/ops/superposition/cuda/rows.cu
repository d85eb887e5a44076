// The superposition and its gradients on CUDA, in pieces of 16 bytes, or of one element of any
// dtype and stride in the general kernels.
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "ops/superposition/kernels.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/math.cuh"
#include "platform/cuda/vector.cuh"

namespace dk::superposition {
namespace {

constexpr int64_t kThreads = 256;

template <class T>
struct Piece {
  static constexpr int kSize = cuda::kVectorSize<T>;
  cuda::Vector<T> vector;

  __device__ __forceinline__ void load(const View<4>& view, RowIndex row, int64_t piece) {
    vector = cuda::Vector<T>::load(static_cast<T*>(view.data) + row.offset(view) + piece * kSize);
  }
  __device__ __forceinline__ float operator[](int i) const { return vector[i]; }

  static __device__ __forceinline__ void store(const View<4>& view, RowIndex row, int64_t piece,
                                               const float* values) {
    cuda::Vector<T>::pack(values).store_global(static_cast<T*>(view.data) + row.offset(view) +
                                               piece * kSize);
  }
};

struct AnyElement {};

template <>
struct Piece<AnyElement> {
  static constexpr int kSize = 1;
  float value;

  __device__ __forceinline__ void load(const View<4>& view, RowIndex row, int64_t piece) {
    value = view.load<float>(row.offset(view, piece));
  }
  __device__ __forceinline__ float operator[](int /*i*/) const { return value; }

  static __device__ __forceinline__ void store(const View<4>& view, RowIndex row, int64_t piece,
                                               const float* values) {
    view.store(row.offset(view, piece), values[0]);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ Problem p) {
  constexpr int kSize = Piece<T>::kSize;
  const int64_t pieces = p.channels / kSize;
  const int64_t index = blockIdx.x * kThreads + threadIdx.x;
  const RowIndex row = p.locate(index / pieces);
  const int64_t piece = index % pieces;
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  if (row.batch >= p.batch) return;
  Piece<T> streams[kStreams];
#pragma unroll
  for (int s = 0; s < kStreams; ++s) streams[s].load(p.streams[s], row, piece);
  float w[kStreams];
  p.load_weights(row, w);
  float sums[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    sums[i] = fmaf(w[2], streams[2][i], fmaf(w[1], streams[1][i], w[0] * streams[0][i]));
  }
  Piece<T>::store(p.output, row, piece, sums);
}

// 2^lane_bits lanes share the pieces of a group's rows.
template <class T>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ backward::Problem p, int lane_bits) {
  constexpr int kSize = Piece<T>::kSize;
  const Problem& f = p.forward;
  const int lanes = 1 << lane_bits;
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  const RowIndex first = p.first_row((blockIdx.x * kThreads + threadIdx.x) >> lane_bits);
  const bool active = first.batch < f.batch;
  const int64_t pieces = f.channels / kSize;
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  float w[kStreams] = {};
  if (active) f.load_weights(first, w);
  float dots[kStreams] = {};
#pragma unroll 1
  for (int64_t item = lane; active && item < p.group_heads() * pieces; item += lanes) {
    const RowIndex row = {first.batch, first.head + item / pieces, first.token};
    const int64_t piece = item % pieces;
    Piece<T> grad;
    Piece<T> streams[kStreams] = {};
    grad.load(p.grad_output, row, piece);
#pragma unroll
    for (int s = 0; s < kStreams; ++s) {
      if (p.grad_gates) streams[s].load(f.streams[s], row, piece);
    }
#pragma unroll
    for (int s = 0; s < kStreams; ++s) {
      float grads[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        dots[s] = fmaf(grad[i], streams[s][i], dots[s]);
        grads[i] = w[s] * grad[i];
      }
      if (p.grad_streams[s]) Piece<T>::store(p.grad_streams[s], row, piece, grads);
    }
  }
  if (!p.grad_gates) return;
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (float& dot : dots) dot += __shfl_xor_sync(cuda::kAllLanes, dot, distance);
  }
  if (active && lane == 0) p.store_grad_gates(first, w, dots);
}

cuda::LaunchShape shape_for(int64_t threads) {
  return {.grid = ceil_div(threads, kThreads), .block = kThreads, .overlap = true};
}

template <class T>
void start(Problem p, const Context& context) {
  // Attention often leaves its heads side by side. The threads follow the memory.
  if (p.streams[0].stride[1] < p.streams[0].stride[2]) {
    std::swap(p.heads, p.tokens);
    for (View<4>* view : {&p.streams[0], &p.streams[1], &p.streams[2], &p.gates, &p.output}) {
      std::swap(view->stride[1], view->stride[2]);
    }
  }
  cuda::launch<forward_kernel<T>>(context, shape_for(p.rows() * p.channels / Piece<T>::kSize), p);
}

template <class T>
void start(const backward::Problem& p, const Context& context) {
  const int64_t items = p.group_heads() * p.forward.channels / Piece<T>::kSize;
  // With two pieces to a lane, the work on the gates costs less than the memory.
  int lane_bits = 0;
  while (lane_bits < 5 && (lane_bits < 3 ? 1 : 2) << lane_bits < items) ++lane_bits;
  cuda::launch<backward_kernel<T>>(context, shape_for(p.groups() << lane_bits), p, lane_bits);
}

// The general kernels are not much slower, so the fall to them is silent.
Verdict supports_pieces(const Problem& p, std::initializer_list<const View<4>*> others) {
  const auto aligned = [](const View<4>& view) { return !view || view.has_aligned_rows(3, 16); };
  bool fits = p.channels * size_of(p.streams[0].dtype) % 16 == 0;
  for (const View<4>& view : p.streams) fits = fits && aligned(view);
  for (const View<4>* view : others) fits = fits && aligned(*view);
  return fits ? accepts() : declines("some rows are not dense multiples of 16 bytes");
}

}  // namespace

constinit const Kernel<Problem> kCudaRows = {
    .name = "cuda_rows",
    .backend = Backend::kCuda,
    .supports = [](const Problem& p, const Context&) { return supports_pieces(p, {&p.output}); },
    .run =
        [](const Problem& p, const Context& context) {
          cuda::with_element_type(p.output.dtype, [&]<class T>(T) { start<T>(p, context); });
        }};

constinit const Kernel<Problem> kCudaGeneral = {
    .name = "cuda_general",
    .backend = Backend::kCuda,
    .general = true,
    .run = [](const Problem& p, const Context& context) { start<AnyElement>(p, context); }};

namespace backward {

constinit const Kernel<Problem> kCudaRows = {
    .name = "cuda_rows",
    .backend = Backend::kCuda,
    .supports =
        [](const Problem& p, const Context&) {
          const View<4>* grads = p.grad_streams;
          return supports_pieces(p.forward, {&p.grad_output, grads, grads + 1, grads + 2});
        },
    .run =
        [](const Problem& p, const Context& context) {
          cuda::with_element_type(p.grad_output.dtype, [&]<class T>(T) { start<T>(p, context); });
        }};

constinit const Kernel<Problem> kCudaGeneral = {
    .name = "cuda_general", .backend = Backend::kCuda, .general = true, .run = start<AnyElement>};

}  // namespace backward
}  // namespace dk::superposition
