// Builds a layer from a checkpoint of transformers or MLX.
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "abi/status.h"
#include "objects/layer.h"
#include "objects/safetensors.h"
#include "objects/state.h"

namespace dk::objects {
namespace {

// One object of config.json.
class Settings {
 public:
  // `label` goes in front of a key in errors.
  Settings(const Json& json, std::string label) : json_(json), label_(std::move(label)) {}

  [[nodiscard]] int64_t count(const char* key, std::optional<int64_t> fallback = {}) const {
    const Json* json = json_.find(key);
    const int64_t value = (json != nullptr ? json->integer() : fallback).value_or(0);
    if (value < 1 || value > INT32_MAX) refuse(DK_ERROR_VALUE, key, "a count of 1 or more");
    return value;
  }

  [[nodiscard]] double number(const char* key, double fallback) const {
    const Json* json = json_.find(key);
    const double value = json != nullptr ? json->number().value_or(-1) : fallback;
    if (value < 0) refuse(DK_ERROR_VALUE, key, "a number, 0 or more");
    return value;
  }

  [[nodiscard]] std::string text(const char* key, const char* fallback) const {
    const Json* json = json_.find(key);
    return json != nullptr ? json->text : fallback;
  }

  [[noreturn]] void refuse(dk_status status, const char* key, const char* expected) const {
    fail(status, label_, key, ": expected ", expected, ", got ", text(key, "none"));
  }

 private:
  const Json& json_;
  std::string label_;
};

// The tensors of one layer.
class Loader {
 public:
  Loader(const std::string& directory, int64_t index)
      : config_(read_json(directory + "config.json")),
        module_(concat("layers.", index, ".linear_attn.")),
        files_(open(directory, module_)) {
    find_prefix(directory);
  }

  dk_layer* load(const dk_layer_source& source) {
    const Json* nested = config_.find("text_config");
    const Settings model(nested != nullptr ? *nested : config_, "config.json: ");
    // Other models have tensors of these names and shapes, but compute something else with them.
    const Settings top(config_, "config.json: ");
    if (!top.text("model_type", "").starts_with("qwen3_5")) {
      top.refuse(DK_ERROR_UNSUPPORTED, "model_type", "one of the qwen3_5 family");
    }
    if (const std::string name = model.text("hidden_act", "silu");
        name != "silu" && name != "swish") {
      model.refuse(DK_ERROR_UNSUPPORTED, "hidden_act", "silu");
    }
    const double eps = model.number("rms_norm_eps", 1e-6);
    const dk_layer_config config = {.struct_size = sizeof(config),
                                    .hidden_size = model.count("hidden_size"),
                                    .key_heads = model.count("linear_num_key_heads"),
                                    .value_heads = model.count("linear_num_value_heads"),
                                    .key_dim = model.count("linear_key_head_dim"),
                                    .value_dim = model.count("linear_value_head_dim"),
                                    .conv_width = model.count("linear_conv_kernel_dim"),
                                    .qk_eps = source.qk_eps,
                                    .eps = &eps,
                                    .device = source.device};
    const dk_projection parts[] = {projection("in_proj_qkv"), projection("in_proj_z"),
                                   projection("in_proj_a"), projection("in_proj_b"),
                                   projection("out_proj")};
    const dk_layer_weights weights = {.struct_size = sizeof(weights),
                                      .in_proj_qkv = &parts[0],
                                      .in_proj_z = &parts[1],
                                      .in_proj_a = &parts[2],
                                      .in_proj_b = &parts[3],
                                      .out_proj = &parts[4],
                                      .conv_weight = tensor(prefix_ + "conv1d.weight"),
                                      .a_log = tensor(prefix_ + "A_log"),
                                      .dt_bias = tensor(prefix_ + "dt_bias"),
                                      .norm_weight = tensor(prefix_ + "norm.weight")};
    refuse_unused();
    return new dk_layer(config, weights, prefix_);
  }

 private:
  static Safetensors open(const std::string& directory, const std::string& module) {
    try {
      return Safetensors(directory);
    } catch (const Error& error) {
      fail(error.status(), module, "*: ", error.what());
    }
  }

  // What precedes `layers` depends on the model's class and on who saved it.
  void find_prefix(const std::string& directory) {
    for (const auto& [name, file] : files_.files()) {
      const size_t at = name.find(module_);
      if (at == std::string::npos || (at > 0 && name[at - 1] != '.')) continue;
      const std::string prefix = name.substr(0, at + module_.size());
      if (!prefix_.empty() && prefix != prefix_) {
        fail(DK_ERROR_VALUE, module_, "*: expected one such layer, got ", prefix_, "* and ", name);
      }
      prefix_ = prefix;
    }
    if (!prefix_.empty()) return;
    fail(DK_ERROR_VALUE, module_, "*: expected such tensors in ", directory, ", got none");
  }

  const dk_tensor* tensor(const std::string& name) {
    return (tensors_[name] = files_.read(name)).get();
  }

  dk_projection projection(const char* name) {
    const std::string module = prefix_ + name;
    dk_projection part = {sizeof(part), tensor(module + ".weight")};
    if (part.weight->dtype != DK_UINT32 && !files_.files().contains(module + ".scales"))
      return part;
    part.scales = tensor(module + ".scales");

    const Json* format = config_.find("quantization");
    if (format == nullptr) {
      fail(DK_ERROR_VALUE, module, ".scales: expected a quantization in config.json, got none");
    }
    // A module with a format of its own takes MLX's defaults for the rest, not the model's values.
    const Json* own = format->find(module);
    if (own != nullptr && own->kind == Json::Kind::kObject) format = own;
    const Settings settings(*format, module + ".weight: config.json: quantization.");
    if (settings.text("mode", "affine") != "affine") {
      settings.refuse(DK_ERROR_UNSUPPORTED, "mode", "affine");
    }
    part.bits = static_cast<int32_t>(settings.count("bits", 4));
    part.group_size = static_cast<int32_t>(settings.count("group_size", 64));
    part.biases = tensor(module + ".biases");
    return part;
  }

  // To ignore a bias or an adapter would give a wrong result.
  void refuse_unused() const {
    for (const auto& [name, file] : files_.files()) {
      if (!name.starts_with(prefix_) || tensors_.contains(name)) continue;
      fail(DK_ERROR_UNSUPPORTED, name, ": expected no such tensor in this layer, got one in ",
           file);
    }
  }

  Json config_;
  std::string module_;
  Safetensors files_;
  std::string prefix_;
  std::map<std::string, Array> tensors_;
};

}  // namespace
}  // namespace dk::objects

dk_status dk_layer_load(const dk_layer_source* source, dk_layer** layer) {
  return dk::abi::guard("layer_load", [&] {
    dk_layer*& out = dk::required("layer", layer);
    const dk_layer_source given = dk::read_struct("source", source);
    if (given.directory == nullptr || *given.directory == '\0') {
      dk::fail(DK_ERROR_VALUE, "source.directory: expected a path, got ",
               dk::describe_text(given.directory));
    }
    std::string directory = given.directory;
    if (!directory.ends_with('/')) directory += '/';
    out = dk::objects::Loader(directory, given.index).load(given);
  });
}
