// The convolution's backward pass on WebGPU. Parts add up their shares of the filter's gradient in
// the workspace, and a last launch adds those in a fixed order, so equal calls give equal bits.
#include <algorithm>

#include "ops/causal_conv/webgpu/operands.h"
#include "ops/causal_conv_backward/kernels.h"

namespace dk::causal_conv::backward {
namespace {

constexpr int64_t kGeneralTile = 64;
constexpr int64_t kSearch = 32;  // Iterations that find a task's sequence
constexpr int64_t kTotalLanes = 8;
constexpr int64_t kFullThreads = int64_t{1} << 17;  // Enough to fill the largest GPUs.
// lavapipe ends a thread's loops after 65,535 iterations.
constexpr int64_t kMostIterations = 59999 + kSearch;
constexpr int64_t kMostTilesEach = 64;

// The most iterations that general.wgsl spends on one task.
int64_t task_iterations(const Problem& p) {
  const int64_t width = p.forward.width;
  const int64_t times = std::max({kGeneralTile, p.initial_columns + width, p.final_columns});
  return (times + 2 * width) * (3 * width + 4) + kSearch;
}

// Enough to fill a GPU with `threads` for each, and to give each at most `most` of the tasks.
int64_t part_count(int64_t tasks, int64_t threads, int64_t most) {
  return std::min(tasks, std::max(ceil_div(kFullThreads, threads), ceil_div(tasks, most)));
}

class Launches {
 public:
  Launches(const Problem& p, const Context& context, bool tiled)
      : p_(p),
        context_(context),
        sequences_(p.forward.sequences),
        channels_(p.forward.channels),
        width_(p.forward.width),
        tiled_(tiled),
        blocks_(is_along_tokens(p.forward) ? 2 : 1),
        tiles_(tiled ? sequences_.tile_count(4 * blocks_) : 0),
        tile_parts_(part_count(tiles_, ceil_div<int64_t>(channels_, 4), kMostTilesEach)),
        general_tiles_(tiled ? sequences_.count : sequences_.tile_count(kGeneralTile)),
        tasks_(sequences_.count + general_tiles_ +
               (sequences_.cu_seqlens ? ceil_div(sequences_.tokens, kGeneralTile) : 0)),
        general_parts_(part_count(tasks_, channels_, kMostIterations / task_iterations(p))) {}

  [[nodiscard]] size_t workspace_bytes() const {
    return p_.sums_over_tokens() ? sizeof(float) * parts() * (width_ + 1) * channels_ : 0;
  }

  void run() const {
    if (tiled_) run_tiles();
    run_general();
    if (p_.sums_over_tokens()) run_totals();
  }

 private:
  [[nodiscard]] int64_t parts() const { return tile_parts_ + general_parts_; }

  // [part, tap or bias, channel], laid out so that neighbouring threads write neighbours.
  [[nodiscard]] View<3> sums_from(int64_t part) const {
    if (!p_.sums_over_tokens()) return {};
    View<3> sums = {context_.workspace, DK_FLOAT32, {(width_ + 1) * channels_, channels_, 1}};
    if (tiled_ && is_along_tokens(p_.forward)) {
      sums = {context_.workspace, DK_FLOAT32, {1, channels_ * parts(), parts()}};
    }
    sums.data = sums.pointer<float>(part);
    return sums;
  }

  void run_tiles() const {
    declare_blocks(p_.forward, context_, "ops/causal_conv_backward/webgpu/tiles.wgsl",
                   {p_.grad_y, p_.grad_x, p_.grad_residual, blocks_, tile_parts_})
        .param("tiles", tiles_)
        .output("sums", sums_from(0), {tile_parts_, width_ + 1, channels_})
        .run(block_groups(p_.forward, tile_parts_));
  }

  void run_general() const {
    const webgpu::Shape shape = {sequences_.batch, sequences_.tokens, channels_};
    declare_channel(p_.forward, context_, "ops/causal_conv_backward/webgpu/general.wgsl")
        .constant("WIDTH", width_)
        .constant("TILE", kGeneralTile)
        .param("ends_only", tiled_)
        .param("threads", general_parts_ * channels_)
        .param("tiles", general_tiles_)
        .param("tasks", tasks_)
        .param("parts", general_parts_)
        .param("final_columns", p_.final_columns)
        .param("grad_columns", p_.initial_columns)
        .input("grad_y", p_.grad_y, shape)
        .input("grad_final_state", p_.grad_final_state,
               {sequences_.count, channels_, p_.final_columns})
        .output("grad_x", p_.grad_x, shape)
        .output("grad_residual", p_.grad_residual, shape)
        .output("grad_initial_state", p_.grad_initial_state,
                {sequences_.count, channels_, p_.initial_columns})
        .output("sums", sums_from(tile_parts_), {general_parts_, width_ + 1, channels_})
        .run(ceil_div<int64_t>(general_parts_ * channels_, kWebGpuThreads));
  }

  void run_totals() const {
    webgpu::Launch(context_, "ops/causal_conv_backward/webgpu/totals.wgsl", kWebGpuThreads)
        .constant("LANES", kTotalLanes)
        .param("channels", channels_)
        .param("width", width_)
        .param("parts", parts())
        .input("sums", sums_from(0), {parts(), width_ + 1, channels_})
        .output("grad_weight", p_.grad_weight, {channels_, width_})
        .output("grad_bias", p_.grad_bias, {channels_})
        .run(ceil_div<int64_t>((width_ + 1) * channels_ * kTotalLanes, kWebGpuThreads));
  }

  const Problem& p_;
  const Context& context_;
  const Sequences& sequences_;
  int64_t channels_, width_;
  bool tiled_;
  int64_t blocks_, tiles_, tile_parts_;            // Of tiles.wgsl
  int64_t general_tiles_, tasks_, general_parts_;  // Of general.wgsl
};

Verdict supports_general(const Problem& p, const Context& /*context*/) {
  const Verdict verdict = supports_on_webgpu(p.forward.width, p.initial_columns);
  if (verdict.kind != Verdict::kAccepts || task_iterations(p) <= kMostIterations) return verdict;
  return declines("(S + 3 W) (3 W + 4) reaches 60,000, the limit on WebGPU");
}

Verdict supports_tiles(const Problem& p, const Context& context) {
  const Verdict verdict = supports_blocks(p.forward, context);
  return verdict.kind == Verdict::kAccepts ? supports_general(p, context) : verdict;
}

template <bool kTiled>
size_t workspace_bytes(const Problem& p, const Context& context) {
  return Launches(p, context, kTiled).workspace_bytes();
}

template <bool kTiled>
void run(const Problem& p, const Context& context) {
  Launches(p, context, kTiled).run();
}

}  // namespace

constinit const Kernel<Problem> kWebGpuTiles = {.name = "webgpu_tiles",
                                                .backend = Backend::kWebGpu,
                                                .supports = supports_tiles,
                                                .workspace_bytes = workspace_bytes<true>,
                                                .run = run<true>};

constinit const Kernel<Problem> kWebGpuGeneral = {.name = "webgpu_general",
                                                  .backend = Backend::kWebGpu,
                                                  .general = true,
                                                  .supports = supports_general,
                                                  .workspace_bytes = workspace_bytes<false>,
                                                  .run = run<false>};

}  // namespace dk::causal_conv::backward
