#include "platform/webgpu/driver.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/portable.h"
#include "platform/webgpu/native/library.h"
#include "platform/webgpu/native/sentry.h"

namespace dk::webgpu {
namespace {

// Larger transfers go in pieces, which bounds the memory that they pass through.
constexpr size_t kPieceBytes = size_t{64} << 20U;

struct Pipeline {
  Handle layout, pipeline;
  size_t param_bytes;
};

WGPUBuffer buffer_of(const Handle& handle) { return static_cast<WGPUBuffer>(handle.get()); }

const Pipeline& pipeline_of(const Handle& handle) { return *static_cast<Pipeline*>(handle.get()); }

// wgpu-native reports an error before the call at fault returns, and aborts if the faulty object is
// ever submitted. So each step is checked before the next.
class NativeDriver final : public Driver {
 public:
  explicit NativeDriver(const Adapter& adapter) : name_(adapter.name) {
    auto* native = static_cast<WGPUAdapter>(adapter.native);
    WGPULimits limits = {};
    wgpu.AdapterGetLimits(native, &limits);
    std::vector<WGPUFeatureName> features;
    if (adapter.limits.subgroups != 0) features.push_back(kSubgroupFeature);
    if (adapter.limits.f16 != 0) features.push_back(WGPUFeatureName_ShaderF16);
    const WGPUDeviceDescriptor descriptor = {
        .requiredFeatureCount = features.size(),
        .requiredFeatures = features.data(),
        .requiredLimits = &limits,
        .deviceLostCallbackInfo = {.mode = WGPUCallbackMode_AllowSpontaneous,
                                   .callback = on_loss,
                                   .userdata1 = this},
        .uncapturedErrorCallbackInfo = {.callback = on_error, .userdata1 = this}};
    wgpu.AdapterRequestDevice(
        native, &descriptor,
        {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = on_device, .userdata1 = this});
    if (device_ == nullptr) fail(DK_ERROR_DEVICE, "cannot open ", name_, ": ", error_);
    queue_ = wgpu.DeviceGetQueue(device_);
  }

  [[nodiscard]] bool lost() const override { return lost_; }

  void check_alive() const override {
    if (!lost_) return;
    fail(DK_ERROR_DEVICE, "the device ", name_, " was lost (", loss_,
         "): its buffers are gone, and the next allocation opens it again");
  }

  Handle create_buffer(uint64_t bytes) override {
    return create_buffer(
        bytes, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst);
  }

  Handle create_pipeline(const std::string& label, const std::string& source, size_t param_bytes,
                         const std::vector<bool>& writable) override {
    check_alive();
    WGPUShaderSourceWGSL text = {.chain = {.sType = WGPUSType_ShaderSourceWGSL},
                                 .code = view_of(source)};
    const WGPUShaderModuleDescriptor code = {.nextInChain = &text.chain, .label = view_of(label)};
    // Our loops end, and the counters that would make sure of it keep them from being unrolled.
    const auto module = own(
        wgpu.DeviceCreateShaderModuleTrusted(device_, &code, WGPUShaderRuntimeChecks_BoundsChecks),
        wgpu.ShaderModuleRelease);

    std::vector<WGPUBindGroupLayoutEntry> entries = {
        {.visibility = WGPUShaderStage_Compute,
         .buffer = {.type = WGPUBufferBindingType_Uniform, .hasDynamicOffset = 1}}};
    for (const bool writes : writable) {
      entries.push_back({.binding = static_cast<uint32_t>(entries.size()),
                         .visibility = WGPUShaderStage_Compute,
                         .buffer = {.type = writes ? WGPUBufferBindingType_Storage
                                                   : WGPUBufferBindingType_ReadOnlyStorage}});
    }
    const WGPUBindGroupLayoutDescriptor group = {.entryCount = entries.size(),
                                                 .entries = entries.data()};
    const auto group_layout =
        own(wgpu.DeviceCreateBindGroupLayout(device_, &group), wgpu.BindGroupLayoutRelease);
    WGPUBindGroupLayout only = group_layout.get();
    const WGPUPipelineLayoutDescriptor groups = {.bindGroupLayoutCount = 1,
                                                 .bindGroupLayouts = &only};
    const auto layout =
        own(wgpu.DeviceCreatePipelineLayout(device_, &groups), wgpu.PipelineLayoutRelease);
    const WGPUComputePipelineDescriptor descriptor = {
        .label = view_of(label),
        .layout = layout.get(),
        .compute = {.module = module.get(), .entryPoint = {"main", WGPU_STRLEN}}};
    const auto pipeline =
        own(wgpu.DeviceCreateComputePipeline(device_, &descriptor), wgpu.ComputePipelineRelease);
    return std::make_shared<Pipeline>(Pipeline{group_layout, pipeline, param_bytes});
  }

  Handle create_bindings(const Handle& pipeline, std::span<const Binding> bindings) override {
    check_alive();
    if (!params_) {
      params_ = create_buffer(kParameterBytes, WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst);
    }
    std::vector<WGPUBindGroupEntry> entries = {
        {.buffer = buffer_of(params_), .size = pipeline_of(pipeline).param_bytes}};
    for (const Binding& binding : bindings) {
      entries.push_back({.binding = static_cast<uint32_t>(entries.size()),
                         .buffer = static_cast<WGPUBuffer>(binding.buffer),
                         .offset = binding.offset,
                         .size = binding.bytes});
    }
    const WGPUBindGroupDescriptor descriptor = {
        .layout = static_cast<WGPUBindGroupLayout>(pipeline_of(pipeline).layout.get()),
        .entryCount = entries.size(),
        .entries = entries.data()};
    return own(wgpu.DeviceCreateBindGroup(device_, &descriptor), wgpu.BindGroupRelease);
  }

  void write(const Handle& buffer, uint64_t offset, const void* data, size_t bytes) override {
    for (size_t done = 0; done < bytes; done += kPieceBytes) {
      check_alive();
      if (unsubmitted_bytes_ >= kPieceBytes) {
        std::vector<Command> none;
        submit(none);
        wait();
      }
      const size_t piece = std::min(bytes - done, kPieceBytes);
      wgpu.QueueWriteBuffer(queue_, buffer_of(buffer), offset + done,
                            static_cast<const std::byte*>(data) + done, piece);
      unsubmitted_bytes_ += piece;
      check();
    }
  }

  int64_t submit(std::vector<Command>& commands) override {
    int64_t submissions = 0;
    while (!commands.empty() || unsubmitted_bytes_ != 0) {
      submit_some(commands);
      ++submissions;
    }
    return submissions;
  }

  int64_t read(std::vector<Command>& commands, const Handle& buffer, uint64_t offset, void* data,
               size_t bytes) override {
    int64_t submissions = 0;
    for (size_t done = 0; done < bytes;) {
      const size_t skipped = (offset + done) % 4;
      const size_t piece = std::min(bytes - done, kPieceBytes - skipped);
      const auto words = round_up<size_t>(skipped + piece, 4);
      if (words > readback_bytes_) {
        readback_ =
            create_buffer(std::bit_ceil(words), WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst);
        readback_bytes_ = std::bit_ceil(words);
      }
      commands.emplace_back(Copy{readback_, buffer, 0, offset + done - skipped, words});
      submissions += submit(commands);
      std::memcpy(static_cast<std::byte*>(data) + done, map_readback(words) + skipped, piece);
      wgpu.BufferUnmap(buffer_of(readback_));
      done += piece;
    }
    return submissions;
  }

  void wait() override {
    check_alive();
    sentry_.run([&] { wgpu.DevicePoll(device_, 1, nullptr); });
    check();
  }

  void destroy() override {
    wait();
    wgpu.DeviceDestroy(device_);
    sentry_.run([&] { wgpu.DevicePoll(device_, 1, nullptr); });
  }

 private:
  static void on_device(WGPURequestDeviceStatus status, WGPUDevice device, WGPUStringView message,
                        void* self, void* /*unused*/) {
    auto& driver = *static_cast<NativeDriver*>(self);
    if (status == WGPURequestDeviceStatus_Success) driver.device_ = device;
    if (status != WGPURequestDeviceStatus_Success) driver.error_ = text_of(message);
  }

  static void on_error(const WGPUDevice* /*device*/, WGPUErrorType type, WGPUStringView message,
                       void* self, void* /*unused*/) {
    auto& driver = *static_cast<NativeDriver*>(self);
    if (driver.status_ != DK_OK) return;
    driver.error_ = text_of(message);
    // A buffer that does not fit comes as a validation error.
    const bool full = type == WGPUErrorType_OutOfMemory ||
                      driver.error_.find("Not enough memory") != std::string::npos;
    driver.status_ = full ? DK_ERROR_MEMORY : DK_ERROR_INTERNAL;
  }

  static void on_loss(const WGPUDevice* /*device*/, WGPUDeviceLostReason reason,
                      WGPUStringView message, void* self, void* /*unused*/) {
    auto& driver = *static_cast<NativeDriver*>(self);
    driver.lost_ = true;
    driver.loss_ = reason == WGPUDeviceLostReason_Destroyed ? "destroyed" : text_of(message);
    Sentry::abandon_task();
  }

  static void on_map(WGPUMapAsyncStatus status, WGPUStringView /*message*/, void* self,
                     void* /*unused*/) {
    static_cast<NativeDriver*>(self)->mapped_ = status == WGPUMapAsyncStatus_Success;
  }

  void check() {
    check_alive();
    const dk_status status = std::exchange(status_, DK_OK);
    if (status == DK_ERROR_MEMORY) fail(status, name_, " is out of memory: ", error_);
    if (status != DK_OK) fail(status, "wgpu-native refused a step on ", name_, ": ", error_);
  }

  // Takes a new object, if it is sound. An abandoned task may hold a lost device's locks.
  template <class Object>
  std::shared_ptr<Object> own(Object* object, void (*release)(Object*)) {
    std::shared_ptr<Object> owned(object, [this, release](Object* each) {
      if (!lost_ && each != nullptr) release(each);
    });
    check();
    return owned;
  }

  Handle create_buffer(uint64_t bytes, WGPUBufferUsage usage) {
    check_alive();
    const WGPUBufferDescriptor descriptor = {.usage = usage, .size = bytes};
    return own(wgpu.DeviceCreateBuffer(device_, &descriptor), wgpu.BufferRelease);
  }

  // Encodes the leading dispatches whose parameters fit. Returns how many.
  static size_t encode_pass(WGPUCommandEncoder encoder, std::span<const Command> commands,
                            std::vector<uint32_t>& params) {
    WGPUComputePassEncoder pass = wgpu.CommandEncoderBeginComputePass(encoder, nullptr);
    size_t count = 0;
    for (const Command& command : commands) {
      const auto* dispatch = std::get_if<Dispatch>(&command);
      if (dispatch == nullptr) break;
      const Pipeline& pipeline = pipeline_of(dispatch->pipeline);
      const auto offset = static_cast<uint32_t>(params.size() * 4);
      if (offset + pipeline.param_bytes > kParameterBytes) break;
      params.insert(params.end(), dispatch->params.begin(), dispatch->params.end());
      params.resize(round_up(params.size(), kBindingAlignment / 4));
      wgpu.ComputePassEncoderSetPipeline(pass,
                                         static_cast<WGPUComputePipeline>(pipeline.pipeline.get()));
      wgpu.ComputePassEncoderSetBindGroup(
          pass, 0, static_cast<WGPUBindGroup>(dispatch->bindings.get()), 1, &offset);
      const auto [x, y, z] = dispatch->grid;
      wgpu.ComputePassEncoderDispatchWorkgroups(pass, x, y, z);
      ++count;
    }
    wgpu.ComputePassEncoderEnd(pass);
    wgpu.ComputePassEncoderRelease(pass);
    return count;
  }

  static void encode_copy(WGPUCommandEncoder encoder, const Copy& copy) {
    WGPUBuffer target = buffer_of(copy.target);
    if (!copy.source) {
      return wgpu.CommandEncoderClearBuffer(encoder, target, copy.target_offset, copy.bytes);
    }
    wgpu.CommandEncoderCopyBufferToBuffer(encoder, buffer_of(copy.source), copy.source_offset,
                                          target, copy.target_offset, copy.bytes);
  }

  // One submission, of the leading commands.
  void submit_some(std::vector<Command>& commands) {
    check_alive();
    std::vector<uint32_t>& params = param_words_;
    params.clear();
    params.reserve(kParameterBytes / 4);  // Nothing may throw while a pass is open.
    const auto encoder =
        own(wgpu.DeviceCreateCommandEncoder(device_, nullptr), wgpu.CommandEncoderRelease);
    size_t count = 0;
    for (size_t step = 1; step != 0 && count < commands.size(); count += step) {
      const auto* copy = std::get_if<Copy>(&commands[count]);
      if (copy != nullptr) encode_copy(encoder.get(), *copy);
      const auto rest = std::span(commands).subspan(count);
      step = copy != nullptr ? 1 : encode_pass(encoder.get(), rest, params);
    }
    const auto encoded =
        own(wgpu.CommandEncoderFinish(encoder.get(), nullptr), wgpu.CommandBufferRelease);
    if (!params.empty()) {
      wgpu.QueueWriteBuffer(queue_, buffer_of(params_), 0, params.data(), params.size() * 4);
      check();
    }
    WGPUCommandBuffer only = encoded.get();
    sentry_.run([&] { wgpu.QueueSubmit(queue_, 1, &only); });
    unsubmitted_bytes_ = 0;
    commands.erase(commands.begin(), commands.begin() + static_cast<ptrdiff_t>(count));
    check();
  }

  const std::byte* map_readback(size_t bytes) {
    mapped_ = false;
    wgpu.BufferMapAsync(
        buffer_of(readback_), WGPUMapMode_Read, 0, bytes,
        {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = on_map, .userdata1 = this});
    wait();
    if (!mapped_) fail(DK_ERROR_DEVICE, "cannot read from ", name_);
    return static_cast<const std::byte*>(
        wgpu.BufferGetConstMappedRange(buffer_of(readback_), 0, bytes));
  }

  std::string name_;
  WGPUDevice device_ = nullptr;
  WGPUQueue queue_ = nullptr;
  Sentry sentry_;
  Handle params_, readback_;
  std::vector<uint32_t> param_words_;
  size_t readback_bytes_ = 0;
  size_t unsubmitted_bytes_ = 0;
  bool mapped_ = false;
  bool lost_ = false;
  dk_status status_ = DK_OK;
  std::string loss_, error_;
};

}  // namespace

Driver* open_driver(const Adapter& adapter) { return new NativeDriver(adapter); }

}  // namespace dk::webgpu
