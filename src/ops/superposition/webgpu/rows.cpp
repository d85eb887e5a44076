// The stream superposition on WebGPU, for every dtype and layout.
#include <algorithm>

#include "ops/superposition/kernels.h"
#include "platform/webgpu/quads.h"

namespace dk::superposition {
namespace {

constexpr int kThreads = 256;

void run(const Problem& p, const Context& context) {
  const webgpu::Shape shape = {p.batch, p.heads, p.tokens, p.channels};
  const auto has_quads = [&](const View<4>& view) { return webgpu::has_quads(view, p.channels); };
  const auto access =
      webgpu::fixed_if(has_quads(p.output) && std::ranges::all_of(p.streams, has_quads));
  webgpu::Launch(context, "ops/superposition/webgpu/rows.wgsl", kThreads)
      .param("rows", p.rows())
      .param("heads", p.heads)
      .param("tokens", p.tokens)
      .param("channels", p.channels)
      .param("softmax", p.softmax)
      .input("local", p.streams[0], shape, access)
      .input("sparse", p.streams[1], shape, access)
      .input("compressed", p.streams[2], shape, access)
      .input("gates", p.gates, {p.batch, p.heads, p.tokens, kStreams})
      .output("out", p.output, shape, access)
      .run(ceil_div<int64_t>(p.rows() * ceil_div<int64_t>(p.channels, 4), kThreads));
}

}  // namespace

constinit const Kernel<Problem> kWebGpuRows = {
    .name = "webgpu_rows", .backend = Backend::kWebGpu, .general = true, .run = run};

}  // namespace dk::superposition
