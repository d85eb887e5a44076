// The state and layer objects.
#include <algorithm>

#include "recipes.h"
#include "trial.h"

namespace dk::fuzz {
namespace {

// A state's two tensors, outside any struct of the library.
struct Pair {
  size_t struct_size;
  const dk_tensor* recurrent;
  const dk_tensor* history;
  int64_t offset;
};

template <class Config>
Config& make_config(Scene& scene, const Heads& heads, int64_t width) {
  auto& config = scene.make<Config>();
  scene.option(config.key_heads, heads.key);
  scene.option(config.value_heads, heads.value);
  scene.option(config.key_dim, heads.key_dim);
  scene.option(config.value_dim, heads.value_dim);
  scene.option(config.conv_width, width);
  scene.option(config.device.index, 0);
  return config;
}

dk_state_config& state_config(Scene& scene, int64_t rows, const Heads& heads, int64_t width) {
  auto& config = make_config<dk_state_config>(scene, heads, width);
  scene.option(config.batch, rows);
  scene.option(config.dtype, scene.dtype);
  scene.option(config.state_layout, scene.choose.below(2));
  return config;
}

dk_status create_state(const dk_state_config& config, std::shared_ptr<dk_state>& state) {
  dk_state* made = nullptr;
  const dk_status status = dk_state_create(&config, &made);
  expect((made != nullptr) == (status == DK_OK), "a state is made or refused");
  state.reset(made, dk_state_destroy);
  return status;
}

// Has the subject prepare a state with imported values.
const dk_state_config& add_state(Scene& scene, int64_t rows, const Heads& heads, int64_t width) {
  const dk_state_config& config = state_config(scene, rows, heads, width);
  auto& pair = scene.make<Pair>();
  scene.input(pair.recurrent, heads.state_shape(rows, config.state_layout));
  scene.input(pair.history, {rows, heads.channels(), width - 1});
  scene.option(pair.offset, scene.choose.below(100));
  scene.subject.prepare = [&config, &pair, &state = scene.subject.state] {
    const dk_status status = create_state(config, state);
    if (status != DK_OK) return status;
    return dk_state_import(state.get(), pair.recurrent, pair.history, pair.offset, nullptr);
  };
  return config;
}

// Checks the offset too, and puts it back for the next run. `tokens` has T on axis 1, if it counts.
dk_status advance(dk_state* state, const dk_tensor* tokens, const std::function<dk_status()>& run) {
  int64_t before = 0;
  int64_t after = 0;
  dk_state_get_offset(state, &before);
  const dk_status status = run();
  dk_state_get_offset(state, &after);
  expect(after - before == (status == DK_OK && tokens != nullptr ? tokens->shape[1] : 0),
         "the offset counts the tokens of calls that succeed");
  dk_state_set_offset(state, before);
  return status;
}

template <class Args>
void call_on_state(Scene& scene, const char* op,
                   dk_status (*run)(dk_state*, const Args*, const dk_call*),
                   dk_status (*plan)(const dk_state*, const Args*, const dk_call*, dk_plan*),
                   const Args& args, const dk_tensor* tokens) {
  Subject& subject = scene.subject;
  subject.op = op;
  subject.run = [&subject, &args, run, tokens](const dk_call* call) {
    dk_state* state = subject.state.get();
    return advance(state, tokens, [&] { return run(state, &args, call); });
  };
  subject.plan = [&subject, &args, plan](const dk_call* call, dk_plan* planned) {
    return plan(subject.state.get(), &args, call, planned);
  };
}

const dk_layer_weights& layer_weights(Scene& scene, const Heads& heads, int64_t width,
                                      int64_t hidden) {
  auto& weights = scene.make<dk_layer_weights>();
  const auto projection = [&](const dk_projection*& field, int64_t rows, int64_t columns) {
    auto& matrix = scene.make<dk_projection>();
    add_matrix(scene, matrix, rows, columns);
    scene.link(field, matrix);
  };
  const int64_t channels = heads.channels();
  projection(weights.in_proj_qkv, channels, hidden);
  projection(weights.in_proj_z, heads.value * heads.value_dim, hidden);
  projection(weights.in_proj_a, heads.value, hidden);
  projection(weights.in_proj_b, heads.value, hidden);
  projection(weights.out_proj, hidden, heads.value * heads.value_dim);
  Integers taps = {channels, width};
  if (const int64_t axis = scene.choose.below(3); axis > 0) taps.insert(taps.begin() + axis, 1);
  scene.input(weights.conv_weight, taps);
  scene.input(weights.a_log, {heads.value});
  scene.input(weights.dt_bias, {heads.value});
  scene.input(weights.norm_weight, {heads.value_dim});
  return weights;
}

}  // namespace

void state_step(Scene& scene) {
  const Batch batch(scene, true);
  const Heads heads(scene);
  const int64_t width = scene.choose.between(1, 5);
  add_state(scene, batch.rows, heads, width);
  const int64_t kind = scene.choose.below(3);
  if (kind == 0) {
    const dk_mixer_args& args = stateless_mixer(scene, batch, heads, width);
    call_on_state(scene, "mixer", dk_state_mix, dk_state_mix_plan, args, args.qkv);
  } else if (kind == 1) {
    const dk_delta_rule_args& args = stateless_delta_rule(scene, batch, heads);
    call_on_state(scene, "delta_rule", dk_state_execute, dk_state_execute_plan, args, args.q);
  } else {
    call_on_state(scene, "causal_conv", dk_state_convolve, dk_state_convolve_plan,
                  stateless_causal_conv(scene, batch, heads.channels(), width), nullptr);
  }
}

// Imports, copies to a second state, exports that and resets it.
void state_transfer(Scene& scene) {
  const int64_t rows = scene.few(3);
  const Heads heads(scene);
  const int64_t width = scene.choose.between(1, 5);
  const dk_state_layout layout = add_state(scene, rows, heads, width).state_layout;
  dk_state_config& config = state_config(scene, rows, heads, width);
  config.state_layout = layout;
  auto& pair = scene.make<Pair>();
  scene.output(pair.recurrent, heads.state_shape(rows, layout));
  scene.output(pair.history, {rows, heads.channels(), width - 1});
  scene.subject.run = [&](const dk_call* /*call*/) {
    std::shared_ptr<dk_state> copy;
    dk_status status = create_state(config, copy);
    if (status == DK_OK) status = dk_state_copy(copy.get(), scene.subject.state.get(), nullptr);
    if (status == DK_OK)
      status = dk_state_export(copy.get(), pair.recurrent, pair.history, nullptr);
    if (status != DK_OK || !scene.tame) return status;
    dk_tensor recurrent;
    dk_tensor history;
    dk_state_get_tensors(scene.subject.state.get(), &recurrent, &history);
    expect(values_of(recurrent) == values_of(*pair.recurrent) &&
               values_of(history) == values_of(*pair.history),
           "a copy and an export keep the values");
    status = dk_state_reset(copy.get(), nullptr);
    dk_state_get_tensors(copy.get(), &recurrent, &history);
    const auto is_zero = [](double value) { return value == 0; };
    expect(std::ranges::all_of(values_of(recurrent), is_zero) &&
               std::ranges::all_of(values_of(history), is_zero),
           "a reset leaves zeros");
    return status;
  };
}

void layer_forward(Scene& scene) {
  Choices& choose = scene.choose;
  const int64_t hidden = choose.flag() ? 32 * choose.between(1, 2) : scene.few(40);
  const Batch batch(scene, true);
  const Heads heads(scene);
  const int64_t width = choose.between(1, 5);
  add_state(scene, batch.rows, heads, width);
  auto& config = make_config<dk_layer_config>(scene, heads, width);
  scene.option(config.hidden_size, hidden);
  scene.number(config.qk_eps, 0.25, !scene.wild);  // As for the mixer.
  scene.number(config.eps, 0.25, !scene.wild);
  const dk_layer_weights& weights = layer_weights(scene, heads, width, hidden);

  auto& args = scene.make<dk_layer_args>();
  const Integers shape = {batch.rows, batch.tokens, hidden};
  Tensor& x = scene.input(args.x, shape, scene.dtype);
  Tensor& y = scene.output(args.y, shape, scene.dtype);
  for (dk_tensor* view : {&x.view, &y.view}) {
    if (batch.rows == 1 || batch.tokens <= 1) break;
    const int64_t pitch = choose.among({hidden, hidden + 1, -hidden});
    const Integers strides = {batch.tokens * pitch, pitch, choose.among({1, -1})};
    std::copy(strides.begin(), strides.end(), view->strides);
  }
  if (choose.one_in(4)) x.alias(y);

  Subject& subject = scene.subject;
  subject.op = "mixer";
  subject.prepare = [&, prepare_state = subject.prepare] {
    dk_layer* made = nullptr;
    const dk_status status = dk_layer_create(&config, &weights, &made);
    subject.layer.reset(made, dk_layer_destroy);
    return status == DK_OK ? prepare_state() : status;
  };
  subject.run = [&](const dk_call* call) {
    dk_state* state = subject.state.get();
    return advance(state, args.x,
                   [&] { return dk_layer_forward(subject.layer.get(), state, &args, call); });
  };
  subject.plan = [&](const dk_call* call, dk_plan* plan) {
    return dk_layer_forward_plan(subject.layer.get(), subject.state.get(), &args, call, plan);
  };
}

// The calls that take sizes and no tensor, so that huge ones reach them.
void sizes_alone(Scene& scene) {
  const int64_t rows = scene.few(3);
  const Heads heads(scene);
  const dk_state_config& config = state_config(scene, rows, heads, scene.few(5));
  scene.subject.run = [&config, per_channel = scene.choose.below(2)](const dk_call* /*call*/) {
    int64_t width = 0;
    const dk_status status =
        dk_mixer_journal_width(config.key_heads, config.value_heads, config.key_dim,
                               config.value_dim, per_channel, &width);
    expect((width > 0) == (status == DK_OK), "a journal's width is positive or refused");
    std::shared_ptr<dk_state> state;
    return create_state(config, state);
  };
}

}  // namespace dk::fuzz
