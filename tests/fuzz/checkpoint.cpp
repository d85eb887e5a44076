// The layer's loader, on safetensors and JSON that are written here and then spoilt.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <utility>

#include "core/error.h"
#include "recipes.h"
#include "trial.h"

namespace dk::fuzz {
namespace {

struct Shard {
  std::string header = R"({"__metadata__":{"format":"p\u00e9\ud83d\ude00\n"})";
  size_t data_bytes = 0;
};

// The texts of a small, valid checkpoint. Its weights are zeros.
class Model {
 public:
  explicit Model(Choices& choose)
      : choose_(choose), prefix_(choose.among({"model.", "", "language_model.model."})) {
    shards.resize(choose.between(1, 2));
    const int64_t heads = choose.between(1, 2);
    const int64_t key_dim = choose.between(1, 8);
    const int64_t width = choose.between(1, 4);
    const int64_t channels = 2 * key_dim + heads * kSize;
    bits_ = choose.among({0, 4, 3, 8});
    add_matrix("in_proj_qkv", channels, kSize);
    add_matrix("in_proj_z", heads * kSize, kSize);
    add_matrix("in_proj_a", heads, kSize);
    add_matrix("in_proj_b", heads, kSize);
    add_matrix("out_proj", kSize, heads * kSize);
    add("conv1d.weight",
        choose.flag() ? Integers{channels, 1, width} : Integers{channels, width, 1});
    add("A_log", {heads});
    add("dt_bias", {heads});
    add("norm.weight", {kSize});
    for (Shard& shard : shards) shard.header += "}";
    index += "}}";
    const std::string sizes = concat(
        R"("hidden_size":)", kSize, R"(,"linear_num_key_heads":1,"linear_num_value_heads":)", heads,
        R"(,"linear_key_head_dim":)", key_dim, R"(,"linear_value_head_dim":)", kSize,
        R"(,"linear_conv_kernel_dim":)", width, R"(,"rms_norm_eps":1e-6,"hidden_act":"silu")");
    config =
        concat(R"({"model_type":"qwen3_5","ids":[1,-2.5,true,null,[]],"quantization":{"bits":)",
               bits_, R"(,"mode":"affine","group_size":32},)",
               choose.flag() ? R"("text_config":{)" + sizes + "}" : sizes, "}");
  }

  [[nodiscard]] std::string file_of(size_t shard) const {
    return shards.size() == 1 ? "model.safetensors" : concat(shard, ".safetensors");
  }

  std::string config;
  std::string index = R"({"weight_map":{"other":"0.safetensors")";
  std::vector<Shard> shards;

 private:
  static constexpr int64_t kSize = 32;

  void add(const std::string& suffix, const Integers& shape, bool words = false) {
    const size_t which = choose_.below(shards.size());
    Shard& shard = shards[which];
    const bool wide = words || wide_;
    size_t bytes = wide ? 4 : 2;
    std::string sizes;
    for (const int64_t size : shape) {
      bytes *= size;
      sizes += concat(sizes.empty() ? "" : ",", size);
    }
    const std::string name = concat('"', prefix_, "layers.3.linear_attn.", suffix, '"');
    shard.header += concat(",", name, R"(:{"dtype":")",
                           words  ? "U32"
                           : wide ? "F32"
                                  : "BF16",
                           R"(","shape":[)", sizes, R"(],"data_offsets":[)", shard.data_bytes, ",",
                           shard.data_bytes + bytes, "]}");
    shard.data_bytes += bytes;
    index += concat(",", name, ":\"", file_of(which), '"');
  }

  void add_matrix(const std::string& name, int64_t rows, int64_t columns) {
    if (bits_ == 0) return add(name + ".weight", {rows, columns});
    add(name + ".weight", {rows, columns / 32 * bits_}, true);
    add(name + ".scales", {rows, columns / 32});
    add(name + ".biases", {rows, columns / 32});
  }

  Choices& choose_;
  std::string prefix_;
  bool wide_ = choose_.flag();
  int bits_ = 0;
};

// Mostly replaces one token, so that the text still parses.
void spoil(Choices& choose, std::string& text) {
  const size_t at = choose.below(text.size() + 1);
  const size_t begin = std::min(text.find_first_of(":,[", at), text.size() - 1) + 1;
  const size_t length = std::min(text.find_first_of(":,]}", begin), text.size()) - begin;
  const int64_t kind = text.empty() ? 0 : choose.below(8);
  if (kind == 0) {
    for (int count = choose.between(1, 8); count > 0; --count)
      text.insert(at, 1, choose.below(256));
  } else if (kind == 1) {
    text.erase(at, choose.flag() ? text.size() : choose.between(1, 80));
  } else if (kind == 2) {
    text.insert(begin, choose.between(1, 100), '[');
  } else if (kind < 6) {
    text.replace(begin, length, std::to_string(choose.hostile()));
  } else {
    text.replace(begin, length,
                 choose.among({"null", "[]", "{}", "\"\"", "1e999", "NaN", "0.5", "\"F64\"",
                               "\"I32\"", "\"F16\"", "\"..\"", "\"\\u0000\"", "\"\\ud800\\u",
                               "1,1,1,1,1,1", "99999999999999999999", "0,0", "\"config.json\""}));
  }
}

// One for the process, removed at its exit.
class Directory {
 public:
  Directory() { expect(mkdtemp(path.data()) != nullptr, "the test has a temporary directory"); }
  ~Directory() { std::filesystem::remove_all(path); }
  Directory(const Directory&) = delete;
  Directory& operator=(const Directory&) = delete;

  void write(const std::string& name, const std::string& bytes) {
    std::FILE* file = std::fopen(files_.emplace_back(path + "/" + name).c_str(), "wb");
    expect(file != nullptr && std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size() &&
               std::fclose(file) == 0,
           "the test can write a file");
  }

  void clear() {
    for (const std::string& file : std::exchange(files_, {})) unlink(file.c_str());
  }

  std::string path = std::filesystem::temp_directory_path() / "deltakern-fuzz-XXXXXX";

 private:
  std::vector<std::string> files_;
};

void run_one_token(const dk_layer& layer) {
  dk_layer_config config = {sizeof(config)};
  dk_state_config sizes = {sizeof(sizes)};
  dk_state* state = nullptr;
  dk_layer_get_config(&layer, &config);
  dk_layer_get_state_config(&layer, &sizes);
  expect(dk_state_create(&sizes, &state) == DK_OK, "a layer's state can be made");
  std::vector<float> row(config.hidden_size, 1);
  const dk_tensor x = {row.data(), 0, {}, DK_FLOAT32, 3, {1, 1, config.hidden_size}, {0, 0, 1}};
  const dk_layer_args args = {sizeof(args), &x, &x};
  expect(dk_layer_forward(&layer, state, &args, nullptr) == DK_OK, "a layer that loads also runs");
  dk_state_destroy(state);
}

}  // namespace

void load_checkpoint(Choices& choose) {
  Model model(choose);
  const int faults = choose.below(4);
  const bool spoils_file = faults > 0 && choose.one_in(6);
  for (int i = spoils_file ? 1 : 0; i < faults; ++i) {
    const int64_t kind = choose.below(4);
    spoil(choose, kind == 0   ? model.config
                  : kind == 1 ? model.index
                              : choose.item_of(model.shards).header);
  }
  static Directory directory;
  directory.clear();
  directory.write("config.json", model.config);
  if (model.shards.size() > 1) directory.write("model.safetensors.index.json", model.index);
  for (size_t i = 0; i < model.shards.size(); ++i) {
    const Shard& shard = model.shards[i];
    const int64_t size = spoils_file && choose.flag() ? choose.hostile() : shard.header.size();
    std::string bytes(reinterpret_cast<const char*>(&size), sizeof(size));
    bytes.append(shard.header).append(shard.data_bytes, '\0');
    if (spoils_file && choose.flag()) bytes.resize(choose.below(bytes.size()));
    directory.write(model.file_of(i), bytes);
  }

  const dk_layer_source source = {sizeof(source), directory.path.c_str(), 3};
  dk_layer* layer = nullptr;
  const dk_status status = checked([&] { return dk_layer_load(&source, &layer); });
  expect((layer != nullptr) == (status == DK_OK), "a layer is made or refused");
  expect(status == DK_OK || faults > 0, "a sound checkpoint loads");
  expect(status != DK_ERROR_MEMORY, "a small file asks for little memory");
  if (layer != nullptr) run_one_token(*layer);
  dk_layer_destroy(layer);
}

}  // namespace dk::fuzz
