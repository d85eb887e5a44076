// The superposition and its gradients in vectors of float32. A few tokens at a time come into the
// first-level cache, whatever their dtype and strides.
#include "ops/superposition/cpu/rows.h"

#include "platform/cpu/simd.h"
#include "platform/cpu/threads.h"
#include "platform/cpu/tile.h"

namespace dk::superposition {
namespace DK_ISA {
namespace {

namespace simd = cpu::DK_ISA;
using simd::Floats;
using simd::kLanes;

constexpr int64_t kHeight = 16;
constexpr int64_t kWidth = 128;
constexpr int64_t kTaskElements = 32768;

// Up to kHeight tokens of a head, and up to kWidth of their channels.
struct Panel {
  RowIndex first;
  int64_t height, channel, width;
  float weights[kHeight][kStreams];

  [[nodiscard]] RowIndex row(int64_t t) const { return {first.batch, first.head, first.token + t}; }

  void load(const View<4>& view, float* to) const { simd::load_tile(tile(view), to, kWidth); }
  void store(const View<4>& view, const float* from) const {
    simd::store_tile(tile(view), from, kWidth);
  }

  // Calls `action` with the panel on each of `heads` heads and all channels in turn.
  template <class Action>
  void sweep(const Problem& p, int64_t heads, Action action) {
    const int64_t first_head = first.head;
    for (; first.head < first_head + heads; ++first.head) {
      for (channel = 0; channel < p.channels; channel += kWidth) {
        width = lesser(p.channels - channel, kWidth);
        action();
      }
    }
    first.head = first_head;
  }

  [[nodiscard]] cpu::Tile tile(const View<4>& view) const {
    return cpu::tile_at(view, first.offset(view, channel), {height, view.stride[2]},
                        {width, view.stride[3]});
  }
};

// Calls `action(panel, heads)` for each run of tokens, and each set of heads that share its gates.
template <class Action>
void for_each_panel(const Problem& p, const Context& context, Action action) {
  const int64_t heads = p.shared_gates ? p.heads : 1;
  const int64_t sets = p.shared_gates ? 1 : p.heads;
  const int64_t runs = ceil_div(p.tokens, kHeight);
  const int64_t count = p.batch * sets * runs;
  const int64_t share = ceil_div(kTaskElements, lesser(p.tokens, kHeight) * heads * p.channels + 1);
  cpu::parallel_for(context, ceil_div(count, share), [&](int64_t task) {
    for (int64_t i = task * share; i < lesser((task + 1) * share, count); ++i) {
      Panel panel;
      panel.first = {i / runs / sets, i / runs % sets, i % runs * kHeight};
      panel.height = lesser(p.tokens - panel.first.token, kHeight);
      for (int64_t t = 0; t < panel.height; ++t) p.load_weights(panel.row(t), panel.weights[t]);
      action(panel, heads);
    }
  });
}

void mix(const Problem& p, const Panel& panel) {
  alignas(64) float streams[kStreams][kHeight * kWidth];
  for (int s = 0; s < kStreams; ++s) panel.load(p.streams[s], streams[s]);
  for (int64_t t = 0; t < panel.height; ++t) {
    for (int64_t at = t * kWidth; at < t * kWidth + panel.width; at += kLanes) {
      Floats sum = simd::load(streams[0] + at) * panel.weights[t][0];
      DK_UNROLL for (int s = 1; s < kStreams; ++s) {
        sum = simd::multiply_add(simd::load(streams[s] + at), simd::broadcast(panel.weights[t][s]),
                                 sum);
      }
      simd::store(streams[0] + at, sum);
    }
  }
  panel.store(p.output, streams[0]);
}

void differentiate(const backward::Problem& p, const Panel& panel,
                   float (&dots)[kHeight][kStreams]) {
  alignas(64) float grad[kHeight * kWidth];
  alignas(64) float stream[kHeight * kWidth];
  panel.load(p.grad_output, grad);
  for (int s = 0; s < kStreams; ++s) {
    if (p.grad_gates) panel.load(p.forward.streams[s], stream);
    for (int64_t t = 0; t < panel.height; ++t) {
      Floats dot = {};
      for (int64_t at = t * kWidth; at < t * kWidth + panel.width; at += kLanes) {
        const Floats each = simd::load(grad + at);
        if (p.grad_gates) dot = simd::multiply_add(each, simd::load(stream + at), dot);
        simd::store(stream + at, each * panel.weights[t][s]);
      }
      dots[t][s] += simd::sum_lanes(dot, dot).first;
    }
    if (p.grad_streams[s]) panel.store(p.grad_streams[s], stream);
  }
}

}  // namespace

size_t workspace_bytes(const Problem& /*p*/, const Context& /*context*/) { return 0; }

void run(const Problem& p, const Context& context) {
  for_each_panel(p, context, [&](Panel& panel, int64_t heads) {
    panel.sweep(p, heads, [&] { mix(p, panel); });
  });
}

}  // namespace DK_ISA

namespace backward::DK_ISA {

size_t workspace_bytes(const Problem& /*p*/, const Context& /*context*/) { return 0; }

void run(const Problem& p, const Context& context) {
  using namespace superposition::DK_ISA;  // NOLINT(google-build-using-namespace)
  for_each_panel(p.forward, context, [&](Panel& panel, int64_t heads) {
    float dots[kHeight][kStreams] = {};
    panel.sweep(p.forward, heads, [&] { differentiate(p, panel, dots); });
    for (int64_t t = 0; p.grad_gates && t < panel.height; ++t) {
      p.store_grad_gates(panel.row(t), panel.weights[t], dots[t]);
    }
  });
}

}  // namespace backward::DK_ISA
}  // namespace dk::superposition
