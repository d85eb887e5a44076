// The gated RMS norm on WebGPU, for every dtype and layout.
#include "ops/gated_norm/kernels.h"
#include "platform/webgpu/launch.h"
#include "platform/webgpu/loops.h"

namespace dk::gated_norm {
namespace {

constexpr int kThreads = 128;
constexpr int kLanes = 32;

void run(const Problem& p, const Context& context) {
  if (p.rows == 0) return;
  const webgpu::Shape shape = {p.rows / p.tokens / p.heads, p.tokens, p.heads, p.channels};
  webgpu::check_loops(context, 2 * (p.channels / kLanes));
  webgpu::Launch(context, "ops/gated_norm/webgpu/rows.wgsl", kThreads)
      .constant("LANES", kLanes)
      .param("rows", p.rows)
      .param("tokens", p.tokens)
      .param("heads", p.heads)
      .param("channels", p.channels)
      .param("eps", p.eps)
      .param("weight_shift", p.weight_shift)
      .param("silu", p.gate == DK_NORM_GATE_SILU)
      .input("x", p.x, shape)
      .input("z", p.z, shape)
      .input("residual", p.residual, shape)
      .input("weight", p.weight, {p.channels})
      .input("bias", p.bias, {p.channels})
      .output("y", p.y, shape)
      .output("sum", p.sum, shape)
      .run(ceil_div(p.rows, int64_t{kThreads / kLanes}));
}

}  // namespace

constinit const Kernel<Problem> kWebGpuRows = {
    .name = "webgpu_rows", .backend = Backend::kWebGpu, .general = true, .run = run};

}  // namespace dk::gated_norm
