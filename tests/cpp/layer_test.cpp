// The layer and its loader, against float64 products and the float64 references of the mixer's ops.
#include "deltakern/layer.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "support/checkpoint.h"
#include "support/devices.h"
#include "support/mixer_case.h"

namespace dk::test {
namespace {

using deltakern::GatedDeltaLayer;
using deltakern::make;
using deltakern::State;

constexpr int64_t kHidden = 128;
constexpr const char* kProjections[] = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b",
                                        "out_proj"};
constexpr const char* kPrefix = "model.language_model.layers.1.linear_attn.";
constexpr const char* kSizes = R"("hidden_size": 128, "linear_num_key_heads": 1,
  "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 32,
  "linear_conv_kernel_dim": 4, "rms_norm_eps": 1e-06, "hidden_act": "silu")";

struct Format {
  int32_t bits = 0;
  int32_t group_size = 0;
};

// A layer's weights, both as a checkpoint has them and as float64 matrices.
struct Model {
  Model(dk_dtype dtype, std::vector<Format> given, Random& random)
      : mixer({.value_dim = 32, .slots = 0, .dtype = dtype}, random), formats(std::move(given)) {
    formats.resize(5, formats.empty() ? Format{} : formats.back());
    const Integers shapes[] = {
        {96, kHidden}, {64, kHidden}, {2, kHidden}, {2, kHidden}, {kHidden, 64}};
    for (int i = 0; i < 5; ++i) draw(kProjections[i], shapes[i], formats[i], random);
    tensors["conv1d.weight"] = Tensor(dtype, {96, 1, 4});
    tensors["conv1d.weight"].values = mixer.conv_weight.values;
    tensors["A_log"] = mixer.a_log;
    tensors["dt_bias"] = mixer.dt_bias;
    tensors["norm.weight"] = mixer.norm_weight;
  }

  void draw(const std::string& name, const Integers& shape, Format format, Random& random) {
    const dk_dtype dtype = mixer.spec.dtype;
    const double size = 1 / std::sqrt(shape[1]);
    Tensor& matrix = matrices.emplace_back(format.bits == 0 ? dtype : DK_FLOAT64, shape);
    if (format.bits == 0) {
      matrix.generate([&](int64_t) { return size * random.normal(); });
      tensors[name + ".weight"] = matrix;
      return;
    }
    const int64_t top = (1 << format.bits) - 1;
    Tensor words(DK_UINT32, {shape[0], shape[1] * format.bits / 32});
    Tensor scales(dtype, {shape[0], shape[1] / format.group_size});
    Tensor biases = scales;
    scales.generate([&](int64_t) { return random.uniform(2, 4) * size / top; });
    biases.generate([&](int64_t) { return random.uniform(-2, -1) * size; });
    matrix.generate([&](int64_t i) {
      const int64_t code = random.integer(0, top);
      for (int64_t bit = 0, at = i * format.bits; bit < format.bits; ++bit, ++at) {
        words.values[at / 32] += std::ldexp(code >> bit & 1, at % 32);
      }
      return scales.values[i / format.group_size] * code + biases.values[i / format.group_size];
    });
    tensors[name + ".weight"] = words;
    tensors[name + ".scales"] = scales;
    tensors[name + ".biases"] = biases;
  }

  // Projection `i` of the rows of `x`, in the dtype and shape of `y`.
  void project(int i, const Tensor& x, Tensor& y) const {
    const Tensor& matrix = matrices[i];
    const int64_t rows = matrix.shape[0];
    const int64_t depth = matrix.shape[1];
    y.generate([&](int64_t at) {
      const double* row = &matrix.values[at % rows * depth];
      return std::inner_product(row, row + depth, &x.values[at / rows * depth], 0.0);
    });
  }

  // Continues the sequences of earlier calls.
  Tensor forward(const Tensor& x, Random& random) {
    states.resize(x.shape[0], {Tensor(DK_FLOAT64, {1, 2, 16, 32}), Tensor(DK_FLOAT64, {1, 96, 3})});
    mixer.draw_tokens(x.shape[0], x.shape[1], random);
    for (int i = 0; Tensor * part : {&mixer.qkv, &mixer.z, &mixer.g, &mixer.beta}) {
      project(i++, x, *part);
    }
    auto out = mixer.y.values.begin();
    for (int64_t token = 0; token < x.shape[0] * x.shape[1]; ++token) {
      out = std::ranges::copy(mixer.by_parts(token, states[token / x.shape[1]]), out).out;
    }
    Tensor y(DK_FLOAT64, x.shape);
    project(4, mixer.y, y);
    return y;
  }

  [[nodiscard]] NamedTensors named(const std::string& prefix = kPrefix) const {
    NamedTensors all;
    for (const auto& [name, tensor] : tensors) all[prefix + name] = tensor;
    return all;
  }

  MixerCall mixer;
  std::vector<Format> formats;
  std::vector<Tensor> matrices;
  NamedTensors tensors;
  std::vector<MixerStates> states;
};

class Layer : public DeviceTest {
 protected:
  GatedDeltaLayer build(Model& model, dk_device from = device()) {
    const auto find = [&](const std::string& name) {
      return model.tensors.contains(name) ? view(model.tensors[name], from) : nullptr;
    };
    dk_projection parts[5];
    for (int i = 0; i < 5; ++i) {
      const std::string name = kProjections[i];
      parts[i] = {sizeof(dk_projection),  find(name + ".weight"), find(name + ".scales"),
                  find(name + ".biases"), model.formats[i].bits,  model.formats[i].group_size};
    }
    return {{sizeof(dk_layer_config), kHidden, 1, 2, 16, 32, 4, nullptr, nullptr, device()},
            {sizeof(dk_layer_weights), parts, parts + 1, parts + 2, parts + 3, parts + 4,
             find("conv1d.weight"), find("A_log"), find("dt_bias"), find("norm.weight")}};
  }

  Tensor draw_x(dk_dtype dtype, int64_t batch, int64_t tokens) {
    Tensor x(dtype, {batch, tokens, kHidden});
    x.generate([&](int64_t) { return random_.normal(); });
    return x;
  }

  // In 16 bits, the roundings between the three ops pass one op's limit by themselves.
  static double limit(dk_dtype dtype) { return (size_of(dtype) == 2 ? 3 : 1) * error_limit(dtype); }

  void expect_computes(const GatedDeltaLayer& layer, Model& model, int64_t batch,
                       const Integers& lengths) {
    const dk_dtype dtype = model.mixer.spec.dtype;
    State state = layer.make_state(batch);
    EXPECT_EQ(state.config().dtype, dtype);
    model.states.clear();
    for (int64_t offset = 0; const int64_t tokens : lengths) {
      const Tensor x = draw_x(dtype, batch, tokens);
      PlacedTensor& y = place(Tensor(dtype, x.shape, NAN));
      layer.forward(state, *view(x), *y.descriptor());
      expect_close(y.download(), model.forward(x, random_), limit(dtype));
      EXPECT_EQ(state.offset(), offset += tokens);
    }
  }

  // An outside kernel that takes only the output projection, and fails to launch.
  dk_kernel out_proj_kernel(const char* name) {
    auto kernel = make<dk_kernel>();
    kernel.op = "affine_matmul";
    kernel.name = name;
    kernel.backend = on_gpu() ? (on_cuda() ? "cuda" : "webgpu") : "cpu";
    kernel.supports = [](void*, const void* args, const dk_call*) {
      return static_cast<const dk_affine_matmul_args*>(args)->x->shape[1] == 64 ? nullptr : "no";
    };
    kernel.run = [](void*, const void*, const dk_call*, const char**) -> dk_status {
      return DK_ERROR_LAUNCH;
    };
    return kernel;
  }

  static std::string config_with(const std::string& more = {}) {
    return concat(R"({"model_type": "qwen3_5_text", )", kSizes, more, "}");
  }

  GatedDeltaLayer load() { return GatedDeltaLayer::load(files_.directory(), 1, device()); }

  Random random_{1};
  Checkpoint files_;
};

TEST_P(Layer, PrefillAndDecodeEqualTheReference) {
  const auto check = [&](dk_dtype dtype, const std::vector<Format>& formats, int64_t batch) {
    SCOPED_TRACE(concat(name_of_dtype(dtype), ", ", formats[0].bits, " bits"));
    Model model(dtype, formats, random_);
    expect_computes(build(model), model, batch, {18, 1, 0, 2});
  };
  check(DK_FLOAT32, {{}}, 2);
  check(DK_BFLOAT16, {{}}, 1);
  check(DK_BFLOAT16, {{4, 64}}, 2);
  check(DK_FLOAT16, {{8, 128}, {8, 128}, {}, {}, {8, 32}}, 1);
  check(DK_FLOAT32, {{2, 32}, {3, 64}, {5, 128}, {5, 32}, {6, 64}}, 1);
  if (!on_gpu()) check(DK_FLOAT64, {{}}, 1);
}

TEST_P(Layer, TakesStridedWeightsAndWorksInPlaceInTheCallersWorkspace) {
  Model model(DK_FLOAT32, {{}, {4, 32}}, random_);
  model.tensors["conv1d.weight"] = model.mixer.conv_weight;
  for (auto& [name, tensor] : model.tensors) tensor.lay_out(Layout::kSpread);
  const GatedDeltaLayer layer = build(model, {});
  State state = layer.make_state(2);
  Tensor x = draw_x(DK_FLOAT32, 2, 3);
  x.lay_out(Layout::kProjection);
  PlacedTensor& placed = place(x);
  const dk_tensor& both = *placed.descriptor();
  const Memory workspace(device(), layer.plan(state, both, both).workspace_bytes);
  workspace.poison();
  auto call = make<dk_call>();
  call.workspace = workspace.data();
  call.workspace_bytes = workspace.size() - 1;
  expect_refusal(DK_ERROR_WORKSPACE,
                 "workspace: ", [&] { layer.forward(state, both, both, call); });
  ++call.workspace_bytes;
  layer.forward(state, both, both, call);
  expect_close(placed.download(), model.forward(x, random_), limit(DK_FLOAT32));
  EXPECT_FALSE(placed.has_stray_writes());

#ifdef DK_WITH_CUDA
  if (!on_cuda()) return;
  const dk_tensor* input = view(x);
  run_twice_in_graph([&](void* stream) {
    call.stream = stream;
    layer.forward(state, *input, both, call);
  });
  model.forward(x, random_);
  expect_close(placed.download(), model.forward(x, random_), limit(DK_FLOAT32));
#endif
}

TEST_P(Layer, ARefusedCallLeavesTheStateAlone) {
  Model model(DK_BFLOAT16, {{}}, random_);
  const GatedDeltaLayer layer = build(model);
  State state = layer.make_state(2);
  Tensor x = draw_x(DK_BFLOAT16, 2, 3);
  PlacedTensor& y = place(x);
  const auto refuses = [&](dk_status status, const char* text, const Tensor& input) {
    expect_refusal(status, text, [&] { layer.forward(state, *view(input), *y.descriptor()); });
  };
  refuses(DK_ERROR_SHAPE, "x: expected shape [B, T, H] = [2, any, 128]", x.slice(0, 0, 1));
  refuses(DK_ERROR_SHAPE, "y: expected shape", x.slice(1, 0, 1));
  refuses(DK_ERROR_DTYPE, "y: expected the dtype of x", x.as(DK_FLOAT32));
  Tensor gaps = x;
  gaps.lay_out(Layout::kProjection, 0);
  refuses(DK_ERROR_SHAPE, "x: expected a stride 0 of T times stride 1", gaps);
  if (on_cuda()) {
    expect_refusal(DK_ERROR_DEVICE, "x: expected the device of the layer",
                   [&] { layer.forward(state, *view(x, {}), *y.descriptor()); });
  }
  dk_tensor in_history = *y.descriptor();
  in_history.data = state.history().data;
  in_history.byte_offset = 0;
  in_history.shape[1] = 1;
  in_history.strides[0] = kHidden;
  expect_refusal(DK_ERROR_VALUE,
                 "y: ", [&] { layer.forward(state, *view(x.slice(1, 0, 1)), in_history); });
  dk_state_config other = state.config();
  other.key_dim = 8;
  expect_refusal(DK_ERROR_SHAPE, "state: expected the Hk, Hv, K, V and W of the layer", [&] {
    State wrong(other);
    layer.forward(wrong, *view(x), *y.descriptor());
  });
  auto call = make<dk_call>();
  call.kernel = "no_such_kernel";
  expect_refusal(DK_ERROR_VALUE, "no_such_kernel",
                 [&] { layer.forward(state, *view(x), *y.descriptor(), call); });
  state.set_offset(INT64_MAX);
  refuses(DK_ERROR_VALUE, "offset: ", x);
  state.set_offset(0);

  layer.forward(state, *view(x), *y.descriptor());
  expect_close(y.download(), model.forward(x, random_), limit(DK_BFLOAT16));
}

// The output projection runs after the mixer, so its refusal has to be foreseen.
TEST_P(Layer, StrictModeRefusesTheLastProductBeforeTheStateAdvances) {
  Model model(DK_BFLOAT16, {{}}, random_);
  const GatedDeltaLayer layer = build(model);
  State state = layer.make_state();
  const Tensor x = draw_x(DK_BFLOAT16, 1, 1);
  PlacedTensor& y = place(x);
  const deltakern::Registration registration(out_proj_kernel("never_launches"));
  const auto forward = [&] { layer.forward(state, *view(x), *y.descriptor()); };
  dk_set_strict(1);
  forward();  // A launch that fails cannot be foreseen, so this call is finished.
  expect_close(y.download(), model.forward(x, random_), limit(DK_BFLOAT16));
  expect_refusal(DK_ERROR_FALLBACK, "never_launches", forward);
  EXPECT_EQ(state.offset(), 1);
  dk_set_strict(0);
  forward();
  expect_close(y.download(), model.forward(x, random_), limit(DK_BFLOAT16));
}

TEST_P(Layer, ALastProductThatOutgrowsTheWorkspaceIsRefusedBeforeTheStateAdvances) {
  Model model(DK_BFLOAT16, {{}}, random_);
  const GatedDeltaLayer layer = build(model);
  State state = layer.make_state();
  const Tensor x = draw_x(DK_BFLOAT16, 1, 1);
  PlacedTensor& y = place(x);
  const auto forward = [&] { layer.forward(state, *view(x), *y.descriptor()); };
  {
    dk_kernel hungry = out_proj_kernel("hungry");
    hungry.workspace_bytes = [](void*, const void*, const dk_call*) { return size_t{1} << 20U; };
    // The plan counts on this one, which then fails in an input product.
    dk_kernel first = out_proj_kernel("never_launches");
    first.supports = [](void*, const void*, const dk_call*) -> const char* { return nullptr; };
    const deltakern::Registration below(hungry);
    const deltakern::Registration above(first);
    expect_refusal(DK_ERROR_WORKSPACE, "out_proj falls to hungry", forward);
  }
  EXPECT_EQ(state.offset(), 0);
  forward();
  expect_close(y.download(), model.forward(x, random_), limit(DK_BFLOAT16));
}

TEST_P(Layer, SaysSoIfTheLastProductBreaksAfterTheStateAdvanced) {
  Model model(DK_BFLOAT16, {{}}, random_);
  const GatedDeltaLayer layer = build(model);
  State state = layer.make_state();
  const dk_tensor& x = *place(draw_x(DK_BFLOAT16, 1, 1)).descriptor();
  dk_kernel broken = out_proj_kernel("broken");
  broken.run = [](void*, const void*, const dk_call*, const char**) -> dk_status {
    return DK_ERROR_VALUE;
  };
  const deltakern::Registration registration(broken);
  const bool undone = GetParam() == DK_DEVICE_WEBGPU;  // It drops the launches of a failed call.
  expect_refusal(undone ? DK_ERROR_VALUE : DK_ERROR_INTERNAL,
                 undone ? "out_proj: " : "after the state had advanced",
                 [&] { layer.forward(state, x, x); });
  EXPECT_EQ(state.offset(), undone ? 0 : 1);
}

TEST_P(Layer, ItsWeightsBuildAnEqualLayer) {
  Model model(DK_BFLOAT16, {{4, 64}, {4, 64}, {}, {}, {8, 32}}, random_);
  const GatedDeltaLayer layer = build(model);
  expect_computes(GatedDeltaLayer(layer.config(), layer.weights()), model, 1, {3});
}

TEST_P(Layer, LoadsACheckpointOfTransformers) {
  Model model(DK_BFLOAT16, {{}}, random_);
  NamedTensors all = model.named();
  all["model.language_model.layers.11.linear_attn.A_log"] = Tensor(DK_FLOAT32, {2});
  all["model.language_model.sublayers.1.linear_attn.A_log"] = Tensor(DK_INT64, {});
  files_.write("model.safetensors", Checkpoint::safetensors(all));
  files_.write("config.json", concat(R"({"model_\u0074ype": "qwen3_5", "hidden_size": 7,
      "notes": ["\"\u00e9\ud83d\ude00\\", -1.5E+3, Infinity, null, true, {}, []],
      "text_config": {)",
                                     kSizes, "}}"));
  const GatedDeltaLayer layer = load();
  EXPECT_EQ(*layer.config().eps, 1e-6);
  EXPECT_EQ(layer.config().hidden_size, kHidden);
  expect_computes(layer, model, 1, {3});
}

TEST_P(Layer, LoadsAShardedCheckpointOfMlx) {
  Model model(DK_FLOAT32, {{3, 32}, {8, 64}, {}, {3, 32}}, random_);
  model.tensors["conv1d.weight"].shape = {96, 4, 1};
  files_.write_shards(model.named("language_model.model.layers.1.linear_attn."));
  files_.write("config.json", config_with(R"(, "quantization": {"group_size": 32, "bits": 3,
      "mode": "affine", "language_model.model.layers.1.linear_attn.in_proj_a": false,
      "language_model.model.layers.1.linear_attn.in_proj_b": true,
      "language_model.model.layers.1.linear_attn.in_proj_z": {"bits": 8}})"));
  expect_computes(load(), model, 1, {3, 1});
}

TEST_P(Layer, UsesBothEpsilons) {
  // The reference then has epsilons of 0.05 and 0.01, a weight shift of 1 and a scale of 0.7. The
  // layer's scale is 1/4, and the norm undoes all of that but its effect on the second epsilon.
  Model model(DK_FLOAT32, {{}}, random_);
  model.mixer.spec.other_constants = true;
  model.tensors["norm.weight"].generate(
      [&](int64_t i) { return model.mixer.norm_weight.values[i] + 1; });
  const double qk_eps = 0.05;
  const double eps = 0.01 * std::pow(0.25 / 0.7, 2);
  files_.write("model.safetensors", Checkpoint::safetensors(model.named()));
  files_.write("config.json", config_with(concat(R"(, "rms_norm_eps": )", eps)));
  const dk_layer_source source = {sizeof(source), files_.directory().c_str(), 1, &qk_eps, device()};
  expect_computes(GatedDeltaLayer(source), model, 1, {3});
}

TEST_P(Layer, NamesTheTensorAtFault) {
  const Model model(DK_BFLOAT16, {{4, 64}}, random_);
  const std::string config = config_with(R"(, "quantization": {"group_size": 64, "bits": 4})");
  const std::string prefix = kPrefix;
  const auto refuses = [&](dk_status status, const std::string& text, const NamedTensors& all) {
    files_.write("model.safetensors", Checkpoint::safetensors(all));
    expect_refusal(status, text, [&] { load(); });
  };
  files_.write("config.json", config);
  for (const auto& [name, tensor] : model.named()) {
    NamedTensors all = model.named();
    all[name] = tensor.slice(0, 1, tensor.shape[0]);
    refuses(DK_ERROR_SHAPE, name + ": expected", all);
    all[name] = tensor.slice(tensor.rank() - 1, 1, tensor.shape.back());
    refuses(DK_ERROR_SHAPE, name + ": expected", all);
    all[name] = Tensor(DK_INT64, tensor.shape);
    refuses(DK_ERROR_DTYPE, name + ": expected", all);
    all.erase(name);
    refuses(DK_ERROR_VALUE, name + ": expected it in", all);
  }
  NamedTensors more = model.named();
  more[prefix + "conv1d.bias"] = Tensor(DK_FLOAT32, {96});
  refuses(DK_ERROR_UNSUPPORTED, prefix + "conv1d.bias: expected no such tensor", more);
  more["mtp.layers.1.linear_attn.A_log"] = Tensor(DK_FLOAT32, {2});
  refuses(DK_ERROR_VALUE, "layers.1.linear_attn.*: expected one such layer", more);
  refuses(DK_ERROR_VALUE, "layers.1.linear_attn.*: expected such tensors",
          model.named("layers.2."));

  const auto refuses_config = [&](dk_status status, const std::string& text, const char* change) {
    files_.write("config.json", config.substr(0, config.size() - 1) + ", " + change + "}");
    refuses(status, text, model.named());
  };
  const std::string first = prefix + "in_proj_qkv.";
  refuses_config(DK_ERROR_SHAPE, first + "weight: ", R"("quantization": {"bits": 8})");
  refuses_config(DK_ERROR_SHAPE, first + "scales: ", R"("quantization": {"group_size": 32})");
  refuses_config(DK_ERROR_VALUE, first + "bits: ", R"("quantization": {"bits": 7})");
  refuses_config(DK_ERROR_UNSUPPORTED, first + "weight: ", R"("quantization": {"mode": "mxfp4"})");
  refuses_config(DK_ERROR_SHAPE, first + "weight: ", R"("linear_key_head_dim": 32)");
  refuses_config(DK_ERROR_VALUE, "hidden_size: expected a count", R"("hidden_size": 1.5)");
  refuses_config(DK_ERROR_UNSUPPORTED, "hidden_act: ", R"("hidden_act": "gelu")");
  refuses_config(DK_ERROR_UNSUPPORTED, "model_type: ", R"("model_type": "other")");
  files_.write("config.json", config_with());
  refuses(DK_ERROR_VALUE, first + "scales: expected a quantization", model.named());
}

TEST_P(Layer, RefusesTruncatedAndCorruptFiles) {
  const Model model(DK_BFLOAT16, {{}}, random_);
  const std::string first = std::string(kPrefix) + "in_proj_qkv.weight";
  const auto refuses = [&](const std::string& text, dk_status status = DK_ERROR_VALUE) {
    expect_refusal(status, text, [&] { load(); });
  };
  refuses("config.json: cannot be opened");
  for (const std::string& text :
       {config_with().substr(0, 40), config_with() + "x", config_with(","), std::string(1000, '['),
        std::string(R"({"a": "\u12"})"), std::string(R"({"a": 1x})"), std::string()}) {
    files_.write("config.json", text);
    refuses("config.json: expected JSON");
  }
  files_.write("config.json", config_with());
  files_.write_shards(model.named());
  files_.write("b.safetensors", "");
  refuses(first + ": " + files_.directory() + "/b.safetensors: expected 8 bytes");

  const std::string whole = Checkpoint::safetensors(model.named());
  files_.write("model.safetensors", whole.substr(0, whole.size() - 1));
  refuses(concat(kPrefix, "out_proj.weight: ", files_.directory(), "/model.safetensors: expected"));
  for (size_t size = 1; size < whole.size(); size += 1 + size / 2) {
    files_.write("model.safetensors", whole.substr(0, size));
    refuses("layers.1.linear_attn.");
  }
  const auto write_entry = [&](const char* shape, const char* range) {
    files_.write("model.safetensors",
                 Checkpoint::with_header(concat("{\"", first, R"(": {"dtype": "F32", "shape": )",
                                                shape, R"(, "data_offsets": )", range, "}}")));
  };
  write_entry("[4294967296, 4294967296]", "[0, 0]");
  refuses(first + ": shape: expected sizes that do not overflow", DK_ERROR_SHAPE);
  write_entry("[1099511627776]", "[0, 4398046511104]");
  refuses("truncated");
  write_entry("[2]", "[8, 0]");
  refuses(first + ": data_offsets: expected a range of 8 bytes");
  write_entry("[-2]", "[8, 0]");
  refuses(first + ": shape: expected a list");
}

DK_TEST_EACH_DEVICE(Layer);

}  // namespace
}  // namespace dk::test
