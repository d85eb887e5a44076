#include "platform/webgpu/native/library.h"

#include <dlfcn.h>

#include <algorithm>

#include "core/error.h"
#include "platform/webgpu/driver.h"

namespace dk::webgpu {

constinit Functions wgpu = {};

namespace {

// Its structs change between major versions. cmake/webgpu.cmake checks the headers for the same.
constexpr uint32_t kMajorVersion = DK_WGPU_MAJOR_VERSION;
// Shaders index with 32-bit signed integers.
constexpr uint64_t kMostBindingBytes = (uint64_t{1} << 31U) - kBindingAlignment;

template <class Function>
void find_function(void* library, const std::string& path, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function != nullptr) return;
  fail(DK_ERROR_DEVICE, "expected wgpu-native ", kMajorVersion, ", but ", path, " has no ", name);
}

void load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(DK_ERROR_DEVICE, "cannot load wgpu-native (", dlerror(),
         "): install deltakern[webgpu], or name the library in DELTAKERN_WGPU_LIBRARY");
  }
  decltype(&wgpuGetVersion) get_version = nullptr;
  find_function(library, path, "wgpuGetVersion", get_version);
  if (const uint32_t major = get_version() >> 24U; major != kMajorVersion) {
    fail(DK_ERROR_DEVICE, "expected wgpu-native ", kMajorVersion, ", but ", path, " is version ",
         major);
  }
#define DK_FIND(name) find_function(library, path, "wgpu" #name, wgpu.name);
  DK_WGPU_FUNCTIONS(DK_FIND)
#undef DK_FIND
}

dk_webgpu_adapter_kind kind_of(WGPUAdapterType type) {
  if (type == WGPUAdapterType_DiscreteGPU) return DK_WEBGPU_DISCRETE;
  if (type == WGPUAdapterType_IntegratedGPU) return DK_WEBGPU_INTEGRATED;
  return type == WGPUAdapterType_CPU ? DK_WEBGPU_SOFTWARE : DK_WEBGPU_OTHER;
}

Adapter describe(WGPUAdapter native) {
  WGPUAdapterInfo info = {};
  WGPULimits limits = {};
  wgpu.AdapterGetInfo(native, &info);
  wgpu.AdapterGetLimits(native, &limits);
  const auto whole_blocks = [](uint64_t bytes, uint64_t most) {
    return static_cast<int64_t>(std::min(bytes, most) / kBindingAlignment * kBindingAlignment);
  };
  Adapter adapter = {
      .name = text_of(info.device),
      .api = info.backendType == WGPUBackendType_Metal ? "Metal" : "Vulkan",
      .kind = kind_of(info.adapterType),
      .limits = {.buffer_bytes = whole_blocks(limits.maxBufferSize, uint64_t{1} << 40U),
                 .binding_bytes =
                     whole_blocks(limits.maxStorageBufferBindingSize, kMostBindingBytes),
                 .bindings = limits.maxStorageBuffersPerShaderStage,
                 .groups = limits.maxComputeWorkgroupsPerDimension,
                 .threads = std::min(limits.maxComputeInvocationsPerWorkgroup,
                                     limits.maxComputeWorkgroupSizeX),
                 .workgroup_bytes = limits.maxComputeWorkgroupStorageSize,
                 .subgroups = wgpu.AdapterHasFeature(native, kSubgroupFeature) != 0 ? 1 : 0,
                 .f16 = wgpu.AdapterHasFeature(native, WGPUFeatureName_ShaderF16) != 0 ? 1 : 0},
      .native = native};
  wgpu.AdapterInfoFreeMembers(info);
  return adapter;
}

}  // namespace

const char* why_no_driver() { return nullptr; }

std::vector<Adapter> find_adapters(const std::string& path) {
  load(path);
  // OpenGL would list the same cards again, with lower limits and a context for each thread.
  WGPUInstanceExtras extras = {.chain = {.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras)},
                               .backends = WGPUInstanceBackend_Vulkan | WGPUInstanceBackend_Metal,
                               .flags = WGPUInstanceFlag_DiscardHalLabels};
  const WGPUInstanceDescriptor descriptor = {.nextInChain = &extras.chain};
  WGPUInstance instance = wgpu.CreateInstance(&descriptor);
  if (instance == nullptr) fail(DK_ERROR_DEVICE, "wgpu-native could not make an instance");
  std::vector<WGPUAdapter> natives(wgpu.InstanceEnumerateAdapters(instance, nullptr, nullptr));
  if (!natives.empty()) wgpu.InstanceEnumerateAdapters(instance, nullptr, natives.data());
  std::vector<Adapter> adapters(natives.size());
  std::ranges::transform(natives, adapters.begin(), describe);
  return adapters;
}

}  // namespace dk::webgpu
