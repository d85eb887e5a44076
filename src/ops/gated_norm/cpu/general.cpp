// The float64 reference, threaded over groups of rows.
#include "ops/gated_norm/cpu/rows.h"
#include "ops/gated_norm/reference.h"
#include "platform/cpu/threads.h"

namespace dk::gated_norm {
namespace {

constexpr int64_t kElementsPerTask = 4096;

void run(const Problem& p, const Context& context) {
  const int64_t rows = ceil_div(kElementsPerTask, p.channels);
  cpu::parallel_for(context, ceil_div(p.rows, rows), [&](int64_t task) {
    reference::run_rows(p, task * rows, lesser((task + 1) * rows, p.rows));
  });
}

}  // namespace

constinit const Kernel<Problem> kCpuGeneral = {
    .name = "cpu_general", .backend = Backend::kCpu, .general = true, .run = run};

}  // namespace dk::gated_norm
