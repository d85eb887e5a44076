// A Product by cp.async and mma.sync. A block does one job, and a warp 32x64 of its tile.
#include "ops/linear_attention/cuda/wide/product.cuh"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_copy.cuh"

namespace dk::linear_attention::wide {
namespace {

constexpr int kThreads = 256;
constexpr int kStages = 3;

struct Stage {
  Square a[2];
  Square b[2];
};

using Sums = cuda::Accumulator<kSide>[2];

// Starts the copy, with zeros for what lies outside the tensor.
__device__ __forceinline__ void copy_square(Square& to, const Matrix& from, cuda::BoxOrigin at) {
  const auto column = static_cast<int>(threadIdx.x % 8 * 8);
#pragma unroll
  for (int i = 0; i < kSide; i += kThreads / 8) {
    const int row = i + static_cast<int>(threadIdx.x / 8);
    const cuda::BoxOrigin own = {at.batch, at.token + row, at.head, at.channel + column};
    const bool inside = own.token < from.tensor.size[1] && own.channel < from.tensor.size[3];
    cuda::copy_async(to.at(row, column),
                     inside ? from.pointer<BFloat16>(own) : from.tensor.view.data, inside);
  }
}

// Tensor cores round their sums toward zero, so each step starts afresh and is added here.
__device__ __forceinline__ void add_step(Sums& totals, Square& a, int row, Square& b, Form form) {
  Sums sums = {};
#pragma unroll
  for (int depth = 0; depth < kSide; depth += 16) {
    cuda::RegisterTile<BFloat16, 16> left[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (form == Form::kAtB) {
        cuda::load_matrices<true>(left[i].x[0], cuda::block_row_along(a, depth, row + 16 * i));
      } else {
        left[i] = cuda::load_left(a, row + 16 * i, depth);
      }
    }
#pragma unroll
    for (int j = 0; j < kSide / 16; ++j) {
      const cuda::RightBlock<BFloat16> right = form == Form::kABt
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

__global__ void __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ Product p, bool whole_pieces) {
  auto* stages = cuda::dynamic_shared<Stage>();
  const Job job(p, blockIdx.x, 0);
  const int warp = cuda::warp_index();
  const int row = warp % 4 * 32;
  const int column = warp / 4 * kSide;
  const bool idle = row >= job.rows || column >= job.columns;
  // The pairs of planes that matter, a digit each: those whose numbers add up to less than
  // `planes`.
  constexpr unsigned kLeftPlanes = 0x210100;
  constexpr unsigned kRightPlanes = 0x012010;
  const int pairs = p.planes * (p.planes + 1) / 2;

  Sums totals = {};
  bool summed = false;
#pragma unroll 1
  for (const Term& term : p.terms) {
    const Range depth = job.depth_of(p, term);
    const int steps = ceil_div(depth.end - depth.begin, kSide) * pairs;
    if (steps == 0) continue;
    summed = true;
    const Squares left = Squares::left(term, job);
    const Squares right = Squares::right(term, job);
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      cuda::wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      if (const int next = step + kStages - 1; next < steps) {
        Stage& stage = stages[next % kStages];
        const int at = depth.begin + next / pairs * kSide;
        const unsigned digit = next % pairs * 4;
        const auto left_plane = static_cast<int>(kLeftPlanes >> digit & 3U);
        const auto right_plane = static_cast<int>(kRightPlanes >> digit & 3U);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (i * kSide < job.rows) copy_square(stage.a[i], term.a, left.at(left_plane, i, at));
          if (i * kSide < job.columns)
            copy_square(stage.b[i], term.b, right.at(right_plane, i, at));
        }
      }
      cuda::close_copy_group();
      if (step < 0 || idle) continue;
      Stage& stage = stages[step % kStages];
      add_step(totals, stage.a[row / kSide], row % kSide, stage.b[column / kSide], term.form);
    }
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
