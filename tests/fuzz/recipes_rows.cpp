// The ops without sequences: the norm, the projections and the block index.
#include <algorithm>

#include "recipes.h"

namespace dk::fuzz {
namespace {

// An output with the shape of `source`, and at times its view.
void add_output_or_reuse(Scene& scene, Field field, Field source, dk_dtype dtype, bool present) {
  add_final_state(scene, field, source, scene.of(source).shape(), present, false, dtype);
}

dk_gated_norm_args& norm_inputs(Scene& scene) {
  Choices& choose = scene.choose;
  auto& args = scene.make<dk_gated_norm_args>();
  const int64_t channels = scene.size();
  Integers shape = {channels};
  for (int axes = choose.below(4); axes > 0; --axes) {
    shape.insert(shape.begin(), choose.flag() ? scene.size_or_zero() : scene.few(4));
  }
  scene.input(args.x, shape, scene.dtype);
  scene.input(args.z, shape);
  scene.input(args.weight, {channels}).when(choose.flag());
  scene.input(args.bias, {channels}).when(choose.flag());
  // Smaller than x, so that no sum vanishes.
  scene.input(args.residual, shape).scaled(0.125).when(choose.flag());
  scene.number(args.eps, 0.01, choose.flag());
  scene.option(args.weight_shift, args.weight != nullptr ? choose.below(2) : 0);
  scene.option(args.gate, choose.below(2));
  scene.option(args.reserved, 0);
  return args;
}

// Returns the number of blocks that the rows reach.
template <class Args>
int64_t add_positions(Scene& scene, Args& args, int64_t rows, int64_t tokens, bool from_zero) {
  Choices& choose = scene.choose;
  scene.option(args.block_size,
               choose.one_in(16) ? int64_t{1} << 56 : choose.among({4, 1, 3, 16, 64}));
  scene.option(args.offset, from_zero || !choose.flag() ? 0 : choose.below(200));
  Integers offsets(3);
  for (int64_t& offset : offsets) offset = choose.between(-8, 100);
  scene.indices(args.offsets, {rows}, offsets).when(!from_zero && choose.one_in(3));
  const int64_t furthest = args.offsets ? *std::max_element(offsets.begin(), offsets.end()) : 0;
  return (args.offset + std::max<int64_t>(furthest, 0) + tokens - 1) / args.block_size + 1;
}

// `blocks` gets the shape of the centroids.
dk_block_centroids_args& centroid_inputs(Scene& scene, bool forwards, Integers& blocks) {
  auto& args = scene.make<dk_block_centroids_args>();
  const int64_t rows = scene.few(3);
  const int64_t channels = scene.size();
  const int64_t tokens = scene.size_or_zero();
  scene.input(args.keys, {rows, tokens, channels}, scene.dtype);
  const int64_t reached = add_positions(scene, args, rows, tokens, !forwards);
  blocks = {rows, reached + scene.choose.below(3), channels};
  scene.option(args.pad_zeros, scene.choose.below(2));
  const dk_dtype wide = scene.dtype == DK_FLOAT64 ? DK_FLOAT64 : DK_FLOAT32;
  scene.input(args.initial_state, {rows, 2, channels}, wide)
      .when(forwards && (args.offset != 0 || args.offsets != nullptr || scene.choose.flag()));
  add_final_state(scene, args.final_state, args.initial_state, {rows, 2, channels},
                  forwards && scene.choose.flag(), true, wide);
  return args;
}

dk_superposition_args& stream_inputs(Scene& scene) {
  auto& args = scene.make<dk_superposition_args>();
  const Integers shape = {scene.few(3), scene.few(4), scene.size_or_zero(), scene.size()};
  scene.input(args.local, shape, scene.dtype);
  scene.input(args.sparse, shape, scene.dtype);
  scene.input(args.compressed, shape, scene.dtype);
  Integers gates = {shape[0], shape[1], shape[2], 3};
  if (scene.choose.flag()) gates.erase(gates.begin() + 1);
  const int64_t kind = scene.choose.below(3);
  scene.input(args.logits, gates).when(kind == 1);
  scene.input(args.weights, gates).when(kind == 2);
  return args;
}

}  // namespace

void gated_norm(Scene& scene) {
  dk_gated_norm_args& args = norm_inputs(scene);
  add_output_or_reuse(scene, args.y, args.x, scene.dtype, true);
  add_output_or_reuse(scene, args.sum, args.residual, 0, scene.choose.flag());
  scene.call("gated_norm", dk_gated_norm, dk_gated_norm_plan, args);
}

void gated_norm_backward(Scene& scene) {
  dk_gated_norm_args& forward = norm_inputs(scene);
  auto& args = scene.make<dk_gated_norm_backward_args>();
  scene.link(args.forward, forward);
  const Integers shape = scene.of(forward.x).shape();
  scene.input(args.grad_y, shape, scene.dtype);
  scene.input(args.grad_sum, shape).when(scene.choose.flag());
  add_output_or_reuse(scene, args.grad_x, args.grad_y, scene.dtype, true);
  scene.gradient(args.grad_z, forward.z);
  scene.optional_gradient(args.grad_weight, forward.weight);
  scene.optional_gradient(args.grad_bias, forward.bias);
  scene.optional_gradient(args.grad_residual, forward.residual);
  scene.call("gated_norm_backward", dk_gated_norm_backward, dk_gated_norm_backward_plan, args);
}

void affine_matmul(Scene& scene) {
  Choices& choose = scene.choose;
  auto& args = scene.make<dk_affine_matmul_args>();
  const int64_t tokens = choose.flag() ? scene.size_or_zero() : scene.few(4);
  const int64_t depth = choose.one_in(3) ? scene.size() : 32 * scene.few(40);
  const int64_t rows = scene.size();
  scene.input(args.x, {tokens, depth}, scene.dtype);
  add_matrix(scene, args, rows, depth);
  scene.output(args.y, {tokens, rows});
  scene.option(args.constant_weights, choose.below(2));
  scene.call("affine_matmul", dk_affine_matmul, dk_affine_matmul_plan, args);
}

void block_centroids(Scene& scene) {
  Integers blocks;
  dk_block_centroids_args& args = centroid_inputs(scene, true, blocks);
  scene.output(args.centroids, blocks).updated();
  scene.call("block_centroids", dk_block_centroids, dk_block_centroids_plan, args);
}

void block_centroids_backward(Scene& scene) {
  Integers blocks;
  dk_block_centroids_args& forward = centroid_inputs(scene, false, blocks);
  auto& args = scene.make<dk_block_centroids_backward_args>();
  scene.link(args.forward, forward);
  scene.input(args.grad_centroids, blocks);
  scene.gradient(args.grad_keys, forward.keys, scene.dtype);
  scene.call("block_centroids_backward", dk_block_centroids_backward,
             dk_block_centroids_backward_plan, args);
}

void block_topk(Scene& scene) {
  Choices& choose = scene.choose;
  auto& args = scene.make<dk_block_topk_args>();
  const int64_t rows = scene.few(3);
  const int64_t blocks = scene.size_or_zero();
  const int64_t tokens = scene.size_or_zero();
  const int64_t channels = scene.size();
  scene.input(args.q, {rows, tokens, channels}, scene.dtype);
  scene.input(args.centroids, {rows, blocks, channels});
  add_positions(scene, args, rows, tokens, false);
  if (choose.flag() && args.block_size <= 64) args.offset = blocks * args.block_size;
  scene.option(args.strict, choose.below(2));
  const bool fills = scene.option(args.fill_future, choose.below(2)) != 0;
  const int64_t slots = choose.one_in(4) ? choose.below(140) : choose.below(10);
  scene.option(args.distance_penalty, choose.among({0.0, 0.0, 0.5, -0.5}));
  scene.number(args.scale, 0.25, !choose.one_in(4));
  // Scores that are not exact in float32 may rank otherwise.
  const bool exact = args.distance_penalty == 0 && args.scale != nullptr && channels <= 512;
  scene
      .output(args.indices, {rows, tokens, fills ? std::min(slots, blocks) : slots},
              choose.flag() ? DK_INT32 : DK_INT64)
      .opaque(!exact);
  scene.output(args.scores, {rows, tokens, blocks}).when(choose.flag());
  scene.call("block_topk", dk_block_topk, dk_block_topk_plan, args);
}

void superposition(Scene& scene) {
  dk_superposition_args& args = stream_inputs(scene);
  add_output_or_reuse(scene, args.output, args.local, scene.dtype, true);
  scene.call("superposition", dk_superposition, dk_superposition_plan, args);
}

void superposition_backward(Scene& scene) {
  dk_superposition_args& forward = stream_inputs(scene);
  auto& args = scene.make<dk_superposition_backward_args>();
  scene.link(args.forward, forward);
  scene.input(args.grad_output, scene.of(forward.local).shape(), scene.dtype);
  for (const dk_tensor** field : {&args.grad_local, &args.grad_sparse, &args.grad_compressed}) {
    scene.gradient(*field, forward.local, scene.dtype).when(!scene.choose.one_in(4));
  }
  scene.optional_gradient(args.grad_logits, forward.logits);
  scene.optional_gradient(args.grad_weights, forward.weights);
  scene.call("superposition_backward", dk_superposition_backward, dk_superposition_backward_plan,
             args);
}

}  // namespace dk::fuzz
