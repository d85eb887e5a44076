// The entry points of deltakern/webgpu.h.
#include "deltakern/webgpu.h"

#include "abi/status.h"
#include "core/structs.h"
#include "platform/webgpu/adapters.h"
#include "platform/webgpu/memory.h"

using dk::check_pointer;
using dk::abi::guard;
namespace webgpu = dk::webgpu;

dk_status dk_webgpu_set_library(const char* path) {
  return guard("webgpu_set_library", [&] { webgpu::set_library(path); });
}

int32_t dk_webgpu_adapter_count() {
  size_t count = 0;
  guard("webgpu_adapter_count", [&] { count = webgpu::adapters().size(); });
  return static_cast<int32_t>(count);
}

dk_status dk_webgpu_get_adapter_info(int32_t adapter, dk_webgpu_adapter_info* info) {
  return guard("webgpu_get_adapter_info", [&] {
    dk::check_struct("info", info);
    const auto held = webgpu::lock();
    const webgpu::Adapter& found = webgpu::adapter_at(adapter);
    const webgpu::Limits limits = webgpu::limits_of({DK_DEVICE_WEBGPU, adapter});
    const webgpu::Queue* queue = webgpu::find_queue(adapter);
    dk::write_struct({.name = found.name.c_str(),
                      .api = found.api,
                      .kind = found.kind,
                      .subgroups = static_cast<int32_t>(limits.subgroups),
                      .f16 = static_cast<int32_t>(limits.f16),
                      .buffer_bytes = limits.buffer_bytes,
                      .binding_bytes = limits.binding_bytes,
                      .bindings = limits.bindings,
                      .pipelines = queue != nullptr ? std::ssize(queue->pipelines) : 0,
                      .dispatches = queue != nullptr ? queue->dispatches : 0,
                      .submissions = queue != nullptr ? queue->submissions : 0},
                     info);
  });
}

dk_status dk_webgpu_set_adapter(const char* choice) {
  return guard("webgpu_set_adapter", [&] { webgpu::choose_adapter(choice); });
}

dk_status dk_webgpu_get_adapter(int32_t* adapter) {
  return guard("webgpu_get_adapter", [&] {
    check_pointer("adapter", adapter);
    *adapter = webgpu::chosen_adapter();
  });
}

dk_status dk_webgpu_set_limits(const char* limits) {
  return guard("webgpu_set_limits", [&] { webgpu::lower_limits(limits); });
}

dk_status dk_webgpu_allocate(int32_t adapter, size_t bytes, void** data) {
  return guard("webgpu_allocate", [&] {
    check_pointer("data", static_cast<const void*>(data));
    *data = webgpu::allocate(adapter, bytes);
  });
}

dk_status dk_webgpu_free(void* data) {
  return guard("webgpu_free", [&] { webgpu::release(data); });
}

dk_status dk_webgpu_upload(void* target, const void* host, size_t bytes) {
  return guard("webgpu_upload", [&] {
    if (bytes != 0) check_pointer("host", host);
    webgpu::upload(target, host, bytes);
  });
}

dk_status dk_webgpu_download(void* host, const void* source, size_t bytes) {
  return guard("webgpu_download", [&] {
    if (bytes != 0) check_pointer("host", host);
    webgpu::download(host, source, bytes);
  });
}

dk_status dk_webgpu_copy(void* target, const void* source, size_t bytes) {
  return guard("webgpu_copy", [&] { webgpu::copy(target, source, bytes); });
}

dk_status dk_webgpu_flush(int32_t adapter) {
  return guard("webgpu_flush", [&] { webgpu::flush(adapter, /*wait=*/false); });
}

dk_status dk_webgpu_synchronize(int32_t adapter) {
  return guard("webgpu_synchronize", [&] { webgpu::flush(adapter, /*wait=*/true); });
}
