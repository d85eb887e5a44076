// The convolution on WebGPU.
#include <algorithm>
#include <utility>

#include "ops/causal_conv/kernels.h"
#include "ops/causal_conv/webgpu/operands.h"
#include "platform/webgpu/software.h"

namespace dk::causal_conv {
namespace {

using webgpu::Access;

constexpr int64_t kGeneralTile = 16;
constexpr int64_t kMaxTileWidth = 5;

// Without `whole`, only the states, the first W - 1 outputs and the tokens of no sequence.
void launch_general(const Problem& p, const Context& context, bool whole) {
  const Sequences& sequences = p.sequences;
  const bool has_tiles = whole && p.y && sequences.tokens >= p.width;
  const int64_t tiles = has_tiles ? sequences.tile_count(kGeneralTile) : 0;
  const int64_t gaps = sequences.cu_seqlens && p.y ? ceil_div(sequences.tokens, kGeneralTile) : 0;
  const int64_t threads = (sequences.count + tiles + gaps) * p.channels;
  const webgpu::Shape shape = {sequences.batch, sequences.tokens, p.channels};
  declare_channel(p, context, "ops/causal_conv/webgpu/general.wgsl")
      .constant("TILE", kGeneralTile)
      .param("threads", threads)
      .param("tiles", tiles)
      .param("width", p.width)
      .param("final_columns", p.final_columns)
      .param("ring_size", std::max({p.initial_columns, p.final_columns, int64_t{1}}))
      .param("wide_positions", p.ring_positions.dtype == DK_INT64)
      .input("ring_positions", as_words(p.ring_positions), {sequences.count, 2})
      .input("residual", p.residual, shape)
      .output("y", p.y, shape)
      .output("final_state", p.final_state,
              {std::max<int64_t>(sequences.final_slots, 0), p.channels, p.final_columns})
      .run(ceil_div<int64_t>(threads, kWebGpuThreads));
}

Verdict supports_general(const Problem& p, const Context& /*context*/) {
  return supports_on_webgpu(p.width, p.final_columns);
}

void run_general(const Problem& p, const Context& context) {
  launch_general(p, context, /*whole=*/true);
}

Verdict supports_tiles(const Problem& p, const Context& context) {
  if (!p.y || p.sequences.tokens < std::max<int64_t>(p.width, 2)) {
    return declines("the call is an update");
  }
  if (p.width > kMaxTileWidth) return declines("W is above 5");
  if (p.width != 4 && webgpu::is_software(context)) {
    return declines("a software adapter builds it only for W = 4");
  }
  return supports_general(p, context);
}

void run_tiles(const Problem& p, const Context& context) {
  const Sequences& sequences = p.sequences;
  const bool along_tokens = p.x.stride[1] == 1 && p.x.stride[2] != 1;
  const auto oriented = [&](View<3> view) {
    if (along_tokens) std::swap(view.stride[1], view.stride[2]);
    return view;
  };
  const int64_t last_size = along_tokens ? sequences.tokens : p.channels;
  const webgpu::Shape shape = {sequences.batch, along_tokens ? p.channels : sequences.tokens,
                               last_size};
  const Access access = webgpu::tuned_access(context);
  const int64_t blocks = along_tokens ? 1 : 2;
  const int64_t tiles = sequences.tile_count(4 * blocks);
  const int64_t threads = tiles * ceil_div<int64_t>(p.channels, 4);
  declare_taps(p, context, "ops/causal_conv/webgpu/tiles.wgsl", access)
      .constant("WIDTH", p.width)
      .constant("BLOCKS", blocks)
      .constant("ALONG_TOKENS", along_tokens)
      .constant("ROLLED", webgpu::is_software(context))
      .constant("WHOLE", last_size % 4 == 0)
      .param("threads", threads)
      .param("tiles", tiles)
      .input("x", oriented(p.x), shape, access)
      .input("residual", oriented(p.residual), shape, access)
      .output("y", oriented(p.y), shape, access)
      .run(ceil_div<int64_t>(threads, kWebGpuThreads));
  launch_general(p, context, /*whole=*/false);
}

}  // namespace

constinit const Kernel<Problem> kWebGpuTiles = {.name = "webgpu_tiles",
                                                .backend = Backend::kWebGpu,
                                                .supports = supports_tiles,
                                                .run = run_tiles};

constinit const Kernel<Problem> kWebGpuGeneral = {.name = "webgpu_general",
                                                  .backend = Backend::kWebGpu,
                                                  .general = true,
                                                  .supports = supports_general,
                                                  .run = run_general};

}  // namespace dk::causal_conv
