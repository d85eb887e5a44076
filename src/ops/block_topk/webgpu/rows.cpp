// The top-k block choice on WebGPU, for every dtype, layout and number of slots.
#include <string_view>

#include "ops/block_topk/kernels.h"
#include "ops/block_topk/keys.h"
#include "platform/webgpu/loops.h"
#include "platform/webgpu/positions.h"
#include "platform/webgpu/quads.h"

namespace dk::block_topk {
namespace {

constexpr int64_t kPassSlots = 32;
constexpr int kTileQueries = 64;
constexpr int kDecodeThreads = 128;
constexpr int64_t kDecodeMostTokens = 16;
constexpr int64_t kDecodeMostQueries = 1024;

void start(const Problem& p, const Context& context, std::string_view shader, int threads,
           int64_t groups) {
  const int64_t words = webgpu::words_in(p.indices);
  const auto access = webgpu::fixed_if(
      webgpu::is_tuned(context, p.q.dtype) && p.q.dtype == p.centroids.dtype &&
      webgpu::has_quads(p.q, p.channels) && webgpu::has_quads(p.centroids, p.channels));
  webgpu::Launch launch(context, shader, threads);
  webgpu::add_positions(launch, p.positions, p.batch);
  launch.param("batch", p.batch)
      .param("tokens", p.tokens)
      .param("channels", p.channels)
      .param("blocks", p.blocks)
      .param("slots", p.slots)
      .param("scale", p.scale)
      .param("penalty", p.distance_penalty)
      .param("forces_own", p.strict)
      .param("fill_future", p.fill_future)
      .param("index_words", words)
      .input("q", p.q, {p.batch, p.tokens, p.channels}, access)
      .input("centroids", p.centroids, {p.batch, p.blocks, p.channels}, access)
      .output("indices", webgpu::as_words(p.indices), {p.batch, p.tokens, p.slots, words})
      .output("scores", p.scores, {p.batch, p.tokens, p.blocks})
      .run(groups);
}

int64_t passes(const Problem& p) { return greater<int64_t>(ceil_div(p.slots, kPassSlots), 1); }

void run_decode(const Problem& p, const Context& context) {
  const int64_t fours = p.blocks / 4 / kDecodeThreads + 1;
  webgpu::check_loops(context, passes(p) * (fours * (p.channels / 4 + 18) + kPassSlots + 3));
  start(p, context, "ops/block_topk/webgpu/decode.wgsl", kDecodeThreads, p.batch * p.tokens);
}

void run_tiles(const Problem& p, const Context& context) {
  const int64_t tiles = p.blocks / kTileBlocks + 1;
  const int64_t each = p.channels / 3 + (p.scores ? 130 : 64);
  webgpu::check_loops(context, passes(p) * (tiles * each + kPassSlots + 3));
  start(p, context, "ops/block_topk/webgpu/tiles.wgsl", kTileQueries,
        p.batch * ceil_div<int64_t>(p.tokens, kTileQueries));
}

Verdict supports_decode(const Problem& p, const Context& /*context*/) {
  const bool few = p.tokens <= kDecodeMostTokens || p.batch * p.tokens <= kDecodeMostQueries;
  return few ? accepts() : defers("there are enough queries to fill tiles");
}

}  // namespace

constinit const Kernel<Problem> kWebGpuDecode = {.name = "webgpu_decode",
                                                 .backend = Backend::kWebGpu,
                                                 .supports = supports_decode,
                                                 .run = run_decode};
constinit const Kernel<Problem> kWebGpuTiles = {
    .name = "webgpu_tiles", .backend = Backend::kWebGpu, .general = true, .run = run_tiles};

}  // namespace dk::block_topk
