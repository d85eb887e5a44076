// This uses XLA's C interface, and only what its version 0.3 has. Later headers build it too.
#include "xla/handler.h"

#include <xla/ffi/api/c_api.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <tuple>
#include <vector>

#include "common/host.h"
#include "xla/named_call.h"

namespace dk::xla {
namespace {

// XLA refuses a handler that claims a later version than its own.
constexpr int kMajorVersion = 0;
constexpr int kMinorVersion = 3;
static_assert(XLA_FFI_API_MAJOR == kMajorVersion && XLA_FFI_API_MINOR >= kMinorVersion);

bool succeeded(const XLA_FFI_CallFrame& frame, XLA_FFI_Error* error) {
  if (error == nullptr) return true;
  XLA_FFI_Error_Destroy_Args args = {.struct_size = sizeof(args), .error = error};
  frame.api->XLA_FFI_Error_Destroy(&args);
  return false;
}

// ---- Arguments ----

dk_dtype convert_dtype(XLA_FFI_DataType type) {
  switch (type) {
    case XLA_FFI_DataType_F32:
      return DK_FLOAT32;
    case XLA_FFI_DataType_BF16:
      return DK_BFLOAT16;
    case XLA_FFI_DataType_F16:
      return DK_FLOAT16;
    case XLA_FFI_DataType_F64:
      return DK_FLOAT64;
    case XLA_FFI_DataType_S32:
      return DK_INT32;
    case XLA_FFI_DataType_S64:
      return DK_INT64;
    case XLA_FFI_DataType_U32:
      return DK_UINT32;
    case XLA_FFI_DataType_PRED:
      return DK_BOOL;
    default:
      return 0;  // The op refuses it by name.
  }
}

const XLA_FFI_Buffer& buffer_at(const XLA_FFI_CallFrame& frame, int64_t position) {
  if (position < 0 || position >= frame.args.size + frame.rets.size) {
    throw Refusal(DK_ERROR_VALUE, "an attribute names a buffer that the custom call lacks");
  }
  return *static_cast<const XLA_FFI_Buffer*>(position < frame.args.size
                                                 ? frame.args.args[position]
                                                 : frame.rets.rets[position - frame.args.size]);
}

dk_tensor convert_buffer(const XLA_FFI_Buffer& buffer, dk_device device) {
  if (buffer.rank > DK_MAX_DIMS) throw Refusal(DK_ERROR_SHAPE, "a buffer has too many axes");
  dk_tensor tensor = {.data = buffer.data,
                      .device = device,
                      .dtype = convert_dtype(buffer.dtype),
                      .ndim = static_cast<int32_t>(buffer.rank)};
  std::copy_n(buffer.dims, buffer.rank, tensor.shape);
  make_dense(tensor);
  return tensor;
}

std::string_view as_text(const void* attribute) {
  const auto* span = static_cast<const XLA_FFI_ByteSpan*>(attribute);
  return {span->ptr, span->len};
}

struct Arguments {
  std::vector<Argument> named;  // XLA sorts them.
  dk_tensor workspace = {};
};

Arguments read_attributes(const XLA_FFI_CallFrame& frame, dk_device device) {
  Arguments arguments;
  arguments.named.reserve(frame.attrs.size);
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    const std::string_view name = as_text(frame.attrs.names[i]);
    const auto add = [&](auto value) { arguments.named.push_back({name, value}); };
    if (frame.attrs.types[i] == XLA_FFI_AttrType_STRING) {
      add(as_text(frame.attrs.attrs[i]));
      continue;
    }
    const auto scalar = frame.attrs.types[i] == XLA_FFI_AttrType_SCALAR
                            ? *static_cast<const XLA_FFI_Scalar*>(frame.attrs.attrs[i])
                            : XLA_FFI_Scalar{};
    if (scalar.dtype == XLA_FFI_DataType_PRED) {
      add(*static_cast<const bool*>(scalar.value));
    } else if (scalar.dtype == XLA_FFI_DataType_S64) {
      add(*static_cast<const int64_t*>(scalar.value));
    } else if (scalar.dtype == XLA_FFI_DataType_F64) {
      add(*static_cast<const double*>(scalar.value));
    } else if (scalar.dtype == XLA_FFI_DataType_S32) {
      const int32_t position = *static_cast<const int32_t*>(scalar.value);
      const dk_tensor tensor = convert_buffer(buffer_at(frame, position), device);
      if (name == "workspace") {
        arguments.workspace = tensor;
      } else {
        add(tensor);
      }
    } else {
      throw Refusal(DK_ERROR_DTYPE, std::string(name) + ": an attribute of an unknown type");
    }
  }
  return arguments;
}

// ---- CPU ----

// The handler may itself occupy the pool's only free thread. So it works too, and waits for tasks
// that have begun, never for a helper to start. A late helper finds nothing left.
struct Queue {
  Queue(int64_t tasks, void (*function)(void*, int64_t), void* argument)
      : count(tasks), task(function), data(argument) {}

  void drain() {
    int64_t own = 0;
    for (int64_t i = next++; i < count; i = next++, ++own) task(data, i);
    const std::scoped_lock held(mutex);
    done += own;
    if (done == count) finished.notify_one();
  }

  void wait() {
    std::unique_lock held(mutex);
    finished.wait(held, [&] { return done == count; });
  }

  int64_t count;
  void (*task)(void*, int64_t);
  void* data;
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  std::condition_variable finished;
  int64_t done = 0;  // Needs the mutex.
};

int64_t thread_count(const XLA_FFI_CallFrame& frame) {
  int64_t threads = 0;
  XLA_FFI_ThreadPool_NumThreads_Args args = {
      .struct_size = sizeof(args), .ctx = frame.ctx, .num_threads = &threads};
  return succeeded(frame, frame.api->XLA_FFI_ThreadPool_NumThreads(&args)) ? threads : 0;
}

void parallel_for(void* self, int64_t count, void (*task)(void*, int64_t), void* data) {
  using Share = std::shared_ptr<Queue>;
  const auto& frame = *static_cast<const XLA_FFI_CallFrame*>(self);
  const Share queue = std::make_shared<Queue>(count, task, data);
  for (int64_t helpers = std::min(count, thread_count(frame)) - 1; helpers > 0; --helpers) {
    std::unique_ptr<Share> share(new (std::nothrow) Share(queue));
    if (share == nullptr) break;
    XLA_FFI_ThreadPool_Schedule_Args args = {
        .struct_size = sizeof(args),
        .ctx = frame.ctx,
        .task = [](void* own) { (*std::unique_ptr<Share>(static_cast<Share*>(own)))->drain(); },
        .data = share.get()};
    if (!succeeded(frame, frame.api->XLA_FFI_ThreadPool_Schedule(&args))) break;
    std::ignore = share.release();
  }
  queue->drain();
  queue->wait();
}

void set_workspace(void* start, size_t space, dk_call& call) {
  call.workspace = std::align(DK_WORKSPACE_ALIGNMENT, 0, start, space);
  call.workspace_bytes = call.workspace != nullptr ? space : 0;
}

void run_on_cpu(XLA_FFI_CallFrame& frame) {
  Arguments arguments = read_attributes(frame, {DK_DEVICE_CPU, 0});
  for (int64_t i = 0; i < frame.rets.size; ++i) {
    const XLA_FFI_Buffer& result = buffer_at(frame, frame.args.size + i);
    bindings::advise_huge_pages(result.data, dense_bytes(convert_buffer(result, {})));
  }
  const dk_thread_pool pool = {.struct_size = sizeof(dk_thread_pool),
                               .self = &frame,
                               .threads = thread_count(frame),
                               .parallel_for = parallel_for};
  call_by_name(arguments.named, [&](const bindings::EntryPoints& op, dk_call& call) {
    if (pool.threads > 0 && !bindings::own_pool_is_requested()) call.thread_pool = &pool;
    dk_plan plan = {.struct_size = sizeof(dk_plan)};
    check(op.plan(op.args, &call, &plan));
    const size_t space = plan.workspace_bytes + DK_WORKSPACE_ALIGNMENT;
    // NOLINTNEXTLINE(*-avoid-c-arrays): a vector would write to every page first.
    const auto workspace = std::make_unique_for_overwrite<char[]>(space);
    bindings::advise_huge_pages(workspace.get(), space);
    set_workspace(workspace.get(), space, call);
    check(op.run(op.args, &call));
  });
}

// ---- CUDA ----

// XLA owns the workspace, so the call only launches kernels, and a command buffer can record it.
void run_on_cuda(XLA_FFI_CallFrame& frame) {
  XLA_FFI_DeviceOrdinal_Get_Args device = {.struct_size = sizeof(device), .ctx = frame.ctx};
  XLA_FFI_Stream_Get_Args stream = {.struct_size = sizeof(stream), .ctx = frame.ctx};
  if (!succeeded(frame, frame.api->XLA_FFI_DeviceOrdinal_Get(&device)) ||
      !succeeded(frame, frame.api->XLA_FFI_Stream_Get(&stream))) {
    throw Refusal(DK_ERROR_DEVICE, "XLA gave the custom call no CUDA stream");
  }
  Arguments arguments = read_attributes(frame, {DK_DEVICE_CUDA, device.device_ordinal});
  call_by_name(arguments.named, [&](const bindings::EntryPoints& op, dk_call& call) {
    call.stream = stream.stream;
    set_workspace(arguments.workspace.data, arguments.workspace.shape[0], call);
    const dk_status status = op.run(op.args, &call);
    if (status != DK_ERROR_WORKSPACE) return check(status);
    throw Refusal(status, std::string(dk_last_error()) +
                              ". It was compiled for another kernel: call jax.clear_caches()");
  });
}

// ---- Entry ----

XLA_FFI_Error* make_error(const XLA_FFI_CallFrame& frame, XLA_FFI_Error_Code code,
                          const char* message) {
  XLA_FFI_Error_Create_Args args = {.struct_size = sizeof(args), .message = message, .errc = code};
  return frame.api->XLA_FFI_Error_Create(&args);
}

template <auto kRun, XLA_FFI_Handler_Traits kTraits>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  if (auto* extension = frame->extension_start;
      extension != nullptr && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata.api_version = {.struct_size = sizeof(XLA_FFI_Api_Version),
                            .major_version = kMajorVersion,
                            .minor_version = kMinorVersion};
    metadata.traits = kTraits;
    metadata.state_type_id = {};
    return nullptr;
  }
  try {
    kRun(*frame);
    return nullptr;
  } catch (const Refusal& refusal) {
    const bool bad_input = refusal.status <= DK_ERROR_VALUE;
    return make_error(
        *frame,
        bad_input ? XLA_FFI_Error_Code_INVALID_ARGUMENT : XLA_FFI_Error_Code_FAILED_PRECONDITION,
        refusal.what());
  } catch (const std::bad_alloc&) {
    return make_error(*frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "deltakern: out of memory");
  } catch (const std::exception& error) {
    return make_error(*frame, XLA_FFI_Error_Code_INTERNAL, error.what());
  }
}

}  // namespace

void* cpu_handler() { return reinterpret_cast<void*>(&handle<run_on_cpu, 0>); }

void* cuda_handler() {
  return reinterpret_cast<void*>(
      &handle<run_on_cuda, XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE>);
}

}  // namespace dk::xla
