// The convolution on WebGPU.
#include <algorithm>

#include "ops/causal_conv/kernels.h"
#include "ops/causal_conv/webgpu/operands.h"
#include "platform/webgpu/words.h"

namespace dk::causal_conv {
namespace {

constexpr int64_t kGeneralTile = 16;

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
      .input("ring_positions", webgpu::as_words(p.ring_positions), {sequences.count, 2})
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
  const Verdict verdict = supports_blocks(p, context);
  return verdict.kind == Verdict::kAccepts ? supports_general(p, context) : verdict;
}

void run_tiles(const Problem& p, const Context& context) {
  const int64_t blocks = is_along_tokens(p) ? 1 : 2;
  const int64_t tiles = p.sequences.tile_count(4 * blocks);
  declare_blocks(p, context, "ops/causal_conv/webgpu/tiles.wgsl",
                 {p.residual, p.y, {}, blocks, tiles})
      .run(block_groups(p, tiles));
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
