// The general CPU centroids and their gradient: any strides and dtypes, threaded over blocks.
#include "ops/block_centroids/kernels.h"
#include "ops/block_centroids/walk.h"
#include "platform/cpu/threads.h"

namespace dk::block_centroids {
namespace {

// Calls `action(row, job, channel, zero)`, where `zero` has the type to compute in.
template <class Action>
void for_each_channel(const Problem& p, const Context& context, Action action) {
  const int64_t jobs = jobs_per_row(p);
  cpu::parallel_for(context, p.batch * jobs, [&](int64_t task) {
    for (int64_t d = 0; d < p.channels; ++d) {
      if (p.keys.dtype == DK_FLOAT64) {
        action(task / jobs, task % jobs, d, 0.0);
      } else {
        action(task / jobs, task % jobs, d, 0.0F);
      }
    }
  });
}

void run(const Problem& p, const Context& context) {
  for_each_channel(p, context, [&](int64_t row, int64_t job, int64_t d, auto zero) {
    const int64_t first = p.positions.first(row);
    if (first >= 0) run_channel<decltype(zero)>(p, row, first, job, d);
  });
}

void run_backward(const backward::Problem& p, const Context& context) {
  if (p.forward.tokens == 0) return;
  for_each_channel(p.forward, context, [&](int64_t row, int64_t block, int64_t d, auto zero) {
    backward::run_channel<decltype(zero)>(p, row, block, d);
  });
}

}  // namespace

constinit const Kernel<Problem> kCpuGeneral = {
    .name = "cpu_general", .backend = Backend::kCpu, .general = true, .run = run};
constinit const Kernel<backward::Problem> backward::kCpuGeneral = {
    .name = "cpu_general", .backend = Backend::kCpu, .general = true, .run = run_backward};

}  // namespace dk::block_centroids
