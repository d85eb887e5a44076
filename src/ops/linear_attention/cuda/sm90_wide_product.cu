// A Product by TMA and wgmma. Blocks stay for many jobs, and two warpgroups each take 64 rows of
// every tile. wide/sm90_tasks.cuh feeds them.
#include "ops/linear_attention/cuda/wide/sm90_tasks.cuh"
#include "platform/cuda/device.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/ptx_tma.cuh"
#include "platform/cuda/ptx_wgmma.cuh"

namespace dk::linear_attention::wide {
namespace {

constexpr int kThreads = (kWorkingWarps + 4) * cuda::kWarpSize;
constexpr int kWorkingThreads = kWorkingWarps * cuda::kWarpSize;
constexpr int kPlanningWarp = kWorkingWarps + 3;

using Mma = cuda::WarpgroupMma;

// Matrix descriptors as in WarpgroupMma, counted in units of 16 bytes. The sums are kept to the low
// word: given 64-bit ones, ptxas 13.0 lost the high word.
constexpr uint32_t kSquareUnits = sizeof(Square) / 16;

__device__ __forceinline__ uint64_t describe(uint32_t low_word) {
  return uint64_t{1024 / 16} << 32U | uint64_t{1} << 62U | low_word;
}

// Starts a step's products.
template <Form kForm, int kColumns>
__device__ __forceinline__ void start_step(cuda::Accumulator<kColumns>& sums, uint32_t a,
                                           uint32_t b, bool accumulate) {
  constexpr bool kTransposeA = sums_rows(kForm, 0);
  constexpr bool kTransposeB = sums_rows(kForm, 1);
  constexpr uint32_t kDown = 16 * 128 / 16;
  constexpr uint32_t kAlong = 16 * sizeof(BFloat16) / 16;
#pragma unroll
  for (int i = 0; i < kSide / 16; ++i) {
    cuda::wgmma_shared<kTransposeA, kTransposeB>(
        sums.x, describe(a + i * (kTransposeA ? kDown : kAlong)),
        describe(b + i * (kTransposeB ? kDown : kAlong)), accumulate || i > 0);
  }
}

// A warp's 16 rows of each tile.
template <class Build>
class Worker {
 public:
  __device__ __forceinline__ Worker(const Product& p, const Maps& maps, bool whole_pieces,
                                    Shared& shared, int warp)
      : p_(p),
        maps_(maps),
        whole_pieces_(whole_pieces),
        shared_(shared),
        warp_(warp),
        group_(static_cast<unsigned>(warp) / 4),
        ring_(kSquareUnits << 16U | cuda::shared_address(shared.ring) % (1U << 18U) / 16),
        cursor_(p),
        turn_(group_ ^ 1U) {}

  __device__ __forceinline__ void run() {
    for_tasks(p_, shared_, [&](const Task& task) {
      const bool has_rows = task.target.rows > static_cast<int>(group_) * kSide;
      bool started = false;
#pragma unroll 1
      for (int n = 0; n < p_.term_count; ++n) {
        const int steps = task.steps[n];
        if (steps == 0) continue;
        if (!has_rows) {
          skip_term(steps);
          continue;
        }
        with_form(p_.terms[n].form,
                  [&](auto form) { add_term<decltype(form)::value>(steps, started); });
        started = true;
      }
      if (!started) return;
      target_ = task.target;
      store_tile();
    });
    store_held();
    cuda::wait_for_stores_to_read();
  }

 private:
  static constexpr int kColumns = Build::kColumns;
  static constexpr bool kBroad = kColumns == kBroadTile;
  static constexpr int kStripColumns = Strip<BFloat16>::kColumns;
  using Sums = cuda::Accumulator<kColumns>;

  template <Form kForm>
  __device__ __forceinline__ void multiply(Sums& sums, int a_plane, int b_plane, bool accumulate) {
    constexpr uint32_t kPlaneUnits = Build::kPlaneSquares * kSquareUnits;
    const uint32_t stage = ring_ + cursor_.first_square() * kSquareUnits;
    Mma::begin(sums);
    start_step<kForm>(sums, stage + group_ * kSquareUnits + a_plane * kPlaneUnits,
                      stage + 2 * kSquareUnits + b_plane * kPlaneUnits, accumulate);
  }

  template <Form kForm>
  __device__ __forceinline__ void add_term(int steps, bool started) {
    if constexpr (Build::kFine) {
      if (!started) totals_ = {};
#pragma unroll 1
      for (; steps > 0; --steps) add_fine_step<kForm>();
    } else {
      const auto start = [&](bool accumulate) {
        shared_.full[cursor_.stage].wait(cursor_.parity);
        multiply<kForm>(totals_, 0, 0, accumulate);
        Mma::commit();
        const int stage = cursor_.stage;
        cursor_.advance();
        return stage;
      };
      int running = start(started);
      store_held();
#pragma unroll 1
      for (; steps > 1; --steps) {
        const int next = start(true);
        Mma::wait<1>();
        shared_.empty[running].arrive();
        running = next;
      }
      Mma::wait<0>(totals_);
      shared_.empty[running].arrive();
    }
  }

  // Tensor cores round their sums toward zero. So the small planes come first, and each step starts
  // afresh and is added here. The warpgroups take turns, so that one adds while the other
  // multiplies.
  template <Form kForm>
  __device__ __forceinline__ void add_fine_step() {
    const bool three = cursor_.planes == 3;
    begin_turn();
    if (three) {
#pragma unroll
      for (int i = 0; i < 3; ++i) multiply<kForm>(step_, i, 2 - i, i > 0);
    }
    multiply<kForm>(step_, 0, 1, three);
    multiply<kForm>(step_, 1, 0, true);
    end_turn();
    multiply<kForm>(step_, 0, 0, true);
    Mma::commit();
    Mma::wait<0>(step_);
    release_stage();
    totals_ = Sums::generate([&](int j, int i) { return totals_.x[j][i] + step_.x[j][i]; });
  }

  __device__ __forceinline__ void skip_term(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      begin_turn();
      end_turn();
      release_stage();
    }
  }

  __device__ __forceinline__ void begin_turn() {
    shared_.full[cursor_.stage].wait(cursor_.parity);
    if constexpr (Build::kFine) shared_.turns[group_].wait(turn_);
    turn_ ^= 1U;
  }

  __device__ __forceinline__ void end_turn() {
    if constexpr (Build::kFine) shared_.turns[group_ ^ 1U].arrive();
  }

  __device__ __forceinline__ void release_stage() {
    shared_.empty[cursor_.stage].arrive();
    cursor_.advance();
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
  uint32_t group_;
  uint32_t ring_;  // Its descriptor's low word
  Cursor<Build> cursor_;
  uint32_t turn_;
  Sums totals_ = {};
  Sums step_ = {};
  cuda::RegisterTile<BFloat16, kStripColumns> held_ = {};
  bool holds_ = false;
  Target target_ = {};
};

template <class Build>
__global__ void __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Product p,
                   bool whole_pieces) {
  Shared& shared = *cuda::dynamic_shared<Shared>();
  const int warp = cuda::warp_index();
  if (cuda::lane_index() == 0) {
    if (warp < kMostStages) {
      shared.full[warp].init(Build::kLoadingWarps);
      shared.empty[warp].init(kWorkingThreads);
    } else if (warp < kWorkingWarps) {
      shared.planned[warp % 2].init(cuda::kWarpSize);
      shared.done[warp % 2].init(kWorkingThreads + Build::kLoadingWarps);
      shared.turns[warp % 2].init(kWorkingThreads / 2);
    } else if (warp < kWorkingWarps + 2) {
      cuda::prefetch_map(maps.sides[warp % 2][0]);
    } else if (whole_pieces) {
      cuda::prefetch_map(maps.out);
    }
    cuda::fence_async_proxy();
  }
  __syncthreads();
  if (warp < kWorkingWarps) {
    cuda::grow_registers<224>();
    cuda::wait_for_previous_grid();
    cuda::allow_next_grid();
    Worker<Build>(p, maps, whole_pieces, shared, warp).run();
  } else {
    cuda::shrink_registers<56>();
    // Plans read only cu_seqlens, for which the call's first launch has waited.
    if (warp == kPlanningWarp) {
      plan_tasks(p, shared);
    } else if (warp - kWorkingWarps < Build::kLoadingWarps && cuda::elect_one()) {
      cuda::wait_for_previous_grid();
      load_squares<Build>(p, maps, shared, warp - kWorkingWarps);
    }
  }
}

void run(const Product& p, const Context& context) {
  cuda::ensure_context();
  Maps maps = {};
  for (int n = 0; n < p.term_count; ++n) {
    maps.sides[0][n] = cuda::make_tensor_map(p.terms[n].a.tensor);
    maps.sides[1][n] = cuda::make_tensor_map(p.terms[n].b.tensor);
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
    cuda::launch<product_kernel<Build<kBroadTile, false>>>(context, shape, maps, p, whole_pieces);
  } else if (p.planes == 1) {
    cuda::launch<product_kernel<Build<kNarrowTile, false>>>(context, shape, maps, p, whole_pieces);
  } else {
    cuda::launch<product_kernel<Build<kNarrowTile, true>>>(context, shape, maps, p, whole_pieces);
  }
}

}  // namespace

constinit const Multiplier kHopper = {run, kBroadTile};

}  // namespace dk::linear_attention::wide
