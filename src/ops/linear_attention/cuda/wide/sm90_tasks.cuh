// How the Hopper kernel of a Product is fed. One warp turns a block's jobs into Tasks, and others
// copy their squares into a ring of stages. All this is integer work of single threads, which is
// slow: done in one loop, it kept the tensor cores idle two thirds of the time.
#pragma once

#include <cstdint>

#include "ops/linear_attention/cuda/wide/product.cuh"
#include "platform/cuda/sm90_tiles.cuh"

namespace dk::linear_attention::wide {

inline constexpr int kWorkingWarps = 8;
inline constexpr int kRingSquares = 24;
inline constexpr int kMostStages = 6;
inline constexpr int kBatchTasks = 8;  // Planned at once, a lane each

struct Maps {
  cuda::TensorMap sides[2][Product::kMostTerms];  // Each term's a, then its b
  cuda::TensorMap out;                            // If it takes whole pieces.
};

// Where a tile's sums go.
struct Target {
  cuda::BoxOrigin at;
  int rows, columns;
};

struct alignas(16) Task {
  cuda::BoxOrigin sides[2][Product::kMostTerms];  // The first squares
  Target target;
  int steps[Product::kMostTerms];
};

struct Shared {
  Square ring[kRingSquares];  // For each plane, a stage has a's two squares and then b's.
  Strip<float> strips[kWorkingWarps];
  Task tasks[2 * kBatchTasks];
  cuda::Barrier planned[2], done[2];  // For each batch of tasks
  cuda::Barrier full[kMostStages], empty[kMostStages];
  cuda::Barrier turns[2];  // For each warpgroup
};
static_assert(sizeof(Shared) <= 227 * 1024);

// A build of the kernel. kFine: operands have several planes.
template <int kTileColumns, bool kIsFine>
struct Build {
  static constexpr int kColumns = kTileColumns;
  static constexpr bool kFine = kIsFine;
  static constexpr int kPlaneSquares = (kTileRows + kColumns) / kSide;
  static constexpr int kLoadingWarps = kPlaneSquares / 2;
};

// A place in the ring.
template <class Build>
struct Cursor {
  __device__ __forceinline__ explicit Cursor(const Product& p)
      : planes(Build::kFine ? p.planes : 1) {}

  [[nodiscard]] __device__ __forceinline__ int first_square() const {
    return stage * planes * Build::kPlaneSquares;
  }

  __device__ __forceinline__ void advance() {
    ++stage;
    if (first_square() < kRingSquares) return;
    stage = 0;
    parity ^= 1U;
  }

  int planes;
  int stage = 0;
  uint32_t parity = 0;
};

__device__ __forceinline__ void plan_tasks(const Product& p, Shared& shared) {
  const unsigned lane = cuda::lane_index();
  const auto jobs = static_cast<unsigned>(p.jobs);
  unsigned batch = 0;
  for (unsigned first = blockIdx.x; first < jobs; first += kBatchTasks * gridDim.x, ++batch) {
    shared.done[batch % 2].wait(batch / 2 % 2 ^ 1U);
    if (const unsigned index = first + lane * gridDim.x; lane < kBatchTasks && index < jobs) {
      const Job job(p, index, (index - index % p.row_tiles) / gridDim.x);
      Task& task = shared.tasks[batch % 2 * kBatchTasks + lane];
      task.target = {job.corner(p), job.rows, job.columns};
#pragma unroll
      for (int n = 0; n < Product::kMostTerms; ++n) {
        const Range depth = job.depth_of(p, p.terms[n]);
        task.steps[n] = ceil_div(depth.end - depth.begin, kSide);
        task.sides[0][n] = job.first_square(p.terms[n], 0, depth);
        task.sides[1][n] = job.first_square(p.terms[n], 1, depth);
      }
    }
    shared.planned[batch % 2].arrive();
  }
}

// Calls `function` with each of the block's tasks.
template <class Function>
__device__ __forceinline__ void for_tasks(const Product& p, Shared& shared, Function function) {
  unsigned n = 0;
#pragma unroll 1
  for (unsigned job = blockIdx.x; job < static_cast<unsigned>(p.jobs); job += gridDim.x, ++n) {
    const unsigned batch = n / kBatchTasks;
    if (n % kBatchTasks == 0) shared.planned[batch % 2].wait(batch / 2 % 2);
    function(shared.tasks[n % (2 * kBatchTasks)]);
    if (n % kBatchTasks == kBatchTasks - 1) shared.done[batch % 2].arrive();
  }
}

// One thread copies two squares of each plane: loader 0 those of a, the others those of b.
template <class Build>
__device__ __forceinline__ void load_squares(const Product& p, const Maps& maps, Shared& shared,
                                             int loader) {
  const int side = lesser(loader, 1);
  const int skipped = (loader - side) * 2 * kSide;
  Cursor<Build> cursor(p);
  for_tasks(p, shared, [&](const Task& task) {
    const int rest = (side == 0 ? task.target.rows : task.target.columns) - skipped;
    const int squares = int{rest > 0} + int{rest > kSide};
    const uint32_t bytes = cursor.planes * squares * sizeof(Square);
#pragma unroll 1
    for (int n = 0; n < Product::kMostTerms; ++n) {
      int steps = task.steps[n];
      if (steps == 0) continue;
      const Term& term = p.terms[n];
      const cuda::TensorMap& map = maps.sides[side][n];
      const int batches = side == 0 ? term.a.batches : term.b.batches;
      const int down = sums_rows(term.form, side) ? kSide : 0;  // From step to step
      const int along = kSide - down;
      cuda::BoxOrigin at = task.sides[side][n];
      at.token += down == 0 ? skipped : 0;
      at.channel += down == 0 ? 0 : skipped;
#pragma unroll 1
      for (; steps > 0; --steps, at.token += down, at.channel += along, cursor.advance()) {
        shared.empty[cursor.stage].wait(cursor.parity ^ 1U);
        cuda::Barrier& full = shared.full[cursor.stage];
        cuda::arrive_expecting(full, bytes);
        Square* to = shared.ring + cursor.first_square() + 2 * loader;
#pragma unroll 1
        for (int plane = 0; plane < cursor.planes; ++plane, to += Build::kPlaneSquares) {
          const int batch = at.batch + plane * batches;
          if (squares > 0) cuda::load_box(to, map, {batch, at.token, at.head, at.channel}, full);
          if (squares < 2) continue;
          cuda::load_box(to + 1, map, {batch, at.token + along, at.head, at.channel + down}, full);
        }
      }
    }
  });
}

}  // namespace dk::linear_attention::wide
