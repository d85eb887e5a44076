// The convolution's backward pass on WebGPU.
#include <algorithm>

#include "ops/causal_conv/webgpu/operands.h"
#include "ops/causal_conv_backward/kernels.h"

namespace dk::causal_conv::backward {
namespace {

constexpr int64_t kTile = 64;
constexpr int64_t kTotalLanes = 8;
// lavapipe ends a thread's loops after 65,535 iterations.
constexpr int64_t kMostIterations = 60000;

// The most iterations that general.wgsl spends on one task.
int64_t task_iterations(const Problem& p) {
  constexpr int64_t kSearch = 32;
  const int64_t width = p.forward.width;
  return (std::max(kTile, p.initial_columns) + 2 * width) * (3 * width + 4) + kSearch;
}

struct Tasks {
  explicit Tasks(const Problem& p) {
    constexpr int64_t kFullThreads = int64_t{1} << 19;  // Twice what the largest GPUs hold.
    const Sequences& sequences = p.forward.sequences;
    tiles = sequences.tile_count(kTile);
    count =
        sequences.count + tiles + (sequences.cu_seqlens ? ceil_div(sequences.tokens, kTile) : 0);
    parts = std::min(count, std::max(ceil_div(kFullThreads, p.forward.channels),
                                     ceil_div(count, kMostIterations / task_iterations(p))));
  }

  int64_t tiles;
  int64_t count;
  int64_t parts;
};

Verdict supports(const Problem& p, const Context& /*context*/) {
  const Verdict verdict = supports_on_webgpu(p.forward.width, p.initial_columns);
  if (verdict.kind != Verdict::kAccepts || task_iterations(p) <= kMostIterations) return verdict;
  return declines("(S + 2 W) (3 W + 4) is above 60,000, the limit on WebGPU");
}

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  if (!p.sums_over_tokens()) return 0;
  return sizeof(float) * Tasks(p).parts * (p.forward.width + 1) * p.forward.channels;
}

void run(const Problem& p, const Context& context) {
  const Sequences& sequences = p.forward.sequences;
  const int64_t channels = p.forward.channels;
  const int64_t width = p.forward.width;
  const Tasks tasks(p);
  View<3> sums;
  if (p.sums_over_tokens()) {
    sums = {context.workspace, DK_FLOAT32, {(width + 1) * channels, channels, 1}};
  }
  const webgpu::Shape sums_shape = {tasks.parts, width + 1, channels};
  const webgpu::Shape shape = {sequences.batch, sequences.tokens, channels};
  declare_channel(p.forward, context, "ops/causal_conv_backward/webgpu/general.wgsl")
      .constant("WIDTH", width)
      .constant("TILE", kTile)
      .param("threads", tasks.parts * channels)
      .param("tiles", tasks.tiles)
      .param("tasks", tasks.count)
      .param("parts", tasks.parts)
      .param("final_columns", p.final_columns)
      .param("grad_columns", p.initial_columns)
      .input("grad_y", p.grad_y, shape)
      .input("grad_final_state", p.grad_final_state, {sequences.count, channels, p.final_columns})
      .output("grad_x", p.grad_x, shape)
      .output("grad_residual", p.grad_residual, shape)
      .output("grad_initial_state", p.grad_initial_state,
              {sequences.count, channels, p.initial_columns})
      .output("sums", sums, sums_shape)
      .run(ceil_div<int64_t>(tasks.parts * channels, kWebGpuThreads));
  if (!sums) return;
  webgpu::Launch(context, "ops/causal_conv_backward/webgpu/totals.wgsl", kWebGpuThreads)
      .constant("LANES", kTotalLanes)
      .param("channels", channels)
      .param("width", width)
      .param("parts", tasks.parts)
      .input("sums", sums, sums_shape)
      .output("grad_weight", p.grad_weight, {channels, width})
      .output("grad_bias", p.grad_bias, {channels})
      .run(ceil_div<int64_t>((width + 1) * channels * kTotalLanes, kWebGpuThreads));
}

}  // namespace

constinit const Kernel<Problem> kWebGpuGeneral = {.name = "webgpu_general",
                                                  .backend = Backend::kWebGpu,
                                                  .general = true,
                                                  .supports = supports,
                                                  .workspace_bytes = workspace_bytes,
                                                  .run = run};

}  // namespace dk::causal_conv::backward
