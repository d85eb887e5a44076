// The functions of wgpu-native, loaded at run time: wgpu.DeviceCreateBuffer(...).
#pragma once

#include <wgpu.h>

#include <string>

// clang-format off
#define DK_WGPU_FUNCTIONS(X) \
  X(AdapterGetInfo) X(AdapterGetLimits) X(AdapterHasFeature) X(AdapterInfoFreeMembers) \
  X(AdapterRequestDevice) X(BindGroupLayoutRelease) X(BindGroupRelease) \
  X(BufferGetConstMappedRange) X(BufferMapAsync) X(BufferRelease) X(BufferUnmap) \
  X(CommandBufferRelease) X(CommandEncoderBeginComputePass) X(CommandEncoderClearBuffer) \
  X(CommandEncoderCopyBufferToBuffer) X(CommandEncoderFinish) X(CommandEncoderRelease) \
  X(ComputePassEncoderDispatchWorkgroups) X(ComputePassEncoderEnd) X(ComputePassEncoderRelease) \
  X(ComputePassEncoderSetBindGroup) X(ComputePassEncoderSetPipeline) X(ComputePipelineRelease) \
  X(CreateInstance) X(DeviceCreateBindGroup) X(DeviceCreateBindGroupLayout) X(DeviceCreateBuffer) \
  X(DeviceCreateCommandEncoder) X(DeviceCreateComputePipeline) X(DeviceCreatePipelineLayout) \
  X(DeviceCreateShaderModuleTrusted) X(DeviceDestroy) X(DeviceGetQueue) X(DevicePoll) \
  X(InstanceEnumerateAdapters) X(PipelineLayoutRelease) X(QueueSubmit) X(QueueWriteBuffer) \
  X(ShaderModuleRelease)
// clang-format on

namespace dk::webgpu {

struct Functions {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define DK_DECLARE(name) decltype(&wgpu##name) name;
  DK_WGPU_FUNCTIONS(DK_DECLARE)
#undef DK_DECLARE
};

// Filled by find_adapters.
extern Functions wgpu;

inline constexpr auto kSubgroupFeature = static_cast<WGPUFeatureName>(WGPUNativeFeature_Subgroup);

inline WGPUStringView view_of(const std::string& text) { return {text.data(), text.size()}; }

inline std::string text_of(WGPUStringView view) {
  if (view.data == nullptr) return {};
  return view.length == WGPU_STRLEN ? std::string(view.data) : std::string(view.data, view.length);
}

}  // namespace dk::webgpu
