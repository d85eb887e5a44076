// The centroids and their gradient in vectors of float32. A block's keys come into the first-level
// cache a panel at a time, whatever their dtype and strides.
#include "ops/block_centroids/cpu/rows.h"

#include "ops/block_centroids/walk.h"
#include "platform/cpu/simd.h"
#include "platform/cpu/threads.h"
#include "platform/cpu/tile.h"

namespace dk::block_centroids {
namespace DK_ISA {
namespace {

namespace simd = cpu::DK_ISA;
using simd::Floats;
using simd::kLanes;

constexpr int64_t kHeight = 64;
constexpr int64_t kWidth = 64;
constexpr int64_t kTaskElements = 65536;

// Up to kWidth channels of a row's tokens.
struct Panel {
  int64_t row, channel, width;
  alignas(64) float keys[kHeight * kWidth];

  [[nodiscard]] cpu::Tile tile(const View<3>& view, int64_t first, int64_t end) const {
    return cpu::tile_at(view, view.offset(row, first, channel),
                        {lesser(end - first, kHeight), view.stride[1]}, {width, view.stride[2]});
  }

  // Up to kHeight tokens from `first`. Returns their number.
  int64_t load(const View<3>& view, int64_t first, int64_t end) {
    simd::load_tile(tile(view, first, end), keys, kWidth);
    return lesser(end - first, kHeight);
  }
};

// Calls `action(panel, job)` for all rows, jobs and channels.
template <class Action>
void for_each_panel(const Problem& p, const Context& context, Action action) {
  const int64_t jobs = jobs_per_row(p);
  const int64_t share =
      ceil_div(kTaskElements, (lesser(p.positions.block_size, p.tokens) + 1) * p.channels);
  cpu::parallel_for(context, ceil_div(p.batch * jobs, share), [&](int64_t task) {
    Panel panel;
    for (int64_t i = task * share; i < lesser((task + 1) * share, p.batch * jobs); ++i) {
      panel.row = i / jobs;
      for (panel.channel = 0; panel.channel < p.channels; panel.channel += kWidth) {
        panel.width = lesser(p.channels - panel.channel, kWidth);
        action(panel, i % jobs);
      }
    }
  });
}

// Passes on a NaN from either side.
DK_INLINE Floats maximum(Floats a, Floats b) {
  return a != a ? a : (a > b ? a : b);  // NOLINT(misc-redundant-expression)
}

void add_up(const Problem& p, Panel& panel, const Segment& segment) {
  float sums[kWidth] = {};
  float mosts[kWidth] = {};
  for (int64_t d = 0; d < panel.width; ++d) {
    Tally<float> tally;
    tally.resume(p, panel.row, segment, panel.channel + d);
    sums[d] = tally.sum;
    mosts[d] = tally.most;
  }
  for (int64_t first = segment.begin; first < segment.end; first += kHeight) {
    const int64_t height = panel.load(p.keys, first, segment.end);
    for (int64_t t = 0; t < height; ++t) {
      for (int64_t d = 0; d < panel.width; d += kLanes) {
        const Floats key = simd::load(panel.keys + t * kWidth + d);
        simd::store(sums + d, simd::load(sums + d) + key);
        simd::store(mosts + d, maximum(simd::load(mosts + d), key));
      }
    }
  }
  for (int64_t d = 0; d < panel.width; ++d) {
    Tally<float>{sums[d], mosts[d]}.finish(p, panel.row, segment, panel.channel + d);
  }
}

void differentiate(const backward::Problem& p, Panel& panel, int64_t block) {
  const Problem& f = p.forward;
  const int64_t begin = block * f.positions.block_size;
  const int64_t end = lesser(begin + f.positions.block_size, f.tokens);
  const int64_t zeros = padding(f, end - begin);
  const auto start = backward::Peak<float>::of_zeros(zeros);
  const int64_t vectors = ceil_div(panel.width, kLanes);
  Floats mosts[kWidth / kLanes];
  Floats ties[kWidth / kLanes];
  for (Floats& most : mosts) most = simd::broadcast(start.most);
  for (Floats& count : ties) count = simd::broadcast(start.ties);
  for (int64_t first = begin; first < end; first += kHeight) {
    const int64_t height = panel.load(f.keys, first, end);
    for (int64_t t = 0; t < height; ++t) {
      for (int64_t v = 0; v < vectors; ++v) {
        const Floats key = simd::load(panel.keys + t * kWidth + v * kLanes);
        const Floats most = maximum(mosts[v], key);
        ties[v] =
            (most == mosts[v] ? ties[v] : Floats{}) + (most == key ? simd::broadcast(1) : Floats{});
        mosts[v] = most;
      }
    }
  }

  float of_most[kWidth] = {};
  float of_others[kWidth] = {};
  for (int64_t d = 0; d < panel.width; ++d) {
    const auto shares = backward::Shares<float>::of(
        {mosts[d / kLanes][d % kLanes], ties[d / kLanes][d % kLanes]},
        p.grad_centroids.load<float>(p.grad_centroids.offset(panel.row, block, panel.channel + d)),
        end - begin + zeros);
    of_most[d] = shares.of_most;
    of_others[d] = shares.of_others;
  }
  for (int64_t first = begin; first < end; first += kHeight) {
    const int64_t height = end - begin > kHeight ? panel.load(f.keys, first, end) : end - begin;
    for (int64_t t = 0; t < height; ++t) {
      for (int64_t d = 0; d < panel.width; d += kLanes) {
        float* key = panel.keys + t * kWidth + d;
        simd::store(key, simd::load(key) == mosts[d / kLanes] ? simd::load(of_most + d)
                                                              : simd::load(of_others + d));
      }
    }
    simd::store_tile(panel.tile(p.grad_keys, first, end), panel.keys, kWidth);
  }
}

}  // namespace

size_t workspace_bytes(const Problem& /*p*/, const Context& /*context*/) { return 0; }

void run(const Problem& p, const Context& context) {
  for_each_panel(p, context, [&](Panel& panel, int64_t job) {
    const int64_t first = p.positions.first(panel.row);
    if (first < 0) return;
    for_each_segment(p, first, job, [&](const Segment& segment) { add_up(p, panel, segment); });
  });
}

}  // namespace DK_ISA

namespace backward::DK_ISA {

size_t workspace_bytes(const Problem& /*p*/, const Context& /*context*/) { return 0; }

void run(const Problem& p, const Context& context) {
  using namespace block_centroids::DK_ISA;  // NOLINT(google-build-using-namespace)
  if (p.forward.tokens == 0) return;
  for_each_panel(p.forward, context,
                 [&](Panel& panel, int64_t block) { differentiate(p, panel, block); });
}

}  // namespace backward::DK_ISA
}  // namespace dk::block_centroids
