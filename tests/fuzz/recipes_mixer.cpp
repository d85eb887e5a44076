// The mixer and its commit, over pools with journals, token slots and checkpoints.
#include <algorithm>

#include "ops/mixer/problem.h"
#include "recipes.h"

namespace dk::fuzz {
namespace {

// Often of sizes that the vector kernels take.
Heads mixer_heads(Scene& scene) {
  Heads heads(scene);
  if (scene.choose.flag()) {
    heads.key_dim = round_up<int64_t>(heads.key_dim, 4);
    heads.value_dim = round_up<int64_t>(heads.value_dim, 4);
  }
  return heads;
}

// The pools, and a journal as earlier calls might have left it.
template <class Args>
void add_pools(Scene& scene, Args& args, const Batch& batch, const Heads& heads, int64_t columns,
               bool per_channel, bool journaled) {
  Choices& choose = scene.choose;
  scene.output(args.state, heads.state_shape(batch.pool, args.state_layout)).updated();
  scene.output(args.conv_state, {batch.pool, heads.channels(), columns}).updated();
  const int64_t capacity = choose.between(1, 9);
  const int64_t least = choose.below(capacity + 1);
  const int64_t members = heads.value / std::max<int64_t>(heads.key, 1);
  const dk::mixer::EntryLayout entry(members, heads.key_dim, heads.value_dim, per_channel);
  Tensor& journal = scene
                        .output(args.journal, {batch.pool, heads.key, capacity, entry.width},
                                scene.dtype == DK_FLOAT64 ? DK_FLOAT64 : DK_FLOAT32)
                        .updated()
                        .opaque()
                        .scaled(0.5)
                        .when(journaled);
  journal.inspected = true;
  // Its last axis must be dense.
  const int64_t pitch = entry.width + choose.below(3);
  const Integers strides = {heads.key * capacity * pitch, capacity * pitch, pitch, 1};
  std::copy(strides.begin(), strides.end(), journal.view.strides);
  const int64_t group = std::max<int64_t>(capacity * entry.width, 1);
  const int64_t slot = std::max<int64_t>(group * heads.key, 1);
  journal.integer_at = [=](int64_t index) -> std::optional<int64_t> {
    if (index % group != entry.count) return {};
    return least + index / slot % (capacity - least + 1);
  };
  Integers rejected;
  for (size_t n = 0; n < batch.lengths.size(); ++n) rejected.push_back(choose.below(least + 1));
  scene.indices(args.rejected, {batch.count}, rejected).when(journaled && choose.flag());
}

void add_token_slots(Scene& scene, dk_mixer_args& args, Batch& batch, bool present) {
  const int64_t places = scene.choose.between(1, 4);
  Integers slots;
  for (size_t i = 0; present && i < batch.lengths.size() * places; ++i) {
    slots.push_back(scene.choose.one_in(4) ? batch.first_valid - 1 : batch.take_slot());
  }
  scene.indices(args.token_slots, {batch.count, places}, slots).when(present);
}

// Takes its slots from `batch`, which may be a copy of the call's.
void add_checkpoint_lists(Scene& scene, dk_checkpoints& checkpoints, Batch& batch, bool present) {
  Choices& choose = scene.choose;
  const int64_t places = choose.below(4);
  Integers positions;
  Integers slots;
  for (size_t n = 0; present && n < batch.lengths.size(); ++n) {
    int64_t position = 0;
    for (int64_t j = 0; j < places; ++j) {
      position += choose.below(std::clamp<int64_t>(batch.lengths[n] - position, 0, 65535) + 1);
      positions.push_back(position);
      slots.push_back(choose.one_in(6) ? batch.first_valid - 1 : batch.take_slot());
    }
  }
  scene.indices(checkpoints.positions, {batch.count, places}, positions).when(present);
  scene.indices(checkpoints.slots, {batch.count, places}, slots).when(present);
}

}  // namespace

dk_mixer_args& stateless_mixer(Scene& scene, const Batch& batch, const Heads& heads,
                               int64_t width) {
  Choices& choose = scene.choose;
  auto& args = scene.make<dk_mixer_args>();
  scene.input(args.qkv, {batch.rows, batch.tokens, heads.channels()}, scene.dtype);
  scene.input(args.z, {batch.rows, batch.tokens, heads.value, heads.value_dim}, scene.dtype);
  add_decay(scene, args, batch, heads, true);
  scene.input(args.beta, {batch.rows, batch.tokens, heads.value}).one_sided(1);
  scene.input(args.conv_weight, {heads.channels(), width});
  scene.input(args.conv_bias, {heads.channels()}).when(choose.flag());
  scene.input(args.norm_weight, {heads.value_dim}).when(choose.flag());
  batch.add_cu_seqlens(scene, args.cu_seqlens);
  scene.gradient(args.y, args.z, scene.dtype);
  scene.option(args.key_heads, heads.key);
  scene.number(args.scale, 0.5, choose.flag());
  // With the default epsilons, the norm of a tiny vector magnifies its rounding a thousandfold.
  scene.number(args.qk_eps, 0.25, !scene.wild);
  scene.number(args.eps, 0.25, !scene.wild);
  scene.option(args.weight_shift, args.norm_weight != nullptr ? choose.below(2) : 0);
  scene.option(args.gate_form, choose.below(3));
  scene.option(args.norm_gate, choose.below(2));
  scene.option(args.reserved, 0);
  return args;
}

void mixer(Scene& scene) {
  Choices& choose = scene.choose;
  Batch batch(scene, false);
  const Heads heads = mixer_heads(scene);
  const int64_t width = choose.among({4, 4, 1, 2, 3, 7});
  const int64_t columns = width - 1 + choose.among({0, 0, 1, 5});
  dk_mixer_args& args = stateless_mixer(scene, batch, heads, width);
  scene.option(args.state_layout, choose.below(2));
  const bool stateful = !choose.one_in(8);
  const bool journaled = stateful && choose.flag();
  batch.add_slots(scene, args.slots, stateful, true);
  add_token_slots(scene, args, batch, batch.indexed && !journaled && choose.flag());

  auto& checkpoints = scene.make<dk_checkpoints>();
  const bool saves = stateful && choose.one_in(3);
  const bool own_pools = saves && batch.indexed && !journaled && choose.flag();
  Batch apart = batch;
  apart.pool = batch.first_valid;
  scene.link(args.checkpoints, checkpoints, saves);
  add_checkpoint_lists(scene, checkpoints, own_pools ? batch : apart, saves);
  add_pools(scene, args, batch, heads, columns, args.g->ndim == 4, journaled);
  if (!stateful) args.state = args.conv_state = nullptr;
  const int64_t pool = (own_pools ? batch : apart).pool;
  const dk_dtype wide = choose.one_in(4) ? DK_FLOAT64 : DK_FLOAT32;
  Tensor& state = scene.output(checkpoints.state, heads.state_shape(pool, args.state_layout), wide);
  Tensor& history = scene.output(checkpoints.conv_state, {pool, heads.channels(), columns});
  state.updated().when(saves);
  history.updated().when(saves);
  if (own_pools) {
    scene.of(args.state).alias(state);
    scene.of(args.conv_state).alias(history);
  }
  scene.call("mixer", dk_mixer, dk_mixer_plan, args);
}

void mixer_commit(Scene& scene) {
  Choices& choose = scene.choose;
  Batch batch(scene, true);
  const Heads heads = mixer_heads(scene);
  auto& args = scene.make<dk_mixer_commit_args>();
  scene.option(args.state_layout, choose.below(2));
  scene.option(args.head_order, choose.below(2));
  const bool per_channel = scene.option(args.decay_per_channel, choose.below(2)) != 0;
  batch.add_slots(scene, args.slots, true, true);
  add_pools(scene, args, batch, heads, choose.below(6), per_channel, true);
  scene.call("mixer_commit", dk_mixer_commit, dk_mixer_commit_plan, args);
}

}  // namespace dk::fuzz
