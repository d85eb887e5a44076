// The delta rule, the convolution and linear attention.
#include <algorithm>

#include "recipes.h"

namespace dk::fuzz {
namespace {

// All that the rule and its summary share.
template <class Args>
void add_keys_and_gates(Scene& scene, Args& args, const Batch& batch, const Heads& heads,
                        bool gates_on_values) {
  Choices& choose = scene.choose;
  scene.input(args.k, {batch.rows, batch.tokens, heads.key, heads.key_dim}, scene.dtype)
      .scaled(unit_scale(heads.key_dim));
  scene.input(args.v, {batch.rows, batch.tokens, heads.value, heads.value_dim}, scene.dtype);
  add_decay(scene, args, batch, heads, false);
  const auto gate = [&](Field field, bool per_channel, int64_t channels) -> Tensor& {
    Integers shape = {batch.rows, batch.tokens, heads.value};
    if (per_channel) shape.push_back(channels);
    return scene.input(field, shape).one_sided(1);
  };
  const bool separate = choose.one_in(3);
  gate(args.beta, gates_on_values && choose.one_in(4), heads.value_dim)
      .when(!separate && !choose.one_in(8));
  gate(args.erase, choose.flag(), heads.key_dim).when(separate && !choose.one_in(4));
  gate(args.write, choose.flag(), heads.value_dim).when(separate && !choose.one_in(4));
  gate(args.value_decay, true, heads.value_dim)
      .one_sided(-0.125)
      .when(gates_on_values && choose.one_in(6));
  scene.option(args.gate_form, args.beta || args.erase || args.write ? choose.below(3) : 0);
  const bool normalizes = scene.option(args.normalize_qk, choose.below(2)) != 0;
  scene.number(args.qk_eps, 0.01, normalizes && choose.flag());
  batch.add_cu_seqlens(scene, args.cu_seqlens);
}

dk_delta_rule_args& rule_with_states(Scene& scene, Batch& batch, const Heads& heads, bool stores) {
  dk_delta_rule_args& args = stateless_delta_rule(scene, batch, heads);
  scene.option(args.state_layout, scene.choose.below(2));
  batch.add_slots(scene, args.slots, true, stores);
  const Integers shape = heads.state_shape(batch.pool, args.state_layout);
  scene.input(args.initial_state, shape).when(!scene.choose.one_in(4));
  add_final_state(scene, args.final_state, args.initial_state, shape, stores, batch.indexed);
  return args;
}

dk_causal_conv_args& conv_with_states(Scene& scene, Batch& batch, bool forwards) {
  Choices& choose = scene.choose;
  const int64_t channels = scene.size();
  const int64_t width = choose.one_in(8) ? scene.size() : choose.between(1, 5);
  dk_causal_conv_args& args = stateless_causal_conv(scene, batch, channels, width);
  const bool state_only = choose.one_in(12);
  if (state_only) {
    args.weight = args.bias = args.residual = args.y = nullptr;
    args.activation = DK_ACTIVATION_IDENTITY;
  }
  const bool stores = forwards && (state_only || !choose.one_in(4));
  batch.add_slots(scene, args.slots, true, stores);
  const bool ring = stores && choose.one_in(4);
  Integers positions;
  for (size_t n = 0; n < batch.lengths.size(); ++n) positions.push_back(choose.hostile());
  scene.indices(args.ring_positions, {batch.count}, positions).when(ring);
  Integers shape = {batch.pool, channels, width - (ring ? 0 : 1) + choose.among({0, 0, 1, 9})};
  scene.input(args.initial_state, shape).when(!choose.one_in(4));
  if (!ring && choose.one_in(4)) shape[2] = width - 1 + choose.below(4);
  add_final_state(scene, args.final_state, args.initial_state, shape, stores, batch.indexed);
  return args;
}

dk_linear_attention_args& attention(Scene& scene, const Batch& batch, bool forwards) {
  Choices& choose = scene.choose;
  auto& args = scene.make<dk_linear_attention_args>();
  const int64_t key_dim = scene.size();
  const int64_t value_dim = scene.size();
  const int64_t heads = scene.few(4);
  const Integers keys = {batch.rows, batch.tokens, heads, key_dim};
  scene.input(args.q, keys, scene.dtype).scaled(unit_scale(key_dim));
  scene.input(args.k, keys, scene.dtype).when(!choose.one_in(3));
  scene.input(args.v, {batch.rows, batch.tokens, choose.one_in(3) ? 1 : heads, value_dim},
              scene.dtype);
  const int64_t decay = choose.below(4);
  scene.input(args.g, decay == 1 ? Integers{heads} : Integers{batch.rows, batch.tokens, heads})
      .one_sided(-choose.among({0.125, 1.0 / 256, 16.0}))
      .when(decay == 1 || decay == 2);
  scene.input(args.decay, {heads}).scaled(choose.among({1.0, 1.0, 0.0})).when(decay == 3);
  batch.add_cu_seqlens(scene, args.cu_seqlens);
  const Integers states = {batch.count, heads, key_dim, value_dim};
  scene.input(args.initial_state, states).when(choose.flag());
  scene.output(args.o, {batch.rows, batch.tokens, heads, value_dim}, scene.dtype).when(forwards);
  add_final_state(scene, args.final_state, args.initial_state, states, forwards && choose.flag(),
                  false);
  scene.output(args.history, {batch.rows, batch.tokens, heads, key_dim, value_dim})
      .when(forwards && choose.one_in(6));
  scene.number(args.scale, 0.5, choose.flag());
  scene.option(args.strict, choose.below(2));
  scene.option(args.decay_last, choose.below(2));
  return args;
}

}  // namespace

dk_delta_rule_args& stateless_delta_rule(Scene& scene, const Batch& batch, const Heads& heads) {
  auto& args = scene.make<dk_delta_rule_args>();
  add_keys_and_gates(scene, args, batch, heads, true);
  scene.input(args.q, scene.of(args.k).shape(), scene.dtype);
  scene.gradient(args.o, args.v, scene.dtype);
  scene.number(args.scale, 0.5, scene.choose.flag());
  return args;
}

void delta_rule(Scene& scene) {
  Batch batch(scene, false);
  const Heads heads(scene);
  scene.call("delta_rule", dk_delta_rule, dk_delta_rule_plan,
             rule_with_states(scene, batch, heads, !scene.choose.one_in(4)));
}

void delta_rule_backward(Scene& scene) {
  Batch batch(scene, false);
  const Heads heads(scene);
  dk_delta_rule_args& forward = rule_with_states(scene, batch, heads, false);
  forward.o = nullptr;
  auto& args = scene.make<dk_delta_rule_backward_args>();
  scene.link(args.forward, forward);
  const Integers states = heads.state_shape(batch.count, forward.state_layout);
  scene.input(args.grad_o, scene.of(forward.v).shape(), scene.dtype);
  scene.input(args.grad_final_state, states).when(scene.choose.flag());
  scene.gradient(args.grad_q, forward.q, scene.dtype);
  scene.gradient(args.grad_k, forward.k, scene.dtype);
  scene.gradient(args.grad_v, forward.v, scene.dtype);
  scene.optional_gradient(args.grad_g, forward.g);
  scene.optional_gradient(args.grad_beta, forward.beta);
  scene.optional_gradient(args.grad_erase, forward.erase);
  scene.optional_gradient(args.grad_write, forward.write);
  scene.optional_gradient(args.grad_value_decay, forward.value_decay);
  scene.optional_gradient(args.grad_a_log, forward.a_log);
  scene.optional_gradient(args.grad_dt_bias, forward.dt_bias);
  scene.output(args.grad_initial_state, states).when(scene.choose.flag());
  scene.call("delta_rule_backward", dk_delta_rule_backward, dk_delta_rule_backward_plan, args);
}

void delta_rule_summary(Scene& scene) {
  const Batch batch(scene, false);
  Heads heads(scene);
  // The transition has K columns, for which the sizes' budget has not paid.
  if (!scene.extreme) heads.key_dim = std::min(heads.key_dim, 4 * heads.value_dim + 16);
  auto& args = scene.make<dk_delta_rule_summary_args>();
  add_keys_and_gates(scene, args, batch, heads, false);
  scene.option(args.state_layout, scene.choose.below(2));
  const dk_dtype dtype = scene.choose.one_in(4) ? DK_FLOAT64 : DK_FLOAT32;
  scene.output(args.transition, {batch.count, heads.value, heads.key_dim, heads.key_dim}, dtype);
  scene.output(args.offset, heads.state_shape(batch.count, args.state_layout), dtype);
  scene.call("delta_rule_summary", dk_delta_rule_summary, dk_delta_rule_summary_plan, args);
}

dk_causal_conv_args& stateless_causal_conv(Scene& scene, const Batch& batch, int64_t channels,
                                           int64_t width) {
  Choices& choose = scene.choose;
  auto& args = scene.make<dk_causal_conv_args>();
  const Integers shape = {batch.rows, batch.tokens, channels};
  scene.input(args.x, shape, scene.dtype);
  scene.input(args.weight, {channels, width});
  scene.input(args.bias, {channels}).when(choose.flag());
  scene.input(args.residual, shape, scene.dtype).when(choose.one_in(3));
  batch.add_cu_seqlens(scene, args.cu_seqlens);
  Integers ids;
  for (int runs = choose.between(1, 4); runs > 0; --runs) {
    const int64_t length = choose.between(1, 20);
    ids.insert(ids.end(), length, choose.between(-1, 3));
  }
  scene.indices(args.seq_idx, {batch.rows, batch.tokens}, ids).when(choose.one_in(4));
  scene.output(args.y, shape, scene.dtype);
  scene.option(args.activation, choose.below(3));
  scene.option(args.reserved, 0);
  return args;
}

void causal_conv(Scene& scene) {
  Batch batch(scene, false);
  scene.call("causal_conv", dk_causal_conv, dk_causal_conv_plan,
             conv_with_states(scene, batch, true));
}

void causal_conv_backward(Scene& scene) {
  Choices& choose = scene.choose;
  Batch batch(scene, false);
  dk_causal_conv_args& forward = conv_with_states(scene, batch, false);
  forward.y = nullptr;
  auto& args = scene.make<dk_causal_conv_backward_args>();
  scene.link(args.forward, forward);
  const bool filters = forward.weight != nullptr;
  scene.input(args.grad_y, scene.of(forward.x).shape(), scene.dtype).when(filters);
  const auto per_sequence = [&](Field state) {
    Integers shape = scene.of(state).shape();
    shape[0] = batch.count;
    return shape;
  };
  scene.input(args.grad_final_state, per_sequence(forward.final_state))
      .when(!filters || choose.flag());
  scene.gradient(args.grad_x, forward.x, scene.dtype).when(!choose.one_in(4));
  scene.optional_gradient(args.grad_weight, forward.weight);
  scene.optional_gradient(args.grad_bias, forward.bias);
  scene.gradient(args.grad_residual, forward.x, scene.dtype).when(filters && choose.one_in(3));
  scene.output(args.grad_initial_state, per_sequence(forward.initial_state)).when(choose.flag());
  scene.call("causal_conv_backward", dk_causal_conv_backward, dk_causal_conv_backward_plan, args);
}

void linear_attention(Scene& scene) {
  const Batch batch(scene, false);
  scene.call("linear_attention", dk_linear_attention, dk_linear_attention_plan,
             attention(scene, batch, true));
}

void linear_attention_backward(Scene& scene) {
  Choices& choose = scene.choose;
  const Batch batch(scene, false);
  dk_linear_attention_args& forward = attention(scene, batch, false);
  auto& args = scene.make<dk_linear_attention_backward_args>();
  scene.link(args.forward, forward);
  const Integers states = scene.of(forward.initial_state).shape();
  scene.input(args.grad_o, scene.of(forward.o).shape(), scene.dtype);
  scene.input(args.grad_final_state, states).when(choose.flag());
  scene.input(args.grad_history, scene.of(forward.history).shape()).when(choose.one_in(6));
  scene.gradient(args.grad_q, forward.q, scene.dtype);
  scene.gradient(args.grad_k, forward.k, scene.dtype);
  scene.gradient(args.grad_v, forward.v, scene.dtype);
  scene.optional_gradient(args.grad_g, forward.g);
  scene.optional_gradient(args.grad_decay, forward.decay);
  scene.output(args.grad_initial_state, states).when(choose.flag());
  scene.call("linear_attention_backward", dk_linear_attention_backward,
             dk_linear_attention_backward_plan, args);
}

}  // namespace dk::fuzz
