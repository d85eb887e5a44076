// The centroids on WebGPU, for every dtype and layout.
#include "ops/block_centroids/kernels.h"
#include "ops/block_centroids/walk.h"
#include "platform/webgpu/loops.h"
#include "platform/webgpu/positions.h"
#include "platform/webgpu/quads.h"

namespace dk::block_centroids {
namespace {

constexpr int kThreads = 64;

void run(const Problem& p, const Context& context) {
  const int64_t jobs = jobs_per_row(p);
  const webgpu::Shape state = {p.batch, 2, p.channels};
  const View<1> error_flag = {context.error_flag, context.error_flag != nullptr ? DK_INT32 : 0};
  webgpu::check_loops(context, lesser(p.tokens, 2 * p.positions.block_size) / 8);
  webgpu::Launch launch(context, "ops/block_centroids/webgpu/rows.wgsl", kThreads);
  webgpu::add_positions(launch, p.positions, p.batch);
  launch.param("batch", p.batch)
      .param("tokens", p.tokens)
      .param("channels", p.channels)
      .param("blocks", p.blocks)
      .param("jobs", jobs)
      .param("pad_zeros", p.pad_zeros)
      .param("in_place", p.final_state.data == p.initial_state.data)
      .input("keys", p.keys, {p.batch, p.tokens, p.channels},
             webgpu::fixed_if(webgpu::is_tuned(context, p.keys.dtype) &&
                              webgpu::has_quads(p.keys, p.channels)))
      .input("initial_state", p.initial_state, state)
      .output("final_state", p.final_state, state)
      .output("centroids", p.centroids, {p.batch, p.blocks, p.channels})
      .output("error_flag", error_flag, {1})
      .run(ceil_div<int64_t>(p.batch * jobs * ceil_div<int64_t>(p.channels, 4), kThreads));
}

}  // namespace

constinit const Kernel<Problem> kWebGpuRows = {
    .name = "webgpu_rows", .backend = Backend::kWebGpu, .general = true, .run = run};

}  // namespace dk::block_centroids
