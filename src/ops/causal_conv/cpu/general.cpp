// The float64 reference, threaded over groups of channels.
#include "ops/causal_conv/cpu/rows.h"
#include "ops/causal_conv/kernels.h"
#include "platform/cpu/threads.h"
#include "platform/cpu/tile.h"

namespace dk::causal_conv {
namespace {

constexpr int64_t kChannelsPerTask = 64;

template <int kRank>
void skip_channels(View<kRank>& view, int axis, int64_t count) {
  view.data = cpu::element_at(view.data, view.dtype, count * view.stride[axis]);
}

void run(const Problem& p, const Context& context) {
  cpu::parallel_for(context, ceil_div(p.channels, kChannelsPerTask), [&](int64_t task) {
    const int64_t first = task * kChannelsPerTask;
    Problem part = p;
    part.channels = lesser(kChannelsPerTask, p.channels - first);
    skip_channels(part.x, 2, first);
    skip_channels(part.residual, 2, first);
    skip_channels(part.y, 2, first);
    skip_channels(part.weight, 0, first);
    skip_channels(part.bias, 0, first);
    skip_channels(part.initial_state, 1, first);
    skip_channels(part.final_state, 1, first);
    kReference.run(part, context);
  });
}

}  // namespace

constinit const Kernel<Problem> kCpuGeneral = {
    .name = "cpu_general", .backend = Backend::kCpu, .general = true, .run = run};

}  // namespace dk::causal_conv
