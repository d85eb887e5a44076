#include "ops/block_topk/problem.h"

#include "core/arguments.h"
#include "core/error.h"
#include "core/numbers.h"

namespace dk::block_topk {
namespace {

// With `strict`, a query's own block is written even if it has no centroid.
void check_own_blocks_fit(const Problem& p) {
  const bool readable = p.positions.offsets && p.device.type == DK_DEVICE_CPU;
  for (int64_t row = 0; row < (readable ? p.batch : 1); ++row) {
    const int64_t own =
        p.field(readable ? p.positions.first(row) : p.positions.offset, p.tokens - 1).own;
    if (own > INT32_MAX) {
      fail(DK_ERROR_DTYPE, "indices: expected int64 for block ", own, ", got int32");
    }
  }
}

}  // namespace

Problem validate(const dk_block_topk_args& args) {
  Problem p;
  p.strict = args.strict != 0;
  p.fill_future = args.fill_future != 0;
  p.distance_penalty = read_finite("distance_penalty", args.distance_penalty);
  require("q", args.q);
  require("centroids", args.centroids);

  Arguments arguments;
  arguments.input(p.q, "q", args.q, {kFloating, "B, T, D", {kAnySize, kAnySize, kAnySize}});
  p.batch = args.q->shape[0];
  p.tokens = args.q->shape[1];
  p.channels = size_at_least("q", *args.q, 2, "D", 1);
  p.device = arguments.device();
  p.scale = read_scale(args.scale, p.channels);
  arguments.input(p.centroids, "centroids", args.centroids,
                  {kFloating, "B, N, D", {p.batch, kAnySize, p.channels}});
  p.blocks = args.centroids->shape[1];
  if (p.blocks > INT32_MAX) fail(DK_ERROR_SHAPE, "centroids: expected N < 2^31, got ", p.blocks);
  p.positions = read_positions(arguments, p.batch, args.block_size, args.offset, args.offsets);

  require("indices", args.indices);
  arguments.output(p.indices, "indices", args.indices,
                   {kIndices, "B, T, K", {p.batch, p.tokens, kAnySize}});
  p.slots = args.indices->shape[2];
  if (p.fill_future && p.slots > p.blocks) {
    fail(DK_ERROR_SHAPE, "indices: expected K <= N = ", p.blocks,
         " with fill_future, got K = ", p.slots);
  }
  if (p.strict && p.indices.dtype == DK_INT32) check_own_blocks_fit(p);
  arguments.output(p.scores, "scores", args.scores,
                   {kFloating, "B, T, N", {p.batch, p.tokens, p.blocks}});
  return p;
}

}  // namespace dk::block_topk
