// The float64 reference, threaded over groups of rows.
#include "ops/affine_matmul/cpu/rows.h"
#include "ops/affine_matmul/kernels.h"
#include "platform/cpu/threads.h"

namespace dk::affine_matmul {
namespace {

constexpr int64_t kRowsPerTask = 16;

void run(const Problem& p, const Context& context) {
  cpu::parallel_for(context, ceil_div(p.rows, kRowsPerTask), [&](int64_t task) {
    multiply_in_float64(p, task * kRowsPerTask, lesser((task + 1) * kRowsPerTask, p.rows));
  });
}

}  // namespace

constinit const Kernel<Problem> kCpuGeneral = {
    .name = "cpu_general", .backend = Backend::kCpu, .general = true, .run = run};

}  // namespace dk::affine_matmul
