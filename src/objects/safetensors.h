// Reads tensors by name from a model's safetensors files, one or sharded.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <map>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "core/arguments.h"
#include "core/describe.h"
#include "objects/json.h"
#include "platform/array.h"

namespace dk::objects {

class File {
 public:
  explicit File(const std::string& path) : path_(path), file_(std::fopen(path.c_str(), "rbe")) {
    struct stat status = {};
    if (!file_ || fstat(fileno(file_.get()), &status) != 0) {
      const std::error_code error(errno, std::generic_category());
      fail(DK_ERROR_VALUE, path, ": cannot be opened: ", error.message());
    }
    size_ = status.st_size;
  }

  static bool exists(const std::string& path) {
    struct stat status = {};
    return stat(path.c_str(), &status) == 0;
  }

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] uint64_t size() const { return size_; }

  // Comes before an allocation, so that a corrupt size cannot ask for more than the file has.
  void require(uint64_t begin, uint64_t count) const {
    if (begin <= size_ && count <= size_ - begin) return;
    fail(DK_ERROR_VALUE, path_, ": expected ", count, " bytes from byte ", begin,
         ", got a file that is truncated at ", size_);
  }

  void read(uint64_t begin, uint64_t count, void* to) const {
    require(begin, count);
    if (count == 0) return;
    if (fseeko(file_.get(), static_cast<off_t>(begin), SEEK_SET) != 0 ||
        std::fread(to, 1, count, file_.get()) != count) {
      fail(DK_ERROR_VALUE, path_, ": cannot be read from byte ", begin);
    }
  }

  [[nodiscard]] Json read_object(uint64_t begin, uint64_t count) const {
    constexpr uint64_t kLargest = 100'000'000;  // The format's own limit on a header.
    require(begin, count);
    if (count > kLargest) {
      fail(DK_ERROR_VALUE, path_, ": expected at most ", kLargest, " bytes of JSON, got ", count);
    }
    std::string text(count, '\0');
    read(begin, count, text.data());
    Json json = JsonParser::parse(path_, text);
    if (json.kind != Json::Kind::kObject) fail(DK_ERROR_VALUE, path_, ": expected a JSON object");
    return json;
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  std::string path_;
  std::unique_ptr<std::FILE, Close> file_;
  uint64_t size_ = 0;
};

inline Json read_json(const std::string& path) {
  const File file(path);
  return file.read_object(0, file.size());
}

// One file: the size of a JSON header, the header, then the tensors. All is little-endian.
class Shard {
 public:
  explicit Shard(const std::string& path) : file_(path) {
    uint64_t header_bytes = 0;
    file_.read(0, sizeof(header_bytes), &header_bytes);
    header_ = file_.read_object(sizeof(header_bytes), header_bytes);
    data_start_ = sizeof(header_bytes) + header_bytes;
  }

  [[nodiscard]] const std::vector<std::string>& names() const { return header_.keys; }

  // To the host.
  [[nodiscard]] Array read(const std::string& name) const {
    const Json* entry = header_.find(name);
    if (entry == nullptr) fail(DK_ERROR_VALUE, "expected it in ", file_.path(), ", got none");
    const dk_dtype dtype = dtype_of(entry->find("dtype"));
    const std::vector<int64_t> shape = sizes_of(*entry, "shape");
    const std::vector<int64_t> range = sizes_of(*entry, "data_offsets");
    check_element_count("shape", shape);
    int64_t bytes = size_of(dtype);
    for (const int64_t size : shape) bytes *= size;
    if (range.size() != 2 || range[1] - range[0] != bytes) {
      fail(DK_ERROR_VALUE, "data_offsets: expected a range of ", bytes, " bytes for shape ",
           describe_list(shape), ", got ", describe_list(range));
    }
    file_.require(data_start_ + range[0], bytes);
    Array array({}, dtype, shape);
    file_.read(data_start_ + range[0], bytes, array.view().data);
    return array;
  }

 private:
  static dk_dtype dtype_of(const Json* json) {
    constexpr std::pair<const char*, dk_dtype> kNames[] = {
        {"F32", DK_FLOAT32}, {"BF16", DK_BFLOAT16}, {"F16", DK_FLOAT16},
        {"F64", DK_FLOAT64}, {"U32", DK_UINT32},    {"I32", DK_INT32}};
    const char* given = json != nullptr ? json->text.c_str() : "none";
    for (const auto& [name, dtype] : kNames) {
      if (std::string_view(name) == given) return dtype;
    }
    fail(DK_ERROR_DTYPE, "expected F32, BF16, F16, F64, U32 or I32, got ", given);
  }

  static std::vector<int64_t> sizes_of(const Json& entry, const char* key) {
    const Json* list = entry.find(key);
    bool sound =
        list != nullptr && list->kind == Json::Kind::kArray && list->items.size() <= DK_MAX_DIMS;
    std::vector<int64_t> sizes;
    for (size_t i = 0; sound && i < list->items.size(); ++i) {
      sizes.push_back(list->items[i].integer().value_or(-1));
      sound = sizes.back() >= 0;
    }
    if (sound) return sizes;
    fail(DK_ERROR_VALUE, key, ": expected a list of up to ", int{DK_MAX_DIMS}, " sizes");
  }

  File file_;
  Json header_;
  uint64_t data_start_ = 0;
};

// A directory's tensors. A shard is opened when it is first needed.
class Safetensors {
 public:
  // `directory` ends with a slash.
  explicit Safetensors(const std::string& directory) : directory_(directory) {
    const std::string single = "model.safetensors";
    const std::string index = directory + single + ".index.json";
    if (File::exists(directory + single) || !File::exists(index)) {
      for (const std::string& name : shard(single).names()) files_[name] = single;
      return;
    }
    const Json json = read_json(index);
    const Json* map = json.find("weight_map");
    if (map == nullptr) fail(DK_ERROR_VALUE, index, ": expected a weight_map, got none");
    for (size_t i = 0; i < map->keys.size(); ++i) files_[map->keys[i]] = map->items[i].text;
  }

  // The file of each tensor.
  [[nodiscard]] const std::map<std::string, std::string>& files() const { return files_; }

  Array read(const std::string& name) {
    try {
      const auto found = files_.find(name);
      if (found == files_.end()) fail(DK_ERROR_VALUE, "expected it in ", directory_, ", got none");
      return shard(found->second).read(name);
    } catch (const Error& error) {
      fail(error.status(), name, ": ", error.what());
    }
  }

 private:
  const Shard& shard(const std::string& file) {
    if (file.empty() || file.find('/') != std::string::npos) {
      fail(DK_ERROR_VALUE, "expected a file beside the index, got '", file, "'");
    }
    return shards_.try_emplace(file, directory_ + file).first->second;
  }

  std::string directory_;
  std::map<std::string, std::string> files_;
  std::map<std::string, Shard> shards_;
};

}  // namespace dk::objects
