#include "platform/webgpu/source.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "core/error.h"

namespace dk::webgpu {
namespace {

using Tensor = Launch::Tensor;

constexpr std::string_view kInclude = "#include \"";

// Unlike concat, it throws if memory runs out: a shader that lacks a piece might still compile.
template <class... Parts>
std::string wgsl(const Parts&... parts) {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);
  (text << ... << parts);
  return text.str();
}

// Appends a file in which each #include line is replaced by its file, the first time it is named.
// NOLINTNEXTLINE(misc-no-recursion): no file is entered twice.
void append_file(std::string_view path, std::set<std::string_view>& seen, std::string& out) {
  if (!seen.insert(path).second) return;
  const auto shaders = embedded_shaders();
  const auto shader = std::ranges::find(shaders, path, &EmbeddedShader::path);
  if (shader == shaders.end()) fail(DK_ERROR_INTERNAL, "there is no shader ", path);
  for (std::string_view rest = shader->text; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.starts_with(kInclude)) {
      append_file(line.substr(kInclude.size(), line.rfind('"') - kInclude.size()), seen, out);
    } else {
      out.append(line).append("\n");
    }
  }
}

// How a tensor's binding is typed, and the bodies of the functions that differ with that. In all
// this text, $ stands for the tensor's name.
struct Storage {
  const char* element;
  const char* word;
  const char* put = "";  // Stores `bits` in word `at`.
  const char* load = "return element_of($_dtype(), $_word(at >> u32($_dtype() != FLOAT32)), at);";
  const char* store = "$_put(at, bitcast<u32>(x));";
  const char* load4 =
      "let s = $_step();"
      "return vec4f($_load(at), $_load(at + s), $_load(at + 2 * s), $_load(at + 3 * s));";
  const char* store4 = "for (var i = 0; i < 4; i++) { $_store(at + i * $_step(), x[i]); }";
  const char* word4 =
      "let s = $_step();"
      "return vec4u($_word(at), $_word(at + s), $_word(at + 2 * s), $_word(at + 3 * s));";
};

// Two threads may store the halves of one word, so 16-bit outputs need atomics.
Storage atomic_storage(const Tensor& tensor) {
  Storage storage = {"atomic<u32>", "return atomicLoad(&$_data[at]);",
                     "atomicStore(&$_data[at], bits);"};
  storage.store =
      "if $_dtype() == FLOAT32 { $_put(at, bitcast<u32>(x)); } else if $_present() {"
      "  let shift = u32(at & 1) * 16u;"
      "  atomicAnd(&$_data[at >> 1u], ~(0xffffu << shift));"
      "  atomicOr(&$_data[at >> 1u], narrow($_dtype(), x) << shift); }";
  if (tensor.vectors) {
    storage.load4 =
        "return vec4f(widen($_dtype(), $_word(at >> 1u)), widen($_dtype(), $_word((at >> 1u) + "
        "1)));";
    storage.store4 =
        "$_put(at >> 1u, narrow($_dtype(), x.x) | (narrow($_dtype(), x.y) << 16u));"
        "$_put((at >> 1u) + 1, narrow($_dtype(), x.z) | (narrow($_dtype(), x.w) << 16u));";
  }
  return storage;
}

// The value is rounded first, which makes the adapter's own conversion exact.
Storage f16_storage(const Tensor& tensor) {
  Storage storage = {"f16", "return 0u;"};
  storage.load = "return f32($_data[at]);";
  storage.store = "$_data[at] = f16(round_to_float16(x));";
  if (!tensor.vectors) return storage;
  storage.element = "vec4<f16>";
  storage.load = "return f32($_data[at >> 2u][at & 3]);";
  storage.store = "$_data[at >> 2u][at & 3] = f16(round_to_float16(x));";
  storage.load4 = "return vec4f($_data[at >> 2u]);";
  storage.store4 =
      "$_data[at >> 2u] = vec4<f16>(vec4f(round_to_float16(x.x), round_to_float16(x.y),"
      "                                   round_to_float16(x.z), round_to_float16(x.w)));";
  return storage;
}

Storage storage_of(const Tensor& tensor, const Limits& limits) {
  if (!tensor.bound()) return {"", "return 0u;"};
  if (tensor.fixed && tensor.dtype == DK_FLOAT16 && limits.f16 != 0) return f16_storage(tensor);
  const bool narrow = size_of(tensor.dtype) == 2;
  if (tensor.output && (!tensor.fixed || narrow)) return atomic_storage(tensor);
  if (!tensor.vectors) return {"u32", "return $_data[at];", "$_data[at] = bits;"};
  if (narrow) {
    Storage storage = {"vec2u", "return $_data[at >> 1u][at & 1];"};
    storage.load4 =
        "let words = $_data[at >> 2u];"
        "return vec4f(widen($_dtype(), words.x), widen($_dtype(), words.y));";
    return storage;
  }
  Storage storage = {"vec4u", "return $_data[at >> 2u][at & 3];",
                     "$_data[at >> 2u][at & 3] = bits;"};
  storage.word4 = "return $_data[at >> 2u];";
  storage.load4 = "return bitcast<vec4f>($_data[at >> 2u]);";
  storage.store4 = "$_data[at >> 2u] = bitcast<vec4u>(x);";
  return storage;
}

constexpr const char* kInteger =
    "if $_dtype() == INT64 { return saturate_int64($_word(2 * at), $_word(2 * at + 1)); }"
    "if $_dtype() == BOOL { return i32(($_word(at >> 2u) >> (u32(at & 3) * 8u)) & 0xffu); }"
    "return bitcast<i32>($_word(at));";
constexpr const char* kStoreInteger =
    "if $_dtype() == INT64 {"
    "  $_put(2 * at, bitcast<u32>(x)); $_put(2 * at + 1, bitcast<u32>(x >> 31u));"
    "} else if $_present() { $_put(at, bitcast<u32>(x)); }";

std::string named(std::string text, const std::string& name) {
  for (size_t at = text.find('$'); at != std::string::npos; at = text.find('$', at)) {
    text.replace(at, 1, name);
  }
  return text;
}

std::string declare_position(const Tensor& tensor) {
  std::string indices;
  std::string sum = "params.$_offset";
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const bool dense = tensor.vectors && axis == tensor.rank - 1;
    indices += wgsl("i", axis, ": i32, ");
    sum += wgsl(" + i", axis, dense ? "" : wgsl(" * params.$_stride", axis));
  }
  return wgsl("fn $_at(", indices, ") -> i32 { return ", sum, "; }\n");
}

// Only the functions that `users` names, and those that they call, as unused ones take time too.
std::string declare_tensor(const Tensor& tensor, int binding, const Limits& limits,
                           const std::string& users) {
  const Storage storage = storage_of(tensor, limits);
  std::string text = declare_position(tensor);
  if (tensor.bound()) {
    text +=
        wgsl("@group(0) @binding(", binding, ") var<storage, ",
             tensor.writable ? "read_write" : "read", "> $_data: array<", storage.element, ">;\n");
  }
  const auto define = [&](const std::string& name, const char* signature, const std::string& body) {
    if (users.find(tensor.name + name + "(") == std::string::npos &&
        text.find("$" + name + "(") == std::string::npos) {
      return;
    }
    text += wgsl("fn $", name, signature, " { ", body, " }\n");
  };
  if (tensor.output) {
    define("_store4", "(at: i32, x: vec4f)", storage.store4);
    define("_store", "(at: i32, x: f32)", storage.store);
    define("_store_integer", "(at: i32, x: i32)", kStoreInteger);
    define("_put", "(at: i32, bits: u32)", storage.put);
  }
  define("_load4", "(at: i32) -> vec4f", storage.load4);
  define("_load", "(at: i32) -> f32", storage.load);
  define("_integer", "(at: i32) -> i32", kInteger);
  define("_word4", "(at: i32) -> vec4u", storage.word4);
  define("_word", "(at: i32) -> u32", storage.word);
  define("_step", "() -> i32", wgsl("return params.$_stride", tensor.rank - 1, ";"));
  define("_present", "() -> bool", "return $_dtype() != 0;");
  define("_dtype", "() -> i32",
         wgsl("return ", tensor.fixed ? wgsl(tensor.dtype) : "params.$_dtype", ";"));
  return named(text, tensor.name);
}

std::string declare_params(const Launch::Declarations& declared) {
  std::string text = "struct Params {\n";
  for (const Launch::Param& param : declared.params) {
    text += param.name + (param.is_float ? ": f32,\n" : ": i32,\n");
  }
  for (const Tensor& tensor : declared.tensors) {
    text += named("$_offset: i32, $_dtype: i32,", tensor.name);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      text += wgsl(" ", tensor.name, "_stride", axis, ": i32,");
    }
    text += "\n";
  }
  return text + "}\n@group(0) @binding(0) var<uniform> params: Params;\n";
}

}  // namespace

std::string compose_source(const Launch::Declarations& declared, const Limits& limits) {
  std::set<std::string_view> seen;
  std::string code;
  append_file(declared.shader, seen, code);
  append_file("platform/webgpu/prelude.wgsl", seen, code);
  append_file(limits.subgroups != 0 ? "platform/webgpu/entry_subgroups.wgsl"
                                    : "platform/webgpu/entry_plain.wgsl",
              seen, code);

  std::string text = wgsl("const THREADS: i32 = ", declared.threads, ";\n");
  for (const auto& [name, value, is_bool] : declared.constants) {
    text += is_bool ? wgsl("const ", name, " = ", value != 0 ? "true" : "false", ";\n")
                    : wgsl("const ", name, ": i32 = ", value, ";\n");
  }
  text += declare_params(declared);
  int binding = 0;
  for (const Tensor& tensor : declared.tensors) {
    binding += tensor.bound() ? 1 : 0;
    text += declare_tensor(tensor, binding, limits, code);
  }
  // On the shader's first line, so that errors have the line numbers of a file with no includes.
  return (limits.f16 != 0 ? "enable f16; " : "") + code + text;
}

}  // namespace dk::webgpu
