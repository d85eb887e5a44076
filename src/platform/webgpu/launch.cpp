#include "platform/webgpu/launch.h"

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "platform/webgpu/adapters.h"
#include "platform/webgpu/memory.h"
#include "platform/webgpu/source.h"

namespace dk::webgpu {
namespace {

constexpr int64_t kLargestInteger = std::numeric_limits<int32_t>::max();
// A binding holds whole vectors.
constexpr uint64_t kVectorBytes = 16;
constexpr size_t kMostCachedBindings = 4096;

// The bytes [begin, end) around a view's first element. Both are 0 if it is empty.
struct Reach {
  int64_t begin = 0;
  int64_t end = 0;
};

Reach reach_of(dk_dtype dtype, std::span<const int64_t> strides, Shape shape) {
  if (dtype == 0 || std::ranges::any_of(shape, [](int64_t size) { return size <= 0; })) return {};
  Reach reach = {0, size_of(dtype)};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t extent = (shape.begin()[axis] - 1) * strides[axis] * size_of(dtype);
    (extent < 0 ? reach.begin : reach.end) += extent;
  }
  return reach;
}

int32_t narrowed(std::string_view name, int64_t value) {
  if (value > kLargestInteger || value < -kLargestInteger) {
    fail(DK_ERROR_UNSUPPORTED, name, " = ", value, " is past WGSL's 32-bit integers");
  }
  return static_cast<int32_t>(value);
}

void check_limit(const std::string& what, int64_t count, const char* limit, int64_t most) {
  if (count <= most) return;
  fail(DK_ERROR_UNSUPPORTED, what, " needs ", count, ", past the adapter's ", limit, " of ", most);
}

std::array<uint32_t, 3> fold_grid(const std::string& shader, int64_t groups, int64_t most) {
  const int64_t side = std::max<int64_t>(most, 1);
  const int64_t rows = ceil_div(groups, side);
  const int64_t depth = ceil_div(rows, side);
  check_limit(shader, depth, "maxComputeWorkgroupsPerDimension", most);
  const int64_t height = ceil_div(rows, depth);
  return {static_cast<uint32_t>(ceil_div(groups, height * depth)), static_cast<uint32_t>(height),
          static_cast<uint32_t>(depth)};
}

template <class Value>
void append_bytes(std::string& key, const Value& value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

// Equal for launches with the same source.
std::string pipeline_key(const Launch::Declarations& declared, const Limits& limits) {
  std::string key = declared.shader;
  append_bytes(key, declared.threads << 2 | limits.subgroups << 1 | limits.f16);
  for (const Launch::Constant& constant : declared.constants) {
    key.append(constant.name).push_back(constant.is_bool ? '?' : '=');
    append_bytes(key, constant.value);
  }
  for (const Launch::Param& param : declared.params) {
    key.append(param.name).push_back(param.is_float ? '.' : ',');
  }
  for (const Launch::Tensor& tensor : declared.tensors) {
    key.append(tensor.name);
    for (const int trait : {0, tensor.rank, tensor.fixed ? tensor.dtype : -1, int{tensor.vectors},
                            int{tensor.output}, int{tensor.writable}}) {
      key.push_back(static_cast<char>(trait));
    }
  }
  return key;
}

// The buffer of each tensor, or nullptr for an empty one. Marks the tensors that are writable, as
// one dispatch cannot bind a buffer in both ways.
std::vector<Buffer*> find_buffers(std::vector<Launch::Tensor>& tensors, int index) {
  std::vector<Buffer*> buffers(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Launch::Tensor& tensor = tensors[i];
    if (tensor.begin == tensor.end) continue;
    buffers[i] = &find_buffer(tensor.name.c_str(), tensor.begin, tensor.end - tensor.begin);
    if (buffers[i]->index != index) {
      fail(DK_ERROR_DEVICE, tensor.name, ": expected a buffer of webgpu:", index,
           ", got one of webgpu:", buffers[i]->index);
    }
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (size_t j = 0; tensors[i].output && buffers[i] != nullptr && j < tensors.size(); ++j) {
      if (buffers[j] == buffers[i]) tensors[j].writable = true;
    }
  }
  return buffers;
}

Binding bind(const Launch::Tensor& tensor, const Buffer& buffer, const Limits& limits) {
  const uint64_t offset = (tensor.begin - buffer.address) / kBindingAlignment * kBindingAlignment;
  const uint64_t bytes = round_up<uint64_t>(tensor.end - buffer.address, kVectorBytes) - offset;
  check_limit(tensor.name, static_cast<int64_t>(bytes), "maxStorageBufferBindingSize",
              limits.binding_bytes);
  return {buffer.handle.get(), offset, bytes};
}

const Handle& cached_pipeline(Queue& queue, const Launch::Declarations& declared,
                              const Limits& limits, size_t param_count) {
  const std::string key = pipeline_key(declared, limits);
  if (const auto found = queue.pipelines.find(key); found != queue.pipelines.end()) {
    return found->second;
  }
  std::vector<bool> writable;
  for (const Launch::Tensor& tensor : declared.tensors) {
    if (tensor.bound()) writable.push_back(tensor.writable);
  }
  const Handle pipeline =
      queue.driver->create_pipeline(declared.shader, compose_source(declared, limits),
                                    round_up<size_t>(param_count * 4, kVectorBytes), writable);
  return queue.pipelines[key] = pipeline;
}

const Handle& cached_bindings(Queue& queue, const Handle& pipeline,
                              std::span<const Binding> bindings) {
  std::string key(reinterpret_cast<const char*>(bindings.data()), bindings.size_bytes());
  append_bytes(key, reinterpret_cast<uintptr_t>(pipeline.get()));
  if (const auto found = queue.bindings.find(key); found != queue.bindings.end()) {
    return found->second;
  }
  if (queue.bindings.size() >= kMostCachedBindings) queue.bindings.clear();
  const Handle made = queue.driver->create_bindings(pipeline, bindings);
  return queue.bindings[key] = made;
}

}  // namespace

Launch::Launch(const Context& context, std::string_view shader, int threads)
    : context_(context), declared_{.shader = std::string(shader), .threads = threads} {
  declared_.params.reserve(32);
  declared_.tensors.reserve(32);
}

Launch& Launch::add_constant(std::string_view name, int64_t value, bool is_bool) {
  declared_.constants.push_back({std::string(name), narrowed(name, value), is_bool});
  return *this;
}

Launch& Launch::add_integer(std::string_view name, int64_t value) {
  declared_.params.push_back(
      {std::string(name), static_cast<uint32_t>(narrowed(name, value)), false});
  return *this;
}

Launch& Launch::add_float(std::string_view name, float value) {
  declared_.params.push_back({std::string(name), bit_cast<uint32_t>(value), true});
  return *this;
}

Launch& Launch::add_tensor(std::string_view name, const void* data, dk_dtype dtype,
                           std::span<const int64_t> strides, Shape shape, Access access,
                           bool output) {
  if (shape.size() != strides.size()) fail(DK_ERROR_INTERNAL, name, ": a size for each axis");
  Tensor tensor = {.name = std::string(name),
                   .dtype = dtype,
                   .rank = static_cast<int>(shape.size()),
                   .fixed = access == Access::kFixed,
                   .output = output,
                   .writable = output};
  if (const Reach reach = reach_of(dtype, strides, shape); reach.begin != reach.end) {
    tensor.first = reinterpret_cast<uintptr_t>(data);
    tensor.begin = tensor.first + reach.begin;
    tensor.end = tensor.first + reach.end;
    const int64_t element = size_of(dtype);
    tensor.vectors = tensor.fixed && (element == 2 || element == 4) && strides.back() == 1 &&
                     shape.end()[-1] % 4 == 0 && tensor.first % (4 * element) == 0;
    for (int axis = 0; axis < tensor.rank; ++axis) {
      // One that does not fit belongs to a tensor that no binding holds.
      const int64_t stride = shape.begin()[axis] == 1 ? 0 : strides[axis];
      tensor.strides[axis] = static_cast<int32_t>(stride);
      if (axis + 1 < tensor.rank && stride % 4 != 0) tensor.vectors = false;
    }
  }
  declared_.tensors.push_back(std::move(tensor));
  return *this;
}

Launch& Launch::sequences(const Sequences& sequences) {
  const View<1> error_flag = {context_.error_flag, context_.error_flag != nullptr ? DK_INT32 : 0};
  return param("sequence_count", sequences.count)
      .param("sequence_batch", sequences.batch)
      .param("sequence_tokens", sequences.tokens)
      .param("first_valid_slot", std::min(sequences.first_valid_slot, kLargestInteger))
      .param("initial_slots", sequences.initial_slots)
      .param("final_slots", sequences.final_slots)
      .input("cu_seqlens", sequences.cu_seqlens, {sequences.count + 1})
      .input("read_slots", sequences.read_slots, {sequences.count})
      .input("write_slots", sequences.write_slots, {sequences.count})
      .input("fresh", sequences.fresh, {sequences.count})
      .output("error_flag", error_flag, {1});
}

void Launch::run(int64_t groups) {
  if (groups == 0) return;
  const auto held = lock();
  const Limits limits = limits_of(context_.device);
  Queue& queue = queue_of(context_.device.index);
  queue.driver->check_alive();
  const std::string& shader = declared_.shader;
  check_limit(shader, declared_.threads, "maxComputeInvocationsPerWorkgroup", limits.threads);
  Dispatch dispatch = {.grid = fold_grid(shader, narrowed("workgroups", groups), limits.groups)};
  param("grid_groups", groups).param("grid_width", dispatch.grid[0]);
  param("grid_height", dispatch.grid[1]);
  for (const Param& each : declared_.params) dispatch.params.push_back(each.bits);

  const std::vector<Buffer*> buffers = find_buffers(declared_.tensors, context_.device.index);
  std::vector<Binding> bindings;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Tensor& tensor = declared_.tensors[i];
    int64_t offset = 0;
    if (Buffer* buffer = buffers[i]) {
      bindings.push_back(bind(tensor, *buffer, limits));
      offset = static_cast<int64_t>(tensor.first - buffer->address - bindings.back().offset);
      buffer->last_batch = queue.batch;
    } else if (tensor.bound()) {
      bindings.push_back({queue.blanks[tensor.writable ? 1 : 0].get(), 0, kBindingAlignment});
    }
    dispatch.params.push_back(static_cast<uint32_t>(offset / size_of(tensor.dtype)));
    dispatch.params.push_back(static_cast<uint32_t>(tensor.dtype));
    dispatch.params.insert(dispatch.params.end(), tensor.strides, tensor.strides + tensor.rank);
  }
  check_limit(shader, std::ssize(bindings), "maxStorageBuffersPerShaderStage", limits.bindings);

  dispatch.pipeline = cached_pipeline(queue, declared_, limits, dispatch.params.size());
  dispatch.bindings = cached_bindings(queue, dispatch.pipeline, bindings);
  queue.pending.emplace_back(std::move(dispatch));
  ++queue.dispatches;
  declared_.params.resize(declared_.params.size() - 3);  // So that it can run again.
}

bool fits_binding(dk_device device, dk_dtype dtype, std::span<const int64_t> strides, Shape shape) {
  const Reach reach = reach_of(dtype, strides, shape);
  const auto margin = static_cast<int64_t>(kBindingAlignment + kVectorBytes);
  return reach.end - reach.begin + margin <= limits_of(device).binding_bytes;
}

}  // namespace dk::webgpu
