// Writes a model's files as transformers and MLX do, into a directory of its own.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>

#include "core/dtype.h"
#include "core/error.h"
#include "support/tensor.h"

namespace dk::test {

using NamedTensors = std::map<std::string, Tensor>;

class Checkpoint {
 public:
  Checkpoint() : directory_(std::filesystem::temp_directory_path() / "deltakern-XXXXXX") {
    if (mkdtemp(directory_.data()) == nullptr) throw std::runtime_error("no temporary directory");
  }
  ~Checkpoint() { std::filesystem::remove_all(directory_); }
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;

  [[nodiscard]] const std::string& directory() const { return directory_; }

  void write(const std::string& file, const std::string& bytes) const {
    std::ofstream(directory_ + "/" + file, std::ios::binary) << bytes;
  }

  static std::string with_header(const std::string& header, const std::string& data = {}) {
    const uint64_t size = header.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + data;
  }

  // The tensors lie in the order of their names.
  static std::string safetensors(const NamedTensors& tensors) {
    constexpr const char* kDTypes[] = {"", "F32", "BF16", "F16", "F64", "I32", "I64", "", "U32"};
    std::string header = R"({"__metadata__":{"format":"pt"})";
    std::string data;
    for (const auto& [name, tensor] : tensors) {
      std::string bytes(tensor.size() * size_of(tensor.dtype), '\0');
      encode(tensor.values, tensor.dtype, reinterpret_cast<std::byte*>(bytes.data()), 1);
      header += concat(",\"", name, R"(":{"dtype":")", kDTypes[tensor.dtype], R"(","shape":)",
                       text_of(tensor.shape), R"(,"data_offsets":[)", data.size(), ",",
                       data.size() + bytes.size(), "]}");
      data += bytes;
    }
    return with_header(header + "}  ", data);
  }

  // Deals the tensors in turn to a.safetensors and b.safetensors.
  void write_shards(const NamedTensors& tensors) const {
    const std::string files[] = {"a.safetensors", "b.safetensors"};
    NamedTensors shards[2];
    std::string map;
    for (int shard = 0; const auto& [name, tensor] : tensors) {
      shards[shard][name] = tensor;
      map += concat(map.empty() ? "" : ",\n", '"', name, "\": \"", files[shard], '"');
      shard = 1 - shard;
    }
    write("model.safetensors.index.json", R"({"metadata": {}, "weight_map": {)" + map + "}}\n");
    for (int shard = 0; shard < 2; ++shard) write(files[shard], safetensors(shards[shard]));
  }

 private:
  std::string directory_;
};

}  // namespace dk::test
