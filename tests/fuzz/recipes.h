// Valid calls of every op and object, with all their options.
#pragma once

#include <array>

#include "scene.h"

namespace dk::fuzz {

// The sequences of a call.
struct Batch {
  // `plain` ones suit a state object: one or more, neither packed nor in slots.
  Batch(Scene& scene, bool plain);

  void add_cu_seqlens(Scene& scene, Field field) const;
  // At times gives the sequences slots, which makes `pool` larger than `count`.
  void add_slots(Scene& scene, const dk_slots*& field, bool allowed, bool stores);
  int64_t take_slot() { return pool++; }

  int64_t rows = 0;     // B
  int64_t tokens = 0;   // T
  int64_t count = 0;    // N
  Integers boundaries;  // If packed.
  Integers lengths;     // Of the first sequences: a huge N has only some.
  int64_t pool = 0;
  int64_t first_valid = 0;
  bool indexed = false;
};

struct Heads {
  explicit Heads(Scene& scene);

  [[nodiscard]] int64_t channels() const { return 2 * key * key_dim + value * value_dim; }
  [[nodiscard]] Integers state_shape(int64_t slots, dk_state_layout layout) const {
    if (layout == DK_STATE_VK) return {slots, value, value_dim, key_dim};
    return {slots, value, key_dim, value_dim};
  }

  int64_t key = 0;    // Hk
  int64_t value = 0;  // Hv
  int64_t key_dim = 0;
  int64_t value_dim = 0;
};

// An optional final state: in place, or apart. `pooled` ones are written only in part.
void add_final_state(Scene& scene, Field field, Field initial, const Integers& shape, bool present,
                     bool pooled, dk_dtype dtype = 0);

// g, beta, a_log, dt_bias and their options, for the structs that have them.
template <class Args>
void add_decay(Scene& scene, Args& args, const Batch& batch, const Heads& heads, bool required) {
  Choices& choose = scene.choose;
  const bool has_g = required || !choose.one_in(4);
  const bool raw = scene.option(args.decay_form, has_g ? choose.below(3) : 0) != DK_DECAY_LOG;
  scene.option(args.lower_bound, args.decay_form == DK_DECAY_BOUNDED ? -5 : 0);
  scene.option(args.head_order, choose.below(2));
  Integers shape = {batch.rows, batch.tokens, heads.value};
  Integers bias = {heads.value};
  if (choose.flag()) {
    shape.push_back(heads.key_dim);
    if (!choose.flag()) bias.push_back(heads.key_dim);
  }
  scene.input(args.g, shape).one_sided(-choose.among({0.125, 1.0, 1.0 / 256, 16.0})).when(has_g);
  scene.input(args.a_log, {heads.value}).when(raw && !choose.one_in(4));
  scene.input(args.dt_bias, bias).when(raw && !choose.one_in(4));
}

// Inputs and outputs, with no states. A state object adds those.
dk_delta_rule_args& stateless_delta_rule(Scene& scene, const Batch& batch, const Heads& heads);
dk_causal_conv_args& stateless_causal_conv(Scene& scene, const Batch& batch, int64_t channels,
                                           int64_t width);
dk_mixer_args& stateless_mixer(Scene& scene, const Batch& batch, const Heads& heads, int64_t width);

// The weight, scales and biases of a matrix, for the structs that have them.
template <class Args>
void add_matrix(Scene& scene, Args& args, int64_t rows, int64_t columns) {
  Choices& choose = scene.choose;
  int64_t group = choose.among({32, 64, 128});
  while (group > 32 && columns % group != 0) group /= 2;
  const bool packed = columns % group == 0 && !choose.one_in(4);
  const int bits = scene.option(args.bits, packed ? choose.among({4, 2, 3, 5, 6, 8}) : 0);
  scene.option(args.group_size, packed ? group : 0);
  const double scale = unit_scale(columns);
  const dk_dtype dtype = scene.any_dtype();
  const dk_dtype words = choose.flag() ? DK_INT32 : DK_UINT32;
  scene.input(args.weight, {rows, packed ? columns / 32 * bits : columns}, packed ? words : dtype)
      .scaled(scale);
  scene.input(args.scales, {rows, columns / group}, dtype).scaled(scale / (1 << bits)).when(packed);
  scene.input(args.biases, {rows, columns / group}, dtype).scaled(scale).when(packed);
}

void delta_rule(Scene& scene);
void delta_rule_backward(Scene& scene);
void delta_rule_summary(Scene& scene);
void causal_conv(Scene& scene);
void causal_conv_backward(Scene& scene);
void linear_attention(Scene& scene);
void linear_attention_backward(Scene& scene);
void mixer(Scene& scene);
void mixer_commit(Scene& scene);
void gated_norm(Scene& scene);
void gated_norm_backward(Scene& scene);
void affine_matmul(Scene& scene);
void block_centroids(Scene& scene);
void block_centroids_backward(Scene& scene);
void block_topk(Scene& scene);
void superposition(Scene& scene);
void superposition_backward(Scene& scene);
void state_step(Scene& scene);
void state_transfer(Scene& scene);
void layer_forward(Scene& scene);
void sizes_alone(Scene& scene);

// Those with the most options come twice.
inline constexpr std::array kRecipes = {delta_rule,
                                        delta_rule,
                                        delta_rule_backward,
                                        delta_rule_summary,
                                        causal_conv,
                                        causal_conv_backward,
                                        linear_attention,
                                        linear_attention_backward,
                                        mixer,
                                        mixer,
                                        mixer_commit,
                                        gated_norm,
                                        gated_norm_backward,
                                        affine_matmul,
                                        block_centroids,
                                        block_centroids_backward,
                                        block_topk,
                                        superposition,
                                        superposition_backward,
                                        state_step,
                                        state_transfer,
                                        layer_forward,
                                        sizes_alone};

// Writes a layer's files, at times spoilt, then loads and runs it.
void load_checkpoint(Choices& choose);

}  // namespace dk::fuzz
