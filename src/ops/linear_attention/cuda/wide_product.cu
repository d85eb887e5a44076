// A Product by cp.async and mma.sync. A block does one job, and a warp 32x64 of its tile.
#include "ops/linear_attention/cuda/wide/product.cuh"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/ptx_mma.cuh"

namespace dk::linear_attention::wide {
namespace {

constexpr int kThreads = 256;
constexpr int kStages = 3;

struct Stage {
  Square a[2];
  Square b[2];
};

using Sums = cuda::Accumulator<kSide>[2];

// A thread's 16 bytes in every 32 rows of one side's squares.
class Pieces {
 public:
  // `first` is the first square of the first step.
  __device__ __forceinline__ Pieces(const Matrix& from, cuda::BoxOrigin first, bool sums_rows)
      : row_stride_(from.tensor.view.stride[1]),
        plane_stride_(from.batches * from.tensor.view.stride[0]),
        down_(sums_rows ? kSide : 0),
        along_(kSide - down_) {
    first.token += row();
    first.channel += column();
    rows_ = static_cast<int>(from.tensor.size[1]) - first.token;
    channels_ = static_cast<int>(from.tensor.size[3]) - first.channel;
    data_ = from.pointer<BFloat16>({});
    offset_ = from.tensor.view.offset(first.batch, first.token, first.head) + first.channel;
  }

  // With zeros for what lies outside the tensor.
  __device__ __forceinline__ void start_copies(Square (&to)[2], unsigned plane) const {
    int64_t offset = offset_ + plane * plane_stride_;
#pragma unroll
    for (int n = 0; n < 2; ++n, offset += along_ * row_stride_ + down_) {
#pragma unroll
      for (int i = 0; i < kSide; i += kThreads / 8) {
        const bool inside = n * along_ + i < rows_ && n * down_ < channels_;
        cuda::copy_async(to[n].at(row() + i, column()),
                         data_ + (inside ? offset + i * row_stride_ : 0), inside);
      }
    }
  }

  __device__ __forceinline__ void advance() {
    offset_ += down_ * row_stride_ + along_;
    rows_ -= down_;
    channels_ -= along_;
  }

 private:
  static __device__ __forceinline__ int row() { return static_cast<int>(threadIdx.x / 8); }
  static __device__ __forceinline__ int column() { return static_cast<int>(threadIdx.x % 8 * 8); }

  const BFloat16* data_;
  int64_t offset_, row_stride_, plane_stride_;
  int down_, along_;     // From step to step
  int rows_, channels_;  // From the offset to the tensor's edges
};

// Tensor cores round their sums toward zero, so each step starts afresh and is added here.
template <Form kForm>
__device__ __forceinline__ void add_step(Sums& totals, Square& a, int row, Square& b) {
  Sums sums = {};
#pragma unroll
  for (int depth = 0; depth < kSide; depth += 16) {
    cuda::RegisterTile<BFloat16, 16> left[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kForm == Form::kAtB) {
        cuda::load_matrices<true>(left[i].x[0], cuda::block_row_along(a, depth, row + 16 * i));
      } else {
        left[i] = cuda::load_left(a, row + 16 * i, depth);
      }
    }
#pragma unroll
    for (int j = 0; j < kSide / 16; ++j) {
      const cuda::RightBlock<BFloat16> right = kForm == Form::kABt
                                                   ? cuda::load_right(b, 16 * j, depth)
                                                   : cuda::load_right_transposed(b, depth, 16 * j);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        cuda::mma<BFloat16>(sums[i].x[2 * j], left[i].x[0], right.x[0], right.x[1]);
        cuda::mma<BFloat16>(sums[i].x[2 * j + 1], left[i].x[0], right.x[2], right.x[3]);
      }
    }
  }
#pragma unroll
  for (int n = 0; n < kSide; ++n) {
    totals[n / 32].x[n / 4 % 8][n % 4] += sums[n / 32].x[n / 4 % 8][n % 4];
  }
}

// Adds to the warp's corner (row, column) of the tile, unless it is `idle`.
template <Form kForm>
__device__ __forceinline__ void add_term(Sums& totals, const Term& term, const Job& job,
                                         Range depth, int planes, int row, int column, bool idle) {
  // The pairs of planes that matter, a digit each: those whose numbers add up to less than
  // `planes`.
  constexpr unsigned kLeftPlanes = 0x210100;
  constexpr unsigned kRightPlanes = 0x012010;
  auto* stages = cuda::dynamic_shared<Stage>();
  const int pairs = planes * (planes + 1) / 2;
  const int steps = ceil_div(depth.end - depth.begin, kSide) * pairs;
  Pieces left(term.a, job.first_square(term, 0, depth), sums_rows(kForm, 0));
  Pieces right(term.b, job.first_square(term, 1, depth), sums_rows(kForm, 1));
  int pair = 0;
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    cuda::wait_for_copy_groups<kStages - 2>();
    __syncthreads();
    if (const int next = step + kStages - 1; next < steps) {
      left.start_copies(stages[next % kStages].a, kLeftPlanes >> 4 * pair & 3U);
      right.start_copies(stages[next % kStages].b, kRightPlanes >> 4 * pair & 3U);
      if (++pair == pairs) {
        pair = 0;
        left.advance();
        right.advance();
      }
    }
    cuda::close_copy_group();
    if (step < 0 || idle) continue;
    Stage& stage = stages[step % kStages];
    add_step<kForm>(totals, stage.a[row / kSide], row % kSide, stage.b[column / kSide]);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ Product p, bool whole_pieces) {
  const Job job(p, blockIdx.x, 0);
  const int warp = cuda::warp_index();
  const int row = warp % 4 * 32;
  const int column = warp / 4 * kSide;
  const bool idle = row >= job.rows || column >= job.columns;

  Sums totals = {};
  bool summed = false;
#pragma unroll 1
  for (const Term& term : p.terms) {
    const Range depth = job.depth_of(p, term);
    if (depth.begin >= depth.end) continue;
    summed = true;
    with_form(term.form, [&](auto form) {
      add_term<decltype(form)::value>(totals, term, job, depth, p.planes, row, column, idle);
    });
  }
  __syncthreads();
  if (!summed || idle) return;

  cuda::with_element_type(p.out.tensor.view.dtype, [&]<class T>(T) {
    auto& strip = cuda::dynamic_shared<Strip<T>>()[warp];
    cuda::BoxOrigin at = job.corner(p);
    at.token += row;
    at.channel += column;
#pragma unroll
    for (int i = 0; i < 2; ++i, at.token += 16) {
      if constexpr (sizeof(T) == 4) {
        fill(strip, totals[i], 0);
      } else {
        fill(strip, cuda::round_to<T>(totals[i]));
      }
      __syncwarp();
      drain(strip, p.out, whole_pieces, at, job.rows - row - 16 * i,
            lesser(job.columns - column, kSide));
      __syncwarp();
    }
  });
}

void run(const Product& p, const Context& context) {
  cuda::launch<product_kernel>(context, {p.jobs, kThreads, kStages * sizeof(Stage)}, p,
                               takes_whole_pieces(p.out));
}

}  // namespace

constinit const Multiplier kPortable = {run, kNarrowTile};

}  // namespace dk::linear_attention::wide
