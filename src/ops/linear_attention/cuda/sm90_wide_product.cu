// A Product by TMA and wgmma. One thread of each block walks its jobs and fills a ring of stages,
// each with an Order. Two warpgroups carry the orders out, each on 64 rows of the tile.
#include "ops/linear_attention/cuda/wide/product.cuh"
#include "platform/cuda/device.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_sm90_shared.cuh"
#include "platform/cuda/sm90_tiles.cuh"

namespace dk::linear_attention::wide {
namespace {

constexpr int kWorkingWarps = 8;
constexpr int kThreads = (kWorkingWarps + 4) * cuda::kWarpSize;
constexpr int kRingSquares = 24;
constexpr int kMostStages = 6;

struct Maps {
  cuda::TensorMap a[Product::kMostTerms];
  cuda::TensorMap b[Product::kMostTerms];
  cuda::TensorMap out;  // If it takes whole pieces.
};

// Where a tile's sums go.
struct alignas(16) Target {
  cuda::BoxOrigin at;
  int rows, columns;
};

struct alignas(4) Order {
  Form form;
  bool first, last;  // Of the job
  uint8_t groups;    // The warpgroups that have rows. 0: stop.
};

struct Shared {
  Square ring[kRingSquares];  // For each plane, a stage has a's squares and then b's.
  Strip<float> strips[kWorkingWarps];
  Target targets[kMostStages];  // With a job's last order
  Order orders[kMostStages];
  cuda::Barrier full[kMostStages];
  cuda::Barrier empty[kMostStages];
};

// A place in the ring.
template <int kColumns>
struct Cursor {
  static constexpr int kLeftSquares = kTileRows / kSide;
  static constexpr int kPlaneSquares = kLeftSquares + kColumns / kSide;

  __device__ __forceinline__ explicit Cursor(const Product& p)
      : planes(kColumns == kBroadTile ? 1 : p.planes) {}

  [[nodiscard]] __device__ __forceinline__ int first_square() const {
    return stage * planes * kPlaneSquares;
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

template <int kColumns>
__device__ __forceinline__ void give_orders(const Product& p, const Maps& maps, Shared& shared) {
  Cursor<kColumns> cursor(p);
  for (unsigned index = blockIdx.x; index < static_cast<unsigned>(p.jobs); index += gridDim.x) {
    const Job job(p, index, (index - index % p.row_tiles) / gridDim.x);
    const int left_squares = ceil_div(lesser(job.rows, kTileRows), kSide);
    const int right_squares = ceil_div(lesser(job.columns, kColumns), kSide);
    int steps = 0;
#pragma unroll 1
    for (const Term& term : p.terms) {
      const Range depth = job.depth_of(p, term);
      steps += ceil_div(depth.end - depth.begin, kSide);
    }
    int step = 0;
#pragma unroll 1
    for (int n = 0; step < steps; ++n) {
      const Term& term = p.terms[n];
      const Range depth = job.depth_of(p, term);
      const Squares left = Squares::left(term, job);
      const Squares right = Squares::right(term, job);
#pragma unroll 1
      for (int at = depth.begin; at < depth.end; at += kSide, ++step, cursor.advance()) {
        const bool last = step == steps - 1;
        shared.empty[cursor.stage].wait(cursor.parity ^ 1U);
        shared.orders[cursor.stage] = {term.form, step == 0, last,
                                       static_cast<uint8_t>(left_squares)};
        if (last) shared.targets[cursor.stage] = {job.corner(p), job.rows, job.columns};
        cuda::Barrier& full = shared.full[cursor.stage];
        cuda::arrive_expecting(full,
                               cursor.planes * (left_squares + right_squares) * sizeof(Square));
        Square* to = shared.ring + cursor.first_square();
#pragma unroll 1
        for (int plane = 0; plane < cursor.planes; ++plane, to += cursor.kPlaneSquares) {
#pragma unroll
          for (int i = 0; i < cursor.kLeftSquares; ++i) {
            if (i < left_squares) cuda::load_box(to + i, maps.a[n], left.at(plane, i, at), full);
          }
#pragma unroll
          for (int i = 0; i < kColumns / kSide; ++i) {
            if (i >= right_squares) continue;
            cuda::load_box(to + cursor.kLeftSquares + i, maps.b[n], right.at(plane, i, at), full);
          }
        }
      }
    }
  }
  shared.empty[cursor.stage].wait(cursor.parity ^ 1U);
  shared.orders[cursor.stage] = {};
  shared.full[cursor.stage].arrive();
}

struct Mma : cuda::WarpgroupMma {
  // Starts a step's products. `b` is the first of the squares that lie side by side.
  template <Form kForm, int kColumns>
  static __device__ __forceinline__ void start_step(cuda::Accumulator<kColumns>& sums, Square& a,
                                                    Square& b, bool accumulate) {
    constexpr bool kTransposeA = kForm == Form::kAtB;
    constexpr bool kTransposeB = kForm != Form::kABt;
    begin(sums);
#pragma unroll
    for (int i = 0; i < kSide; i += 16) {
      cuda::wgmma_shared<kTransposeA, kTransposeB>(
          sums.x, kTransposeA ? describe(a, i, 0) : describe(a, 0, i),
          kTransposeB ? describe(b, i, 0) : describe(b, 0, i), accumulate || i > 0);
    }
    commit();
  }
};

// A warp's 16 rows of each tile.
template <int kColumns>
class Worker {
 public:
  __device__ __forceinline__ Worker(const Product& p, const Maps& maps, bool whole_pieces,
                                    Shared& shared, int warp)
      : p_(p), maps_(maps), whole_pieces_(whole_pieces), shared_(shared), warp_(warp), cursor_(p) {}

  __device__ __forceinline__ void run() {
    for (;; cursor_.advance()) {
      shared_.full[cursor_.stage].wait(cursor_.parity);
      const Order order = shared_.orders[cursor_.stage];
      if (order.groups == 0) break;
      const bool works = warp_ / 4 < order.groups;
      if (works && order.form == Form::kABt) multiply<Form::kABt>(order.first);
      if (works && order.form == Form::kAB) multiply<Form::kAB>(order.first);
      if (works && order.form == Form::kAtB) multiply<Form::kAtB>(order.first);
      Target next = {};
      if (order.last) next = shared_.targets[cursor_.stage];
      __syncwarp();
      if (cuda::lane_index() == 0) shared_.empty[cursor_.stage].arrive();
      store_held();
      if (!works || !order.last) continue;
      target_ = next;
      store_tile();
    }
    store_held();
    cuda::wait_for_stores_to_read();
  }

 private:
  static constexpr bool kBroad = kColumns == kBroadTile;
  static constexpr int kStripColumns = Strip<BFloat16>::kColumns;

  // The warpgroups take turns at the tensor cores, so each can wait for its own step.
  template <Form kForm>
  __device__ __forceinline__ void multiply(bool first) {
    constexpr int kPlane = Cursor<kColumns>::kPlaneSquares;
    Square* a = shared_.ring + cursor_.first_square() + warp_ / 4;
    Square* b = shared_.ring + cursor_.first_square() + Cursor<kColumns>::kLeftSquares;
    if constexpr (kBroad) {
      Mma::start_step<kForm>(totals_, *a, *b, !first);
      Mma::wait<0>(totals_);
    } else {
      // Tensor cores round their sums toward zero. So the small planes come first, and each step
      // starts afresh.
      bool started = false;
#pragma unroll 1
      for (int rank = cursor_.planes - 1; rank >= 0; --rank) {
#pragma unroll 1
        for (int plane = 0; plane <= rank; ++plane, started = true) {
          Mma::start_step<kForm>(step_, a[plane * kPlane], b[(rank - plane) * kPlane], started);
        }
      }
      Mma::wait<0>(step_);
      totals_ = cuda::Accumulator<kColumns>::generate(
          [&](int j, int i) { return (first ? 0.0F : totals_.x[j][i]) + step_.x[j][i]; });
    }
  }

  __device__ __forceinline__ void store_tile() {
    const dk_dtype dtype = p_.out.tensor.view.dtype;
    if (dtype == DK_FLOAT32) {
#pragma unroll
      for (int column = 0; column < kColumns; column += Strip<float>::kColumns) {
        store<float>(column, [&](auto& strip) { fill(strip, totals_, column); });
      }
    } else if constexpr (kBroad) {
      // The right half waits in registers while TMA reads the left, and the next step runs.
      store<BFloat16>(0, [&](auto& strip) {
        fill(strip, cuda::round_to<BFloat16>(totals_.template half<0>()));
      });
      held_ = cuda::round_to<BFloat16>(totals_.template half<1>());
      holds_ = true;
    } else if (dtype == DK_FLOAT16) {
      store<Float16>(0, [&](auto& strip) { fill(strip, cuda::round_to<Float16>(totals_)); });
    } else {
      store<BFloat16>(0, [&](auto& strip) { fill(strip, cuda::round_to<BFloat16>(totals_)); });
    }
  }

  __device__ __forceinline__ void store_held() {
    if (!kBroad || !holds_) return;
    store<BFloat16>(kStripColumns, [&](auto& strip) { fill(strip, held_); });
    holds_ = false;
  }

  template <class T, class Fill>
  __device__ __forceinline__ void store(int column, Fill fill_strip) {
    const int row = 16 * warp_;
    if (row >= target_.rows || column >= target_.columns) return;
    auto& strip = reinterpret_cast<Strip<T>&>(shared_.strips[warp_]);
    cuda::wait_for_stores_to_read();
    __syncwarp();
    fill_strip(strip);
    cuda::fence_async_proxy();
    __syncwarp();
    cuda::BoxOrigin at = target_.at;
    at.token += row;
    at.channel += column;
    // TMA stops at the tensor's edges, but not at a packed sequence's.
    if (!whole_pieces_ || row + 16 > target_.rows) {
      drain(strip, p_.out, whole_pieces_, at, target_.rows - row, target_.columns - column);
    } else if (cuda::lane_index() == 0) {
      cuda::for_boxes(strip, at, [&](const void* panel, cuda::BoxOrigin origin) {
        cuda::store_box(maps_.out, origin, panel);
      });
      cuda::commit_stores();
    }
  }

  const Product& p_;
  const Maps& maps_;
  bool whole_pieces_;
  Shared& shared_;
  int warp_;
  Cursor<kColumns> cursor_;
  cuda::Accumulator<kColumns> totals_ = {};
  cuda::Accumulator<kNarrowTile> step_ = {};
  cuda::RegisterTile<BFloat16, kStripColumns> held_ = {};
  bool holds_ = false;
  Target target_ = {};
};

template <int kColumns>
__global__ void __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Product p,
                   bool whole_pieces) {
  Shared& shared = *cuda::dynamic_shared<Shared>();
  if (threadIdx.x < kMostStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kWorkingWarps);
    cuda::fence_async_proxy();
  }
  if (threadIdx.x == cuda::kWarpSize) {
    cuda::prefetch_map(maps.a[0]);
    cuda::prefetch_map(maps.b[0]);
    if (whole_pieces) cuda::prefetch_map(maps.out);
  }
  __syncthreads();
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const int warp = cuda::warp_index();
  if (warp < kWorkingWarps) {
    cuda::grow_registers<224>();
    Worker<kColumns>(p, maps, whole_pieces, shared, warp).run();
  } else {
    cuda::shrink_registers<56>();
    if (warp == kWorkingWarps && cuda::elect_one()) give_orders<kColumns>(p, maps, shared);
  }
}

void run(const Product& p, const Context& context) {
  cuda::ensure_context();
  Maps maps = {};
  for (int n = 0; n < Product::kMostTerms; ++n) {
    if (!p.terms[n].a) continue;
    maps.a[n] = cuda::make_tensor_map(p.terms[n].a.tensor);
    maps.b[n] = cuda::make_tensor_map(p.terms[n].b.tensor);
  }
  const bool whole_pieces = takes_whole_pieces(p.out);
  if (whole_pieces) {
    cuda::BoxedTensor strips = p.out.tensor;
    strips.box_tokens = Strip<float>::kRows;
    maps.out = cuda::make_tensor_map(strips);
  }
  const int blocks = lesser(p.jobs, cuda::device_info(context.device.index).multiprocessors);
  const cuda::LaunchShape shape = {blocks, kThreads, sizeof(Shared), true};
  if (p.tile_columns == kBroadTile) {
    cuda::launch<product_kernel<kBroadTile>>(context, shape, maps, p, whole_pieces);
  } else {
    cuda::launch<product_kernel<kNarrowTile>>(context, shape, maps, p, whole_pieces);
  }
}

}  // namespace

constinit const Multiplier kHopper = {run, kBroadTile};

}  // namespace dk::linear_attention::wide
